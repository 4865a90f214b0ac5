"""Training in bsbench against the usual loops, with the same recipe and optimizer."""

import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bsbench.config.schema import Job
from bsbench.launch.devices import MALLOC_OPTIONS, prepare_process
from bsbench.launch.job import run_job
from bsbench.models.lstm import LanguageModel
from bsbench.tasks import make_task
from bsbench.training.methods import build_method
from bsbench.training.world import World

from . import usual_loops
from .timing import Comparison, Work, interleave, job_for

ON_CPU = "trainer.accelerator=cpu"


def mnist_rows() -> Iterator[Comparison]:
    job = job_for("dataset=mnist", "optimizer=adam", "trainer.epochs=5", ON_CPU)
    contenders = [
        partial(_whole_run, job),
        partial(usual_loops.mnist_bare, job.config, fused=True),
        partial(usual_loops.mnist_with_loader, job.config),
    ]
    ours, bare, loader = interleave(contenders, rounds=7)
    yield Comparison("MNIST MLP epoch", "a bare loop, fused Adam", ours, bare)
    yield Comparison("MNIST MLP epoch", "torchvision and DataLoader", ours, loader)


def resnet_rows() -> Iterator[Comparison]:
    times = _steps_against(
        usual_loops.cifar_with_loader, "model=resnet34", "dataset.limit_train=256", ON_CPU
    )
    yield Comparison("ResNet-34 step, CPU", "torchvision loop", *times)


def gpu_resnet_rows() -> Iterator[Comparison]:
    fast = "trainer.accelerator=cuda", "trainer.precision=bf16", "trainer.compile=true"
    times = _steps_against(usual_loops.cifar_with_loader, "model=resnet34", *fast)
    yield Comparison("ResNet-34 step over an epoch, GPU", "torchvision loop", *times)


def ptb_rows() -> Iterator[Comparison]:
    times = _steps_against(usual_loops.ptb_plain, "model=lstm", "dataset.limit_train=5601", ON_CPU)
    yield Comparison("PTB LSTM step", "plain loop", *times)


def trick_rows() -> Iterator[Comparison]:
    """What two of our special cases gain, against the same code without them."""
    resnet = job_for("optimizer=sgdm", "model=resnet34", "dataset.limit_train=256", ON_CPU).config
    lstm = job_for("optimizer=sgd", "model=lstm", "dataset.limit_train=5601", ON_CPU).config
    for work, baseline, without, config in (
        ("ResNet-34 step, CPU", "bsbench with malloc's defaults", _with_plain_malloc, resnet),
        ("PTB LSTM step", "bsbench with malloc's defaults", _with_plain_malloc, lstm),
        ("PTB LSTM step", "bsbench with a linear decoder", _with_linear_decoder, lstm),
    ):
        times = interleave([partial(_training_pass, config), partial(without, config)], rounds=7)
        yield Comparison(work, baseline, *times)


def _with_plain_malloc(config: Any) -> Work:
    MALLOC_OPTIONS.clear()
    return _training_pass(config)


def _with_linear_decoder(config: Any) -> Work:
    LanguageModel._decode = lambda self, outputs: self.decoder(outputs)  # type: ignore[method-assign]
    return _training_pass(config)


def _steps_against(usual: Any, *overrides: str) -> list[list[float]]:
    optimizer = "sgd" if "model=lstm" in overrides else "sgdm"
    config = job_for(f"optimizer={optimizer}", *overrides).config
    return interleave([partial(_training_pass, config), partial(usual, config)], rounds=7)


def _whole_run(job: Job) -> Work:
    """With its evaluation, log and checkpoints."""
    prepare_process()

    def work() -> int:
        with tempfile.TemporaryDirectory() as scratch:
            run_job(replace(job, config=job.config.replace(output_dir=Path(scratch))))
        return job.config.trainer.epochs or 0

    return work


def _training_pass(config: Any) -> Work:
    prepare_process()
    world = World(torch.device(config.trainer.accelerator))
    method = build_method(make_task(config, world.device), config, config.seed, world)
    numbers = itertools.count()

    def work() -> int:
        for number in itertools.islice(numbers, method.budget.steps_per_epoch):
            method.step(number)
        return method.budget.steps_per_epoch

    return work
