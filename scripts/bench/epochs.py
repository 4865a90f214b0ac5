"""Training in bsbench against the usual loops, with the same recipe and optimizer."""

import itertools
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bsbench.config.plan import Job
from bsbench.data.catalog import source_for
from bsbench.data.splits import split_source
from bsbench.runs.folder import RunFolder
from bsbench.training.devices import prepare_process
from bsbench.training.minibatch import MinibatchStepper
from bsbench.training.network import Network, initial_model
from bsbench.training.single import run_single
from bsbench.training.world import World

from . import usual_loops
from .timing import Comparison, Work, interleave, job_for

ON_CPU = "trainer.accelerator=cpu"


def mnist_rows() -> Iterator[Comparison]:
    job = job_for("dataset=mnist", "optimizer=adam", "trainer.epochs=5", ON_CPU)
    contenders = [
        partial(_whole_run, job),
        partial(usual_loops.mnist_with_loader, job.config),
        partial(usual_loops.mnist_bare, job.config, fused=False),
        partial(usual_loops.mnist_bare, job.config, fused=True),
    ]
    ours, loader, bare, fused = (timing.per_unit for timing in interleave(contenders, repeats=3))
    yield Comparison("MNIST MLP epoch", "torchvision and DataLoader", ours, loader, 12)
    yield Comparison("MNIST MLP epoch", "bare loop, default Adam", ours, bare, 1 / 1.1)
    yield Comparison("MNIST MLP epoch", "bare loop, fused Adam", ours, fused, None)


def resnet_rows() -> Iterator[Comparison]:
    times = _steps_against(
        usual_loops.cifar_with_loader, "model=resnet34", "dataset.limit_train=384", ON_CPU
    )
    yield Comparison("ResNet-34 step, CPU", "torchvision loop", *times, 1.4)


def gpu_resnet_rows() -> Iterator[Comparison]:
    fast = "trainer.accelerator=cuda", "trainer.precision=bf16", "trainer.compile=true"
    times = _steps_against(usual_loops.cifar_with_loader, "model=resnet34", *fast)
    yield Comparison("ResNet-34 step over an epoch, GPU", "torchvision loop", *times, 3)


def ptb_rows() -> Iterator[Comparison]:
    times = _steps_against(usual_loops.ptb_plain, "model=lstm", "dataset.limit_train=8401", ON_CPU)
    yield Comparison("PTB LSTM step", "plain loop", *times, 1)


def _steps_against(usual: Any, *overrides: str) -> tuple[float, float]:
    optimizer = "sgd" if "model=lstm" in overrides else "sgdm"
    config = job_for(f"optimizer={optimizer}", *overrides).config
    ours, theirs = interleave([partial(_training_pass, config), partial(usual, config)], repeats=3)
    return ours.per_unit, theirs.per_unit


def _whole_run(job: Job) -> Work:
    """With its evaluation, log and checkpoints."""
    prepare_process()

    def work() -> int:
        with tempfile.TemporaryDirectory() as scratch:
            folder = RunFolder(Path(scratch))
            folder.update_summary(status="running")
            run_single(job, folder, World(torch.device("cpu")))
        return job.config.trainer.epochs

    return work


def _training_pass(config: Any) -> Work:
    prepare_process()
    world = World(torch.device(config.trainer.accelerator))
    data = split_source(source_for(config), config.dataset, world.device)
    network = Network(initial_model(config, data, config.seed), config, data, world)
    stepper, epochs = MinibatchStepper(network, config, config.seed), itertools.count(1)

    def work() -> int:
        stepper.run_epoch(next(epochs), lambda: None)
        return stepper.steps_per_epoch

    return work
