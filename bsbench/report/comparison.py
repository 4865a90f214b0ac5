"""A comparison's results: the judge's rows for its runs, with what was chosen and the speed-ups."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median, median_low
from typing import Any

import pandas as pd

from bsbench.report.judge import judge
from bsbench.report.scores import TaskResults, Unit, metric_of
from bsbench.report.speedup import Speedup, geometric_mean, ladder_of, task_speedups
from bsbench.runs.comparison import BRACKET, Record, TaskRecord
from bsbench.runs.table import comparison_runs


@dataclass(frozen=True, eq=False, kw_only=True)
class ComparedTask(TaskResults):
    """One task of a comparison. Its `rows` are the optimizers, in the order that they were listed.

    Beside the judge's columns they have `trials`, `trials_per_seed`, `chosen`, `rate`, `space`,
    `in_steps` and `in_seconds`.
    """

    record: TaskRecord

    @cached_property
    def ladder(self) -> pd.DataFrame:
        return ladder_of(self.runs)

    @property
    def score_name(self) -> str:
        """Return the name of the validation score that was tuned on."""
        return "loss" if self.record.tune_on == "loss" else self.metric.name

    def row(self, optimizer: str) -> Any:
        return next(row for row in self.rows.itertuples() if row.optimizer == optimizer)


def compared_tasks(record: Record, folder: Path, stored: pd.DataFrame) -> list[ComparedTask]:
    runs, tasks = comparison_runs(record, folder, stored), []
    verdicts = judge(
        runs, record.baseline, correct_over="all" if record.tuned_once else "optimizer"
    )
    for name, task in record.tasks.items():
        own = runs[runs.task == name]
        rows = verdicts[verdicts.task == name].set_index("optimizer", drop=False)
        rows = rows.loc[list(task.optimizers)].reset_index(drop=True)
        speedups, more = task_speedups(own, rows, record.baseline, task.timings), []
        for optimizer, tuned in task.optimizers.items():
            its = own[(own.optimizer == optimizer) & (own.share == 1)]
            trials = its[its.purpose == "trial"]
            counts = [len(counted_trials(search)) for _, search in trials.groupby("search")]
            in_steps, in_seconds = speedups.get(optimizer, (None, None))
            more.append(
                {"label": optimizer, "trials": trials, "trials_per_seed": max(counts, default=0)}
                | {"chosen": _typical(list(its.point[its.purpose == "final"]))}
                | {"rate": tuned.rate or "", "space": tuned.space}
                | {"in_steps": in_steps, "in_seconds": in_seconds}
            )
        rows = rows.join(pd.DataFrame(more))
        best = rows["mean"].max() if metric_of(own).higher_is_better else rows["mean"].min()
        tasks.append(ComparedTask(name, own, rows, Unit.of(own, best), ["val"], record=task))
    return tasks


def counted_trials(search: pd.DataFrame) -> list[float]:
    """Return the scores of one search's trials. Of its walk, only the best three count."""
    is_walk = search.rung.notna()
    return [*sorted(search.score[is_walk])[:BRACKET][::-1], *search.score[~is_walk]]


def _typical(points: list[Any]) -> Any:
    """Return the median of each setting over the seeds, or its commonest value if it has none."""
    if not points:
        return {}
    if isinstance(points[0], dict):
        return {name: _typical([point[name] for point in points]) for name in points[0]}
    if all(type(point) is list and len(point) == len(points[0]) for point in points):
        return [_typical(list(values)) for values in zip(*points, strict=True)]
    if all(type(point) in (int, float) for point in points):
        return median_low(points) if len(points) % 2 else float(f"{median(points):.6g}")
    return max(points, key=points.count)


def overall_speedups(
    tasks: list[ComparedTask], optimizer: str, baseline: str
) -> tuple[Speedup, Speedup | None, int] | None:
    """Return the speed-ups in steps and seconds, and on how many well-tuned tasks they rest."""
    rows = [task.row(optimizer) for task in tasks if not task.row(baseline).objection]
    if not (rows := [row for row in rows if row.in_steps and not row.objection]):
        return None
    is_timed = all(row.in_seconds for row in rows)
    in_seconds = geometric_mean([row.in_seconds for row in rows]) if is_timed else None
    return geometric_mean([row.in_steps for row in rows]), in_seconds, len(rows)
