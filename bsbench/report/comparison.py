"""A comparison's results: the judge's rows for its runs, with what was chosen and the speed-ups."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median, median_low
from typing import Any

import pandas as pd

from bsbench.report.judge import judge
from bsbench.report.scores import MAX_LINES, TaskResults, Unit, logs, metric_of
from bsbench.report.speedup import Speedup, geometric_mean, ladder_of, task_speedups
from bsbench.runs.comparison import BRACKET, Record, TaskRecord
from bsbench.runs.table import comparison_runs

LINES_WITH_RIVALS = 6


@dataclass(frozen=True, eq=False, kw_only=True)
class ComparedTask(TaskResults):
    """One task of a comparison. Its `rows` are the optimizers, in the order that they were listed.

    Beside the judge's columns they have `trials`, `trials_per_seed`, `chosen`, `rate`, `space`,
    `in_steps`, `in_seconds`, `step_seconds`, `peak_bytes`, and the judge's row for it `untuned`.
    """

    record: TaskRecord

    @cached_property
    def ladder(self) -> pd.DataFrame:
        return ladder_of(self.runs)

    @property
    def score_name(self) -> str:
        """Return the name of the validation score that was tuned on."""
        return "loss" if self.record.tune_on == "loss" else self.metric.name

    @property
    def length(self) -> str:
        size = self.settings.get("trainer.batch_size")
        return f"{self.record.steps:,} steps " + (
            f"at batch size {size}" if size else "on all rows"
        )

    @property
    def merits(self) -> pd.Series:
        """Return the means, signed so that higher is better, or NaN where a seed diverged."""
        return (self.metric.sign * self.rows["mean"]).where(self.rows.diverged == 0)

    @cached_property
    def places(self) -> pd.Series:
        """Return each row's place, from 1. One that leaves out diverged seeds comes last."""
        return self.merits.rank(ascending=False, method="min", na_option="bottom")

    @cached_property
    def drawn(self) -> list[Any]:
        """Return the baseline's row, the listed optimizers', and those of the best added rivals."""
        rows = [row for row in self.rows.itertuples() if row.seeds]

        def is_asked_for(row: Any) -> bool:
            return row.verdict == "baseline" or self.record.optimizers[row.optimizer].is_listed

        count = min(max(sum(map(is_asked_for, rows)), LINES_WITH_RIVALS), MAX_LINES)
        rows.sort(
            key=lambda r: (r.verdict != "baseline", not is_asked_for(r), self.places[r.Index])
        )
        return sorted(rows[:count], key=lambda row: row.Index)

    def row(self, optimizer: str) -> Any:
        return self._by_name[optimizer]

    @cached_property
    def _by_name(self) -> dict[str, Any]:
        return {row.optimizer: row for row in self.rows.itertuples()}


def compared_tasks(record: Record, folder: Path, stored: pd.DataFrame) -> list[ComparedTask]:
    runs, tasks = _at_timed_speed(comparison_runs(record, folder, stored), record), []
    verdicts = judge(
        runs, record.baseline, correct_over="all" if record.tuned_once else "optimizer"
    )
    untuned = _untuned(record, folder, stored, runs)
    for name, task in record.tasks.items():
        own = runs[runs.task == name]
        rows = verdicts[verdicts.task == name].set_index("optimizer", drop=False)
        rows = rows.loc[list(task.optimizers)].reset_index(drop=True)
        speedups, more = task_speedups(own, rows, record.baseline, task.timings), []
        for optimizer, tuned in task.optimizers.items():
            its = own[(own.optimizer == optimizer) & (own.share == 1)]
            trials, finals = (its[its.purpose == each] for each in ("trial", "final"))
            counts = [len(counted_trials(search)) for _, search in trials.groupby("search")]
            in_steps, in_seconds = speedups.get(optimizer, (None, None))
            seconds = [log.seconds.sum() / log.step.iat[-1] for log in logs(finals).values()]
            is_timed = seconds and optimizer in task.timings
            more.append(
                {"label": optimizer, "trials": trials, "trials_per_seed": max(counts, default=0)}
                | {
                    "chosen": _typical(list(finals.point)),
                    "untuned": untuned.get((name, optimizer)),
                }
                | {"rate": tuned.rate or "", "space": tuned.space}
                | {"in_steps": in_steps, "in_seconds": in_seconds}
                | {"step_seconds": median(seconds) if is_timed else math.nan}
                | {"peak_bytes": task.peak_bytes.get(optimizer) or math.nan}
            )
        rows = rows.join(pd.DataFrame(more))
        best = rows["mean"].max() if metric_of(own).higher_is_better else rows["mean"].min()
        tasks.append(ComparedTask(name, own, rows, Unit.of(own, best), ["val"], record=task))
    return tasks


def _at_timed_speed(runs: pd.DataFrame, record: Record) -> pd.DataFrame:
    """Restate all times at the speeds that were timed side by side, which alone compare."""
    if record.tuned_once:  # its timings are those of its runs
        return runs
    summaries, restated = list(runs.summary), list(runs.log)
    for number, run in enumerate(runs.itertuples()):
        timed = record.tasks[run.task].timings.get(run.optimizer)
        took, passes = (run.summary.get(key) for key in ("total_seconds", "gradient_passes"))
        if timed and took and passes:
            factor = median(timed) * passes / took
            times = {k: factor * v for k, v in run.summary.items() if k.endswith("seconds") and v}
            summaries[number] = run.summary | times
            if run.purpose == "final" and run.log is not None:
                restated[number] = run.log.assign(
                    **factor * run.log.filter(regex="^(optimizer_)?seconds$")
                )
    return runs.assign(summary=summaries, log=pd.Series(restated, runs.index, object))


def _untuned(
    record: Record, folder: Path, stored: pd.DataFrame, runs: pd.DataFrame
) -> dict[tuple[str, str], Any]:
    """Judge each optimizer as it comes against the tuned baseline, by task and optimizer."""
    if not record.untuned:
        return {}
    own = comparison_runs(record.model_copy(update={"runs": record.untuned}), folder, stored)
    tuned = runs[(runs.optimizer == record.baseline) & (runs.role == "final")].assign(optimizer="")
    own = own[own.task.isin(tuned.task)].assign(role="final")
    if own.empty:
        return {}
    verdicts = judge(pd.concat([own, tuned]).drop(columns="purpose"), "")
    return {(row.task, row.optimizer): row for row in verdicts.itertuples()}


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


def has_speedups(tasks: Sequence[ComparedTask]) -> bool:
    return any(any(task.rows.in_steps) for task in tasks)


def was_tuned(tasks: Sequence[ComparedTask], optimizer: str) -> bool:
    return any(len(task.row(optimizer).trials) for task in tasks)


def overall_speedups(
    tasks: Sequence[ComparedTask], optimizer: str, baseline: str
) -> tuple[Speedup, Speedup | None, int] | None:
    """Return the speed-ups in steps and seconds, and on how many well-tuned tasks they rest."""
    rows = [task.row(optimizer) for task in tasks if not task.row(baseline).objection]
    if not (rows := [row for row in rows if row.in_steps and not row.objection]):
        return None
    is_timed = all(row.in_seconds for row in rows)
    in_seconds = geometric_mean([row.in_seconds for row in rows]) if is_timed else None
    return geometric_mean([row.in_steps for row in rows]), in_seconds, len(rows)
