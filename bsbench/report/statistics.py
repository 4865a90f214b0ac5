"""Means with 95% intervals, and performance profiles."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit
lazy from scipy.stats import binomtest


class Interval(NamedTuple):
    mean: float
    low: float  # like `high`, NaN with fewer than two values
    high: float
    size: int

    def times(self, factor: float) -> Interval:
        low, high = sorted([self.low * factor, self.high * factor])
        return Interval(self.mean * factor, low, high, self.size)

    def plus(self, amount: float) -> Interval:
        return Interval(self.mean + amount, self.low + amount, self.high + amount, self.size)


def mean_interval(values: ArrayLike, overlap: float = 0.0, resolution: float = 0.0) -> Interval:
    """Return Student's t interval.

    A few values on a grid can agree by chance, so their deviation counts as at least its spacing,
    `resolution`.

    Cross-validation reuses its rows, so that more repeats cannot shrink the error to zero. For
    Nadeau and Bengio's correction of that, `overlap` is test rows over training rows.
    """
    sample = np.asarray(values, dtype=float)
    count = len(sample)
    mean = float(sample.mean()) if count else math.nan
    if count < 2 or not math.isfinite(mean):
        return Interval(mean, math.nan, math.nan, count)
    variance = max(sample.var(ddof=1), resolution**2)
    half = stdtrit(count - 1, 0.975) * math.sqrt(variance * (1 / count + overlap))
    return Interval(mean, mean - half, mean + half, count)


def share_interval(hits: int, count: int) -> Interval:
    """Return Clopper and Pearson's interval."""
    low, high = binomtest(hits, count).proportion_ci()
    return Interval(hits / count, low, high, count)


def performance_profiles(costs: NDArray) -> list[tuple[NDArray, NDArray]]:
    """Return Dolan and Moré's profiles of [instance, solver] costs, in which a miss is infinite.

    A solver's profile is the factors τ at which its curve steps up, and the share of all instances
    that it solves within τ times the best cost.
    """
    with np.errstate(invalid="ignore"):
        ratios = costs / costs.min(axis=1, keepdims=True)
    profiles = []
    for column in ratios.T:
        factors, counts = np.unique(column[np.isfinite(column)], return_counts=True)
        profiles.append((factors, counts.cumsum() / len(costs)))
    return profiles
