"""Speed-ups: the budget that the baseline needs to end where another optimizer ends.

Scores are validation scores at the last step, signed so that lower is better.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtrit
lazy from scipy.interpolate import PchipInterpolator

from bsbench.report.scores import logs
from bsbench.report.statistics import mean_interval

NEAR_SHARES = (0.5, 2.0)  # of the budget
LOWEST_SHARE, HIGHEST_SHARE = 0.25, 4.0
GRID = 801  # budgets at which the curves are compared


class Speedup(NamedTuple):
    value: float
    low: float  # like `high`, NaN with a single seed
    high: float
    bounds: frozenset[str] = frozenset()  # `over` or `under`, if it lies beyond all the budgets
    open_ends: frozenset[str] = frozenset()  # likewise, for the ends of its interval
    left_out: int = 0  # seeds on which either optimizer diverged

    @property
    def bound(self) -> str:
        return "about" if len(self.bounds) > 1 else "".join(self.bounds)


def ladder_of(runs: pd.DataFrame) -> pd.DataFrame:
    """Return the baseline's scores on one task, with a row per seed and a column per budget."""
    own = runs[runs.optimizer.isin(runs.optimizer[runs.purpose == "ladder"])]
    own = own[own.role.isin(["final", "budget"]) & (own.status != "missing")]
    return own.pivot(index="seed", columns="share", values="score")


def usable(ladder: pd.DataFrame) -> pd.DataFrame:
    """Return the budgets over which the baseline gains, if it clearly does from half to twice."""
    ladder = ladder.where(np.isfinite(ladder))
    half, twice = NEAR_SHARES
    if not {half, 1.0, twice} <= set(ladder):
        return pd.DataFrame()
    near = ladder[[half, 1.0, twice]].dropna()
    gain = mean_interval((_logarithm(near) @ [1, 0, -1]) if len(near) else [])
    if not (gain.mean > 0 and near.median().is_monotonic_decreasing) or gain.low <= 0:
        return pd.DataFrame()
    for far, next_to in (LOWEST_SHARE, half), (HIGHEST_SHARE, twice):
        # A far budget counts only if it costs no seed.
        if far in ladder and (scores := ladder[far][near.index]).notna().all():
            gains = (scores - near[next_to]).median() * (next_to - far) > 0
            near = near.assign(far=scores).rename(columns={"far": far}) if gains else near
    return near.sort_index(axis=1)


def speedup(ladder: pd.DataFrame, scores: pd.Series, costs: NDArray) -> Speedup | None:
    """Return a speed-up, given the cost of each of the baseline's budgets over the rival's.

    Each seed has its own curve of the baseline's score against the budget's logarithm. The interval
    holds the budgets at which a paired t test cannot tell those curves from the rival's scores.
    """
    seeds = ladder.index.intersection(scores.index[np.isfinite(scores)])
    if seeds.empty:
        return None
    values = _logarithm(np.column_stack([ladder.loc[seeds], scores[seeds]]))
    grid = np.linspace(math.log(costs[0]), math.log(costs[-1]), GRID)
    leads = PchipInterpolator(np.log(costs), values[:, :-1], axis=1)(grid) - values[:, -1:]
    mean, count = leads.mean(0), len(seeds)
    value = grid[np.argmax(mean <= 0)] if (mean <= 0).any() else grid[-1]
    bounds = {"under": mean[0] < 0, "over": (mean > 0).all()}
    low = high = math.nan
    if count > 1:
        half = stdtrit(count - 1, 0.975) * leads.std(0, ddof=1) / math.sqrt(count)
        inside = [value, *grid[np.abs(mean) <= half]]
        low, high = min(inside), max(inside)
    ends = {"under": low == grid[0], "over": high == grid[-1]}
    return Speedup(
        math.exp(value),
        math.exp(low),
        math.exp(high),
        frozenset(filter(bounds.__getitem__, bounds)),
        frozenset(filter(ends.__getitem__, ends)),
        len(scores) - count,
    )


def _logarithm(scores: NDArray | pd.DataFrame) -> NDArray:
    """Return a loss's logarithm, which falls more evenly and tames a run that nearly diverged."""
    scores = np.asarray(scores, float)
    return np.log(scores) if (scores > 0).all() else scores


def task_speedups(
    runs: pd.DataFrame, rows: pd.DataFrame, baseline: str, timings: dict[str, list[float]]
) -> dict[str, tuple[Speedup | None, Speedup | None]]:
    """Return the speed-ups in steps and in seconds, given a task's runs and the judge's rows."""
    ladder = usable(ladder_of(runs))
    finals = {row.optimizer: row.runs for row in rows.itertuples() if row.seeds}
    if ladder.empty or finals.pop(baseline, None) is None:
        return {}
    own = runs[(runs.optimizer == baseline) & (runs.role != "trial")]
    passes, found = np.array([_passes(own[own.share == share]) for share in ladder]), {}
    for name, each in finals.items():
        in_steps = speedup(ladder, each.set_index("seed").score, passes / _passes(each))
        in_seconds = None
        if in_steps and {name, baseline} <= timings.keys():
            mean, low, high, _ = mean_interval(np.log(timings[baseline]) - np.log(timings[name]))
            in_seconds = product([in_steps, Speedup(math.exp(mean), math.exp(low), math.exp(high))])
        found[name] = in_steps, in_seconds
    return found


def _passes(runs: pd.DataFrame) -> float:
    return statistics.fmean(log["gradient_passes"].iat[-1] for log in logs(runs).values())


def product(factors: Sequence[Speedup], power: float = 1.0) -> Speedup:
    """Return a power of the product of independent ratios. Their errors add as squares."""
    value, low, high = power * np.log([each[:3] for each in factors]).T
    centre = value.sum()
    return Speedup(
        math.exp(centre),
        math.exp(centre - math.dist(value, low)),
        math.exp(centre + math.dist(value, high)),
        frozenset().union(*(each.bounds for each in factors)),
        frozenset().union(*(each.open_ends for each in factors)),
        sum(each.left_out for each in factors),
    )


def geometric_mean(of_tasks: Sequence[Speedup]) -> Speedup:
    return product(of_tasks, 1 / len(of_tasks))
