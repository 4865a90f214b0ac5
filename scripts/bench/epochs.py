"""Training in bsbench against the usual loops, with the same recipe and optimizer."""

import io
import itertools
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bsbench.config.schema import Job
from bsbench.launch.devices import MALLOC_OPTIONS, prepare_process, prepare_run, resolve_hardware
from bsbench.launch.job import run_job
from bsbench.tasks import make_task
from bsbench.training.methods import build_method
from bsbench.training.world import World

from . import usual_loops
from .timing import Comparison, Work, interleave, job_for

ON_CPU = "trainer.accelerator=cpu"


def mnist_rows() -> Iterator[Comparison]:
    job = job_for("dataset=mnist", "optimizer=adam", "trainer.epochs=5", ON_CPU)
    whole_run, bare = partial(_whole_run, job), partial(usual_loops.mnist_bare, job.config)
    ours, silent, logging = interleave([whole_run, bare, partial(bare, logs=True)], rounds=15)
    yield Comparison("MNIST MLP epoch", "a bare loop, fused Adam", ours, silent)
    yield Comparison("MNIST MLP epoch", "that loop, logging what we do", ours, logging)
    times = interleave([whole_run, partial(usual_loops.mnist_with_loader, job.config)], rounds=3)
    yield Comparison("MNIST MLP epoch", "torchvision and DataLoader", *times)


def resnet_rows() -> Iterator[Comparison]:
    times = _steps_against(
        usual_loops.cifar_with_loader, "model=resnet34", "dataset.limit_train=256", ON_CPU
    )
    yield Comparison("ResNet-34 step, CPU", "torchvision loop", *times)


def ptb_rows() -> Iterator[Comparison]:
    times = _steps_against(usual_loops.ptb_plain, "model=lstm", "dataset.limit_train=5601", ON_CPU)
    yield Comparison("PTB LSTM step", "plain loop", *times)


def malloc_rows() -> Iterator[Comparison]:
    """What our settings for malloc gain on one core, which is what a comparison gives a run."""
    line = "optimizer=adam dataset=mnist model=cnn dataset.limit_train=5120"
    on_one_core = partial(_on_one_core, job_for(*line.split(), ON_CPU).config)
    times = interleave([on_one_core, partial(on_one_core, plain_malloc=True)], rounds=15)
    yield Comparison("MNIST CNN step, one core", "bsbench with malloc's defaults", *times)


def _on_one_core(config: Any, plain_malloc: bool = False) -> Work:
    torch.set_num_threads(1)
    if plain_malloc:
        MALLOC_OPTIONS.clear()
    return training_pass(config)


def _steps_against(usual: Any, *overrides: str) -> list[list[float]]:
    optimizer = "sgd" if "model=lstm" in overrides else "sgdm"
    config = job_for(f"optimizer={optimizer}", *overrides).config
    return interleave([partial(training_pass, config), partial(usual, config)], rounds=7)


def _whole_run(job: Job) -> Work:
    """With its evaluation, log and checkpoints."""
    prepare_process()

    def work() -> int:
        with tempfile.TemporaryDirectory() as scratch, redirect_stderr(io.StringIO()):
            run_job(replace(job, config=job.config.replace(output_dir=Path(scratch))))
        return job.config.trainer.epochs or 0

    return work


def training_pass(config: Any, steps: int | None = None) -> Work:
    """Return work that takes so many steps, or by default an epoch."""
    prepare_process()
    world = World(resolve_hardware(config).device(0))
    prepare_run(config, world.device)
    method = build_method(make_task(config, world.device), config, config.seed, world)
    numbers, count = itertools.count(), steps or method.budget.steps_per_epoch

    def work() -> int:
        for number in itertools.islice(numbers, count):
            method.step(number)
        return count

    return work
