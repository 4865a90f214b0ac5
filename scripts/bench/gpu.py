"""Training on a GPU against the usual loops, on generated data."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from . import usual_loops
from .epochs import training_pass
from .timing import Comparison, interleave, job_for

ON_GPU = "trainer.accelerator=cuda"
ROUNDS = 5


def write_images(folder: Path, count: int = 12_800) -> list[str]:
    """Write random images in CIFAR-10's format, and return the overrides that read them."""
    generator = np.random.default_rng(0)
    for name in *(f"data_batch_{number}" for number in range(1, 6)), "test_batch":
        records = generator.integers(256, size=(count // 5, 3073), dtype=np.uint8)
        records[:, 0] %= 10
        records.tofile(folder / f"{name}.bin")
    return ["dataset=cifar10", f"dataset.path={folder}"]


def write_text(folder: Path, count: int = 70_001) -> list[str]:
    """Write random text with as many different words as PTB, and return its overrides."""
    generator = np.random.default_rng(0)
    for name in "train", "valid", "test":
        words = [f"w{number % 10_000}" for number in generator.permutation(count)]
        (folder / f"{name}.txt").write_text(" ".join(["<unk>", *words]))
    return ["dataset=text", f"dataset.path={folder}", f"dataset.limit_train={count}"]


def gpu_resnet_rows() -> Iterator[Comparison]:
    variants = {
        "the defaults": [],
        "bf16": ["trainer.precision=bf16"],
        "bf16, compiled": ["trainer.precision=bf16", "trainer.compile=true"],
    }
    with tempfile.TemporaryDirectory() as folder:
        line = *write_images(Path(folder)), "model=resnet34", "optimizer=sgdm", ON_GPU
        ours = [partial(training_pass, job_for(*line, *keys).config) for keys in variants.values()]
        usual = partial(usual_loops.cifar_with_loader, job_for(*line).config)
        *times, with_two, with_eight = interleave(
            [*ours, partial(usual, workers=2), partial(usual, workers=8)], ROUNDS
        )
    for name, own in zip(variants, times, strict=True):
        yield Comparison(f"ResNet-34 step, {name}", "torchvision loop, 2 workers", own, with_two)
        yield Comparison(f"ResNet-34 step, {name}", "torchvision loop, 8 workers", own, with_eight)


def gpu_lstm_rows() -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as folder:
        line = *write_text(Path(folder)), "model=lstm", "trainer.batch_size=20", "optimizer=sgd"
        config = job_for(*line, "dataset.window=35", ON_GPU).config
        contenders = [partial(each, config) for each in (training_pass, usual_loops.ptb_plain)]
        yield Comparison("LSTM step, the defaults", "plain loop", *interleave(contenders, ROUNDS))
