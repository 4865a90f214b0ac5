"""Schedule Bsadam's lower and upper bounds over its three phases."""

import math
from collections.abc import Callable
from typing import NamedTuple

# Each ramp goes from a at u = 0 to b at u = 1.
RAMPS: dict[str, Callable[[float, float, float], float]] = {
    "linear": lambda a, b, u: a + (b - a) * u,
    "exponential": lambda a, b, u: a * (b / a) ** u,
    "trigonometric": lambda a, b, u: a + (b - a) * math.sin(u * math.pi / 2),
}


class Bounds(NamedTuple):
    phase: int  # 1 finding minima, 2 converging, 3 uniform scaling
    lower: float
    upper: float


def bounds_at(
    step: int,
    *,
    min_lr: float,
    max_lr: float,
    total_steps: int,
    steps_per_epoch: int,
    schedule: str = "linear",
) -> Bounds:
    """Return the bounds at a step, counted from 0. They are constant within an epoch."""
    phase_epochs = round(2 * math.ceil(total_steps / steps_per_epoch) / 5)
    epoch = step // steps_per_epoch + 1

    def ramp(start: float, end: float, epoch_in_phase: int) -> float:
        rate = RAMPS[schedule](start, end, epoch_in_phase / phase_epochs)
        return min(max(rate, min_lr), max_lr)  # rounding must not cross the other bound

    if epoch <= phase_epochs:
        return Bounds(1, ramp(min_lr, max_lr, epoch), max_lr)
    if epoch <= 2 * phase_epochs:
        return Bounds(2, min_lr, ramp(max_lr, min_lr, epoch - phase_epochs))
    return Bounds(3, min_lr, min_lr)
