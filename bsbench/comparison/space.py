"""The settings that are tuned beside the learning rate, and the range of each.

The usual ranges go by an argument's name, and never by its default, so that an optimizer and a copy
of it with other defaults are searched alike.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = True
    from_one: bool = False  # the range is that of 1 minus the value, as suits a momentum
    memories: float = 0.0  # for a moving average: how many of its memories a run should span
    size = 1  # of the coordinates that choose a value, each from 0 to 1

    def value(self, position: Sequence[float], steps: float = math.inf) -> float:
        [share] = position
        if (useful := min(self.memories / steps, self.high / 2)) > self.low:
            # A short run has little use for a long memory, so most positions go to the others.
            middle = (1 + math.log(useful / self.low, self.high / self.low)) / 2
            share **= math.log(middle, 0.5)
        if self.log:
            value = self.low * (self.high / self.low) ** share
        else:
            value = self.low + share * (self.high - self.low)
        if isinstance(self.low, int) and isinstance(self.high, int):
            return round(value)
        if self.from_one:
            return round(1 - float(f"{value:.2g}"), 9)
        # Three digits of the value, or of the range's width if that is smaller.
        scale = min(abs(value) or math.inf, self.high - self.low)
        return min(max(round(value, 2 - math.floor(math.log10(scale))), self.low), self.high)

    def __str__(self) -> str:
        ends = (1 - self.high, 1 - self.low) if self.from_one else (self.low, self.high)
        return "{:g} to {:g}".format(*ends)


@dataclass(frozen=True)
class Choices:
    """A list of values, in which neighbours are taken to be alike."""

    values: Sequence[Any]

    @property
    def size(self) -> int:
        return int(len(self.values) > 1)

    def value(self, position: Sequence[float], steps: float = math.inf) -> Any:
        return self.values[min(int(sum(position) * len(self.values)), len(self.values) - 1)]

    def __str__(self) -> str:
        return " or ".join(map(str, self.values))


@dataclass(frozen=True)
class Several:
    """A range for each item of one setting, such as Adam's betas."""

    ranges: Sequence[Range]

    @property
    def size(self) -> int:
        return len(self.ranges)

    def value(self, position: Sequence[float], steps: float = math.inf) -> list[float]:
        pairs = zip(self.ranges, position, strict=True)
        return [each.value([share], steps) for each, share in pairs]

    def __str__(self) -> str:
        return ", and ".join(map(str, self.ranges))


type Space = dict[str, Range | Choices | Several]

MOMENTUM = Range(0.02, 0.4, from_one=True, memories=8)
SECOND_MOMENT = Range(0.001, 0.1, from_one=True, memories=2)
SLOW_MOMENT = Range(1e-4, 0.1, from_one=True)  # a third beta, as AdEMAMix has
DECOUPLED_DECAY = Range(1e-3, 1.0)
DECAY_IN_GRADIENT = Range(1e-6, 1e-2)
# bsbench's own settings, for the optimizers that leave them open. A walk takes the later choice.
IN_DOUBT: Space = {"takes_schedule": Choices([False, True]), "auxiliary_lr_ratio": Range(0.01, 3.0)}


def usual_range(name: str, default: Any) -> Range | Choices | Several | None:
    """Return the range for an argument, if its default shows that it means what it usually does."""
    if name == "betas":
        is_usual = isinstance(default, list) and len(default) in (2, 3)
        ranges = [MOMENTUM, SECOND_MOMENT, SLOW_MOMENT]
        return (
            Several(ranges[: len(default)]) if is_usual and all(map(_is_share, default)) else None
        )
    if name in IN_DOUBT:
        return IN_DOUBT[name]
    if not _is_share(default):
        return None
    if name in ("momentum", "beta", "beta1"):
        return MOMENTUM
    # RMSprop calls it alpha, which to others is a step size or a weight.
    return SECOND_MOMENT if name == "beta2" or (name == "alpha" and default >= 0.9) else None


def _is_share(value: Any) -> bool:
    return is_number(value) and 0 <= value < 1


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def size_of(space: Space) -> int:
    return sum(each.size for each in space.values())


def values_at(space: Space, position: Sequence[float], steps: float = math.inf) -> dict[str, Any]:
    """Return the settings at a position, for a run of so many steps."""
    coordinates = iter(position)
    return {
        name: each.value([next(coordinates) for _ in range(each.size)], steps)
        for name, each in space.items()
    }
