"""Reads scores and curves from rows of the table of runs, and writes them as text."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from bsbench.config.roles import Settings
from bsbench.report.statistics import Interval, mean_interval
from bsbench.runs.folder import Metric

ROUNDING = 1e-6  # the share of a score that a change in the order of a sum can move it by
DIVERGED = ("diverged", "no_bounds")  # finding no bounds is a result too, and the worst one
MAX_LINES = 14  # in one figure
SPLIT_WORDS = {"train": "training", "val": "validation", "test": "test"}


def logs(runs: pd.DataFrame) -> dict[int, pd.DataFrame]:
    """Return the metrics.csv of each finished run, by seed."""
    return {seed: log for seed, log in zip(runs.seed, runs.log, strict=True) if log is not None}


def networks(runs: pd.DataFrame) -> pd.DataFrame | None:
    """Return a cross-validation's trained networks, by seed, simulation and fold."""
    found = {s: folds for s, folds in zip(runs.seed, runs.folds, strict=True) if folds is not None}
    return pd.concat(found) if found else None


def last_values(runs: pd.DataFrame, column: str) -> pd.Series:
    """Return the final values, indexed so that equal labels had the same start and data."""
    if (trained := networks(runs)) is not None and column in trained:
        return trained[column]
    values = {seed: log[column].iat[-1] for seed, log in logs(runs).items() if column in log}
    return pd.Series(values, dtype=float)


def curves(runs: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return a column per seed. A run that stopped early keeps its last value."""
    return pd.DataFrame({seed: log[column] for seed, log in logs(runs).items()}).ffill()


def costs_of_goal(runs: pd.DataFrame, column: str) -> pd.Series:
    """Return what each network took to meet the error goal, which is infinite if it missed it."""
    trained = networks(runs)
    assert trained is not None
    return trained[column].where(trained["status"] == "goal_met", math.inf)


def has_column(runs: pd.DataFrame, column: str) -> bool:
    finished = [log for log in runs.log if log is not None]
    return bool(finished) and all(column in log for log in finished)


def metric_of(runs: pd.DataFrame) -> Metric:
    named = (Metric(s["metric"], s["higher_is_better"]) for s in runs.summary if "metric" in s)
    return next(named, Metric("loss", False))


def interval(
    runs: pd.DataFrame, column: str, values: pd.Series, less: pd.Series | None = None
) -> Interval:
    """Return the interval of some runs' scores, or of their paired differences from others."""
    if values.empty or (less is not None and less.empty):
        return mean_interval([])
    scores = values
    if less is not None:
        values, less = values.align(less, join="inner")
        scores, values = pd.concat([values, less]), values - less
    settings, overlap = runs.settings.iat[0], 0.0
    if folds := settings.get("dataset.folds"):
        overlap = 1 / ((folds - 1) * (1 - settings.get("dataset.val_fraction", 0)))
    return mean_interval(values, overlap, _resolution(runs, settings, column, scores))


def estimate(runs: pd.DataFrame, column: str) -> Interval:
    return interval(runs, column, last_values(runs, column))


def _resolution(runs: pd.DataFrame, settings: Settings, column: str, values: pd.Series) -> float:
    """Return one example's share if the score counts examples, and otherwise its rounding."""
    summary: dict = next((summary for summary in runs.summary if "rows" in summary), {})
    rows = summary.get(f"{column.partition('_')[0]}_rows", 0)
    if folds := settings.get("dataset.folds"):
        rows = min(summary.get("rows", 0) / folds, settings["dataset.limit_test"] or math.inf)
    values = values[np.isfinite(values)]
    if values.empty:
        return 0.0
    whole = 100 if values.max() > 1 else 1
    counts = rows * values.to_numpy(float) / whole
    # Scores that are tiny, or all the same, are whole numbers of examples only by chance.
    is_whole = np.ptp(counts.round()) > 0 and np.allclose(counts, counts.round(), 0, 1e-3)
    is_count = column.endswith("accuracy") or is_whole
    if rows and is_count and not column.endswith(("loss", "perplexity")):
        return whole / rows
    return ROUNDING * float(values.abs().max())


@dataclass(frozen=True)
class Unit:
    """How one task's metric is shown: to the same decimal place throughout its tables."""

    metric: Metric
    scale: int  # accuracies are shown in percent, unless a user's task has already made them that
    decimals: int

    @classmethod
    def of(cls, runs: pd.DataFrame, best_score: float) -> Self:
        metric = metric_of(runs)
        is_share = all((summary.get("test_accuracy") or 0) <= 1 for summary in runs.summary)
        scale = 100 if metric.name == "accuracy" and is_share else 1
        size = abs(best_score) if math.isfinite(best_score) and best_score else 1
        if scale == 100 or (metric.name == "perplexity" and size >= 10):
            return cls(metric, scale, 2)
        return cls(metric, scale, max(3 - math.floor(math.log10(size)), 0))

    @property
    def name(self) -> str:
        return f"{self.metric.name}, %" if self.scale == 100 else self.metric.name

    def heading(self, split: str) -> str:
        return f"{SPLIT_WORDS[split].capitalize()} {self.name}"

    def number(self, value: float, sign: str = "") -> str:
        value *= self.scale
        if not abs(value) < 1e6 or self.decimals > 6:
            return significant(value, sign=sign)
        return f"{value:{sign}z.{self.decimals}f}"

    def with_margin(self, mean: float, high: float) -> str:
        return " ± ".join(filter(None, map(self.number, [mean, high - mean])))

    def span(self, *ends: float, sign: str = "") -> str:
        if self.scale == 100 and not sign:  # a t interval knows nothing of 0% and 100%
            ends = tuple(np.clip(ends, 0, 1))
        low, high = (self.number(end, sign) for end in ends)
        return f"[{low}, {high}]" if low else ""


def significant(value: float, digits: int = 3, sign: str = "") -> str:
    if not math.isfinite(value):
        return "" if math.isnan(value) else f"{value:{sign}}"
    if value and not 1e-4 <= abs(value) < 1e6:
        return f"{value:{sign}.{digits - 1}e}"
    decimals = max(digits - 1 - math.floor(math.log10(abs(value))), 0) if value else 0
    return f"{value:{sign}.{decimals}f}"


@dataclass(frozen=True, eq=False)
class TaskResults:
    """One task of a sweep or a comparison, as its tables and figures need it."""

    title: str
    runs: pd.DataFrame
    rows: pd.DataFrame  # the judge's, each with a `label`, in the order that they are shown
    unit: Unit
    splits: list[str]  # the held-out ones whose curves may be shown
    headline: str = "test"  # the split that the main table shows

    @property
    def settings(self) -> Settings:
        """Return the settings of one run, which has those that all runs on the task share."""
        return next(filter(None, self.runs.settings), {})

    @property
    def metric(self) -> Metric:
        return self.unit.metric

    @property
    def drawn(self) -> list[Any]:
        """Return the rows that its figures show."""
        return [row for row in self.rows.itertuples() if row.seeds][:MAX_LINES]

    @property
    def has_goal(self) -> bool:
        return bool(self.settings.get("trainer.error_goal") and self.settings.get("dataset.folds"))
