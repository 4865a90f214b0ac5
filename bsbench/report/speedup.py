"""Speed-ups: the budget that the baseline needs to end where another optimizer ends.

Scores are validation scores at the last step, a value per seed, signed so that lower is better.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

NEAR_RUNGS = (0.5, 2.0)  # shares of the budget
LOWEST_RUNG, HIGHEST_RUNG = 0.25, 4.0
RESAMPLES = 2000

Ladder = Mapping[float, ArrayLike]  # the baseline's scores, by its share of the budget


class Costs(NamedTuple):
    """Of a set of final runs."""

    passes: float  # gradient evaluations, in passes over the training data
    seconds: NDArray  # per seed


class Speedup(NamedTuple):
    value: float
    bounds: frozenset[str]  # `over` or `under`, where it lies outside the ladder
    resampled: NDArray
    open_ends: frozenset[str]  # likewise, for the ends of its interval

    @property
    def interval(self) -> tuple[float, float]:
        low, high = np.quantile(self.resampled, [0.025, 0.975])
        return min(float(low), self.value), max(float(high), self.value)

    @property
    def bound(self) -> str:
        return "about" if len(self.bounds) > 1 else "".join(self.bounds)


def usable_rungs(ladder: Ladder) -> list[float]:
    """Those from which each next one gains. None, unless that holds on both sides of 1."""

    def gains(shorter: float) -> bool:
        if not {shorter, 2 * shorter} <= ladder.keys():
            return False
        pair = np.array([ladder[shorter], ladder[2 * shorter]], float)
        if not np.isfinite(pair).all():
            return False
        gain = pair[0] - pair[1]
        error = gain.std(ddof=1) / math.sqrt(len(gain)) if len(gain) > 1 else 0
        return bool(gain.mean() > 2 * error)

    if not (gains(0.5) and gains(1)):
        return []
    return [LOWEST_RUNG] * gains(LOWEST_RUNG) + [0.5, 1.0, 2.0] + [HIGHEST_RUNG] * gains(2)


def further_rungs(ladder: Ladder, means: Sequence[float]) -> list[float]:
    """Where a rival's mean score lies outside the near ones."""
    if not usable_rungs(ladder):
        return []
    worst, best = (np.mean(np.asarray(ladder[rung])) for rung in NEAR_RUNGS)
    is_slower = any(worst < mean < math.inf for mean in means)
    return [LOWEST_RUNG] * is_slower + [HIGHEST_RUNG] * any(mean < best for mean in means)


def speedups(
    ladder: Ladder,
    passes: Mapping[float, float],
    baseline: Costs,
    scores: ArrayLike,
    costs: Costs,
    draw: int = 0,
) -> tuple[Speedup, Speedup]:
    """In gradient evaluations and in seconds. `passes` has what each rung cost.

    Each task must have its own `draw`, so that tasks are resampled independently.
    """
    rungs, own = usable_rungs(ladder), np.asarray(scores, float)
    seeds = np.random.default_rng(draw).integers(len(own), size=(1 + RESAMPLES, len(own)))
    seeds[0] = np.arange(len(own))  # the seeds as they are
    heights = np.array([ladder[rung] for rung in rungs], float)[:, seeds].mean(2).T
    heights, targets = np.minimum.accumulate(heights, 1), own[seeds].mean(1)
    places = np.log([passes[rung] for rung in rungs])
    needed = np.exp([np.interp(-t, -row, places) for t, row in zip(targets, heights, strict=True)])
    outside = {"over": targets < heights[:, -1], "under": targets > heights[:, 0]}
    bounds = frozenset(word for word, holds in outside.items() if holds[0])
    ends = frozenset(word for word, holds in outside.items() if holds.mean() > 0.025)

    pace = np.median(baseline.seconds[seeds], 1) / baseline.passes
    ratios = needed / costs.passes, needed * pace / np.median(costs.seconds[seeds], 1)
    in_passes, in_seconds = (Speedup(float(each[0]), bounds, each[1:], ends) for each in ratios)
    return in_passes, in_seconds


def geometric_mean(of_tasks: Sequence[Speedup]) -> Speedup:
    return Speedup(
        math.exp(np.mean([math.log(each.value) for each in of_tasks])),
        frozenset().union(*(each.bounds for each in of_tasks)),
        np.exp(np.mean([np.log(each.resampled) for each in of_tasks], 0)),
        frozenset().union(*(each.open_ends for each in of_tasks)),
    )
