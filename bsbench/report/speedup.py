"""Speed-ups: the budget that the baseline needs to end where another optimizer ends.

Scores are validation scores at the last step, a value per seed, signed so that lower is better.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from bsbench.report.scores import logs

NEAR_SHARES = (0.5, 2.0)  # shares of the budget
LOWEST_SHARE, HIGHEST_SHARE = 0.25, 4.0
RESAMPLES = 2000

Ladder = Mapping[float, ArrayLike]  # the baseline's scores, by its share of the budget


class Costs(NamedTuple):
    """What one optimizer's final runs cost."""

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


def usable_shares(ladder: Ladder) -> list[float]:
    """Return the budgets over which the baseline clearly gains, if it does on both sides of 1."""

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
    far = {LOWEST_SHARE: gains(LOWEST_SHARE), HIGHEST_SHARE: gains(2)}
    return sorted([1.0, *NEAR_SHARES, *filter(far.get, far)])


def ladder_of(runs: pd.DataFrame) -> dict[float, list[float]]:
    """Return the baseline's scores on one task, at each budget whose runs all have a result."""
    others = runs.optimizer[runs.purpose == "ladder"]
    own = runs[runs.optimizer.isin(others) & runs.purpose.isin(["final", "ladder"])]
    whole = own.groupby("share").filter(lambda each: (each.status != "missing").all())
    return {share: list(scores) for share, scores in whole.groupby("share").score}


def task_speedups(
    runs: pd.DataFrame, rows: pd.DataFrame, baseline: str, draw: int
) -> dict[str, tuple[Speedup, Speedup]]:
    """Return the speed-ups on one task, given its runs and the judge's rows."""
    ladder = ladder_of(runs)
    finals = {row.optimizer: row.runs for row in rows.itertuples() if row.seeds}
    if not usable_shares(ladder) or baseline not in finals:
        return {}
    own = runs[(runs.optimizer == baseline) & (runs.role != "trial")]
    passes = {share: _costs(own[own.share == share]).passes for share in usable_shares(ladder)}
    theirs = _costs(finals.pop(baseline))
    return {
        name: speedups(ladder, passes, theirs, each.score, _costs(each), draw)
        for name, each in finals.items()
    }


def _costs(runs: pd.DataFrame) -> Costs:
    finished = logs(runs)
    seconds = {seed: log["seconds"].sum() for seed, log in finished.items()}
    usual = statistics.median(seconds.values())  # for a seed that diverged
    passes = statistics.fmean(log["gradient_passes"].iat[-1] for log in finished.values())
    return Costs(passes, np.array([seconds.get(seed, usual) for seed in runs.seed]))


def speedups(
    ladder: Ladder,
    passes: Mapping[float, float],
    baseline: Costs,
    scores: ArrayLike,
    costs: Costs,
    draw: int = 0,
) -> tuple[Speedup, Speedup]:
    """Return the speed-up in gradient evaluations and in seconds. `passes` has each budget's cost.

    Each task must have its own `draw`, so that tasks are resampled independently.
    """
    shares, own = usable_shares(ladder), np.asarray(scores, float)
    seeds = np.random.default_rng(draw).integers(len(own), size=(1 + RESAMPLES, len(own)))
    seeds[0] = np.arange(len(own))  # the seeds as they are
    heights = np.array([ladder[share] for share in shares], float)[:, seeds].mean(2).T
    heights, targets = np.minimum.accumulate(heights, 1), own[seeds].mean(1)
    log_passes = np.log([passes[share] for share in shares])
    needed = np.exp(
        [np.interp(-t, -row, log_passes) for t, row in zip(targets, heights, strict=True)]
    )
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
