"""Table cells that sweeps and comparisons share, and the splitting of a wide table."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from bsbench.report.formats import Cells, Table
from bsbench.report.scores import TaskResults, logs, significant

DIFFERENCE = ["Difference", "95% interval of the difference"]
SPEED = ["Epochs of gradients", "ms per step", "Optimizer's ms per step", "Optimizer state, MB"]
RANGE_TEST = ["Range test steps", "Range test seconds"]


def score_cells(task: TaskResults, row: Any) -> Cells:
    """Return the cells for a row of the judge's."""
    unit = task.unit
    return {
        "Seeds": str(row.seeds),
        "Diverged": str(row.diverged) if task.rows.diverged.any() else "",
        unit.heading(task.headline): unit.number(row.mean),
        "95% interval": unit.span(row.ci_low, row.ci_high),
    }


def difference_cells(task: TaskResults, row: Any) -> Cells:
    ends = task.unit.span(row.difference_low, row.difference_high, sign="+")
    return dict(zip(DIFFERENCE, [task.unit.number(row.difference, "+"), ends], strict=True))


def speed_cells(runs: pd.DataFrame) -> Cells:
    """Return the costs of a step, as medians over the runs, since one may have shared its core."""
    if not (finished := logs(runs).values()):
        return {}
    passes = statistics.fmean(log["gradient_passes"].iat[-1] for log in finished)
    cells = {SPEED[0]: significant(passes)}
    if not runs.settings.iat[0].get("dataset.folds"):  # a study's networks stop at different steps
        for name, column in zip(SPEED[1:], ["seconds", "optimizer_seconds"], strict=False):
            timed = [log for log in finished if column in log]
            times = [1000 * log[column].sum(skipna=False) / log["step"].iat[-1] for log in timed]
            cells[name] = significant(statistics.median(times)) if times else ""
    sizes = [summary.get("optimizer_state_bytes") for summary in runs.summary]
    if sizes := [size for size in sizes if size is not None]:
        cells[SPEED[3]] = significant(max(sizes) / 1e6)
    return cells


def range_test_cells(runs: pd.DataFrame) -> Cells:
    """Return the range test's mean cost, over the runs that recorded it."""
    if not (timed := [summary for summary in runs.summary if "range_test_seconds" in summary]):
        return {}
    steps = statistics.fmean(summary["range_test_steps"] for summary in timed)
    seconds = statistics.fmean(summary["range_test_seconds"] for summary in timed)
    return dict(zip(RANGE_TEST, [f"{steps:.0f}", f"{seconds:.1f}"], strict=True))


def parts_of(
    whole: Table, labels: Sequence[str], parts: Mapping[str, tuple[Sequence[str], str]]
) -> Iterator[Table]:
    """Yield tables that fit a page, given the columns and the note of each."""
    for part, (columns, note) in parts.items():
        table = whole.only(columns)
        if rows := [[label, *r] for label, r in zip(labels, table.rows, strict=True) if any(r)]:
            title = f"{part.capitalize()}: {whole.title}"
            name = f"{whole.name}-{part.replace(' ', '-')}"
            yield Table(name, title, ["Optimizer", *table.header], rows, note)
