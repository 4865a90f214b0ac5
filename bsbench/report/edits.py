"""Show an optimizer's results before and after its code was last edited."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from bsbench.report.comparison import ComparedTask
from bsbench.report.formats import Table
from bsbench.report.judge import judge
from bsbench.runs.comparison import Record
from bsbench.runs.table import comparison_runs

HEADER = ["Task", "Optimizer", "Version", "Test score", "Verdict", "Change, with 95% interval"]
NOTE = "The verdicts are against the baseline. A change is paired by seed, and is not corrected."


def edit_tables(
    record: Record, folder: Path, stored: pd.DataFrame, tasks: Sequence[ComparedTask], name: str
) -> Iterator[Table]:
    """Yield the table of edited optimizers, if there are any. It is no part of a paper's tables."""
    if not record.before_edit:
        return
    edited = {run.entry for run in record.before_edit}
    others = [run for run in record.runs if run.entry not in edited or run.share != 1]
    earlier = record.model_copy(update={"runs": others + record.before_edit})
    before = judge(comparison_runs(earlier, folder, stored), record.baseline)
    rows = []
    for task in tasks:
        for old in before[before.task == task.title].itertuples():
            new = task.row(old.optimizer)
            if (task.title, old.optimizer) not in edited or not (old.seeds and new.seeds):
                continue
            both = pd.concat([old.runs.assign(optimizer="before"), new.runs])
            change = judge(both.drop(columns="purpose"), "before").iloc[-1]
            ends = task.unit.span(change.difference_low, change.difference_high, sign="+")
            changed = f"{task.unit.number(change.difference, '+')} {ends}".strip()
            for version, row, last in ("previous", old, ""), ("latest", new, changed):
                score = task.unit.with_margin(row.mean, row.ci_high)
                rows.append([task.title, old.optimizer, version, score, row.verdict, last])
    if rows:
        yield Table(f"{name}-last-edit", "Before and after the last edit", HEADER, rows, NOTE)
