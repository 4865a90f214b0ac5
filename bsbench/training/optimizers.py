"""Building first-order optimizers and their schedules from a config."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, optim

from bsbench.config.schema import (
    AnySchedule,
    BsadamConfig,
    Config,
    CustomOptimizer,
    OneCycleSchedule,
    StepSchedule,
)
from bsbench.custom.build import custom_optimizer
from bsbench.errors import InputError
from bsbench.optim import Bsadam
from bsbench.optim.bound_schedule import bounds_at

# With fewer epochs than this, a phase would be too short to ramp epoch by epoch.
MIN_EPOCHS_FOR_HELD_BOUNDS = 5

# Per baseline: torch's class, and the devices on which it has a fused kernel.
BASELINES: dict[str, tuple[Callable[..., optim.Optimizer], tuple[str, ...]]] = {
    "sgd": (optim.SGD, ("cpu", "cuda")),
    "sgdm": (optim.SGD, ("cpu", "cuda")),
    "nesterov": (partial(optim.SGD, nesterov=True), ("cpu", "cuda")),
    "adagrad": (optim.Adagrad, ("cpu",)),
    "rmsprop": (optim.RMSprop, ()),
    "adam": (optim.Adam, ("cpu", "cuda")),
    "amsgrad": (partial(optim.Adam, amsgrad=True), ("cpu", "cuda")),
    "adamw": (optim.AdamW, ("cpu", "cuda")),
}


def build_optimizer(config: Config, weights: list[Tensor], steps_per_epoch: int) -> optim.Optimizer:
    if isinstance(config.optimizer, CustomOptimizer):
        return custom_optimizer(config.optimizer, weights)
    arguments = config.optimizer.model_dump(exclude={"name"})
    if isinstance(config.optimizer, BsadamConfig):
        return Bsadam(weights, **arguments, **cycle_length(config.trainer.epochs, steps_per_epoch))
    build, fused_on = BASELINES[config.optimizer.name]
    if weights[0].device.type in fused_on:
        arguments["fused"] = True
    return build(weights, **arguments)


def build_scheduler(
    config: Config, optimizer: optim.Optimizer, steps_per_epoch: int
) -> optim.lr_scheduler.LRScheduler | None:
    """It is stepped after every batch."""
    schedule, epochs = config.scheduler, config.trainer.epochs
    if schedule is None:
        return None
    if any(group.get("lr") is None for group in optimizer.param_groups):
        if schedule.name == "constant" and not schedule.warmup_epochs:
            return None
        raise InputError(f"{config.optimizer.name} has no lr to schedule. Add scheduler=constant.")
    return optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: rate_factor(schedule, step, epochs, steps_per_epoch)
    )


def rate_factor(schedule: AnySchedule, step: int, epochs: int, steps_per_epoch: int) -> float:
    """What `optimizer.lr` is multiplied by at a step, counted from 0."""
    factor = 1.0
    if isinstance(schedule, StepSchedule):
        if step // steps_per_epoch >= max(round(schedule.after * epochs), 1):
            factor = schedule.factor
    elif isinstance(schedule, OneCycleSchedule):
        length = cycle_length(epochs, steps_per_epoch)
        bounds = bounds_at(step, min_lr=1 / schedule.ratio, max_lr=1.0, schedule="linear", **length)
        factor = bounds.lower if bounds.phase == 1 else bounds.upper
    elif schedule.name == "cosine":
        factor = (1 + math.cos(math.pi * step / (epochs * steps_per_epoch))) / 2
    warmup_steps = schedule.warmup_epochs * steps_per_epoch
    return factor * min((step + 1) / warmup_steps, 1.0) if warmup_steps else factor


def cycle_length(epochs: int, steps_per_epoch: int) -> dict[str, Any]:
    held_for = steps_per_epoch if epochs >= MIN_EPOCHS_FOR_HELD_BOUNDS else 1
    return {"total_steps": epochs * steps_per_epoch, "steps_per_epoch": held_for}
