"""How long a run is, and how its rate moves on the way."""

import math
from dataclasses import dataclass
from typing import Any, Self

from torch import optim

from bsbench.config.schema import (
    AnySchedule,
    Config,
    CustomSchedule,
    OneCycleSchedule,
    StepSchedule,
    Trainer,
)
from bsbench.custom.build import custom_factor
from bsbench.errors import InputError
from bsbench.optim.bound_schedule import bounds_at

# With fewer epochs than this, a phase would be too short to ramp epoch by epoch.
MIN_EPOCHS_FOR_HELD_BOUNDS = 5
EVALUATIONS_BY_DEFAULT = 20  # in a budget of steps
WSD_DECAY_SHARE = 0.2


@dataclass(frozen=True)
class Budget:
    steps: int
    eval_every: int
    steps_per_epoch: int
    epochs: int | None  # if it was given in those

    @classmethod
    def of(cls, trainer: Trainer, steps_per_epoch: int) -> Self:
        steps = trainer.steps or (trainer.epochs or 0) * steps_per_epoch
        usual = math.ceil(steps / EVALUATIONS_BY_DEFAULT) if trainer.steps else steps_per_epoch
        return cls(steps, trainer.eval_every or usual, steps_per_epoch, trainer.epochs)

    @property
    def cycle(self) -> dict[str, Any]:
        """Return Bsadam's arguments: how long it runs, and for how many steps its bounds hold."""
        by_epoch = (self.epochs or 0) >= MIN_EPOCHS_FOR_HELD_BOUNDS
        return {
            "total_steps": self.steps,
            "steps_per_epoch": self.steps_per_epoch if by_epoch else 1,
        }


def build_scheduler(
    config: Config, optimizer: optim.Optimizer, budget: Budget
) -> optim.lr_scheduler.LRScheduler | None:
    """Return a scheduler that is to be stepped after every batch."""
    schedule = config.scheduler
    if schedule is None:
        return None
    if not has_rate(optimizer):
        if schedule.name == "constant" and not (schedule.warmup_epochs or schedule.warmup_steps):
            return None
        raise InputError(f"{config.optimizer.name} has no lr to schedule. Add scheduler=constant.")
    return optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_factor(schedule, step, budget))


def has_rate(optimizer: optim.Optimizer) -> bool:
    return all(group.get("lr") is not None for group in optimizer.param_groups)


def rate_factor(schedule: AnySchedule, step: int, budget: Budget) -> float:
    """Return what `optimizer.lr` is multiplied by at a step, counted from 0."""
    factor, left = 1.0, 1 - step / budget.steps
    if isinstance(schedule, CustomSchedule):
        factor = custom_factor(schedule, min(step, budget.steps - 1) / budget.steps)
    elif isinstance(schedule, StepSchedule):
        unit = budget.steps_per_epoch if budget.epochs else 1
        if step // unit >= max(round(schedule.after * (budget.steps // unit)), 1):
            factor = schedule.factor
    elif isinstance(schedule, OneCycleSchedule):
        lowest = 1 / schedule.ratio
        bounds = bounds_at(step, min_lr=lowest, max_lr=1.0, schedule="linear", **budget.cycle)
        factor = bounds.lower if bounds.phase == 1 else bounds.upper
    elif schedule.name == "cosine":
        factor = (1 + math.cos(math.pi * step / budget.steps)) / 2
    elif schedule.name == "linear":
        factor = left
    elif schedule.name == "wsd":
        factor = min(left / WSD_DECAY_SHARE, 1.0)
    warmup_steps = schedule.warmup_steps or schedule.warmup_epochs * budget.steps_per_epoch
    return factor * min((step + 1) / warmup_steps, 1.0) if warmup_steps else factor
