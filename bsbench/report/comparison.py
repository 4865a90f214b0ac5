"""A comparison's results: the judge's rows for its runs, with what was chosen and the speed-ups."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from bsbench.report.judge import judge
from bsbench.report.scores import TaskResults, Unit, metric_of
from bsbench.report.speedup import Speedup, geometric_mean, ladder_of, task_speedups
from bsbench.runs.comparison import Record, TaskRecord
from bsbench.runs.table import comparison_runs


@dataclass(frozen=True, eq=False, kw_only=True)
class ComparedTask(TaskResults):
    """One task of a comparison. Its `rows` are the optimizers, in the order that they were listed.

    Beside the judge's columns they have `trials`, `chosen`, `rate`, `space`, `in_steps` and
    `in_seconds`.
    """

    record: TaskRecord

    @cached_property
    def ladder(self) -> dict[float, list[float]]:
        return ladder_of(self.runs)

    @property
    def score_name(self) -> str:
        """Return the name of the validation score that was tuned on."""
        return "loss" if self.record.tune_on == "loss" else self.metric.name

    def row(self, optimizer: str) -> Any:
        return next(row for row in self.rows.itertuples() if row.optimizer == optimizer)


def compared_tasks(record: Record, folder: Path, stored: pd.DataFrame) -> list[ComparedTask]:
    runs = comparison_runs(record, folder, stored)
    verdicts, tasks = judge(runs, record.baseline), []
    for number, (name, task) in enumerate(record.tasks.items()):
        own = runs[runs.task == name]
        rows = verdicts[verdicts.task == name].set_index("optimizer", drop=False)
        rows = rows.loc[list(task.optimizers)].reset_index(drop=True)
        speedups = task_speedups(own, rows, record.baseline, draw=number)
        finals = dict(zip(own.optimizer, own.point, strict=True))
        is_chosen = set(own.optimizer[own.purpose == "final"])
        more = [
            {
                "label": optimizer,
                "trials": own[(own.optimizer == optimizer) & (own.purpose == "trial")],
                "chosen": finals[optimizer] if optimizer in is_chosen else {},
                "rate": tuned.rate or "",
                "space": tuned.space,
                "in_steps": speedups.get(optimizer, (None, None))[0],
                "in_seconds": speedups.get(optimizer, (None, None))[1],
            }
            for optimizer, tuned in task.optimizers.items()
        ]
        rows = rows.join(pd.DataFrame(more))
        best = rows["mean"].max() if metric_of(own).higher_is_better else rows["mean"].min()
        tasks.append(ComparedTask(name, own, rows, Unit.of(own, best), ["val"], record=task))
    return tasks


def overall_speedups(
    tasks: list[ComparedTask], optimizer: str, baseline: str
) -> tuple[Speedup, Speedup, int] | None:
    """Return the speed-ups in steps and seconds, and on how many well-tuned tasks they rest."""
    rows = [task.row(optimizer) for task in tasks if task.row(baseline).bracketed]
    measured = [(row.in_steps, row.in_seconds) for row in rows if row.in_steps and row.bracketed]
    if not measured:
        return None
    in_steps, in_seconds = map(geometric_mean, zip(*measured, strict=True))
    return in_steps, in_seconds, len(measured)
