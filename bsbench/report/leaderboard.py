"""A comparison's optimizers in order of speed, over all its tasks, as a table and as a figure."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from bsbench.report.comparison import ComparedTask, has_speedups, overall_speedups, was_tuned
from bsbench.report.formats import Cells, Table
from bsbench.report.proper_names import proper
from bsbench.report.scores import last_values
from bsbench.report.speedup import Speedup
from bsbench.report.style import MARKERS, Chart, Palette, add_legend, draw, new_figure, plain
from bsbench.report.wording import MARKS, bracket, budget, factor
from bsbench.runs.comparison import Record

ONE = Speedup(1.0, math.nan, math.nan)
BOUND_MARKERS = {"over": ">", "under": "<"}
EXPLAINED = {
    "Tasks": "Tasks counts those on which an optimizer is better (▲) or worse (▼) than {0}, or "
    "where that is unclear (?).",
    "Speed-up in steps": "A speed-up is the budget that {0} needs for the same validation score, "
    "over the optimizer's own, with a 95% interval.",
    "Untuned loss": "The untuned loss is the test loss with no tuning, over that of {0}.",
    "Step cost": "The cost of a step and the peak memory of tensors are relative to {0}.",
}


def ranked(record: Record, tasks: Sequence[ComparedTask]) -> list[str]:
    """Return the optimizers by their speed-up in steps, and then by their mean place on a task."""

    def merit(name: str) -> tuple[float, float]:
        in_steps = _speedups(record, tasks, name)[0]
        places = [task.places[task.row(name).Index] for task in tasks]
        return -round(in_steps.value, 6) if in_steps else 0, statistics.fmean(places)

    return sorted(tasks[0].record.optimizers, key=merit)


def leaderboard(record: Record, tasks: Sequence[ComparedTask], name: str) -> Table:
    rows = [_cells(record, tasks, optimizer) for optimizer in ranked(record, tasks)]
    is_listed = [tasks[0].record.optimizers[row["Optimizer"]].is_listed for row in rows]
    bold = [(is_listed.index(True), "Optimizer")] if not all(is_listed) else []
    table = Table.of(name, f"Leaderboard: {record.name}", rows, bold=frozenset(bold))
    baseline = "tuned " * was_tuned(tasks, record.baseline) + proper(record.baseline)
    note = [text.format(baseline) for key, text in EXPLAINED.items() if key in table.header]
    note += ["Ratios are geometric means over the tasks."] * (len(tasks) > 1 and len(note) > 1)
    return table.for_a_paper(" ".join(note), budget(record, tasks))


def _cells(record: Record, tasks: Sequence[ComparedTask], name: str) -> Cells:
    rows = [task.row(name) for task in tasks]
    counts = Counter(MARKS.get(row.verdict, "?") for row in rows)
    verdicts = " ".join(f"{counts[mark]}{mark}" for mark in "▲?▼" if counts[mark])
    if name == record.baseline or all(row.error for row in rows):
        verdicts = "baseline" if name == record.baseline else "no result"
    in_steps, in_seconds, count = _speedups(record, tasks, name)
    on_some = f" on {count} of {len(tasks)}" if 0 < count < len(tasks) else ""
    return {
        "Optimizer": name,
        "Tasks": verdicts,
        "Speed-up in steps": _speedup_cell(in_steps) + on_some,
        "In seconds": _speedup_cell(in_seconds),
        "Untuned loss": _untuned(tasks, name, record.baseline),
        "Step cost": _cost(tasks, name, record.baseline, "step_seconds"),
        "Peak memory": _cost(tasks, name, record.baseline, "peak_bytes"),
    }


def _speedup_cell(speedup: Speedup | None) -> str:
    return factor(speedup) + bracket(speedup, "<", ">") if speedup else ""  # words are too wide


def _speedups(
    record: Record, tasks: Sequence[ComparedTask], name: str
) -> tuple[Speedup | None, Speedup | None, int]:
    if name == record.baseline and has_speedups(tasks):
        return ONE, ONE if any(any(task.rows.in_seconds) for task in tasks) else None, len(tasks)
    return overall_speedups(tasks, name, record.baseline) or (None, None, 0)


def _untuned(tasks: Sequence[ComparedTask], name: str, baseline: str) -> str:
    rows = [task.row(name).untuned for task in tasks]
    if None in rows:
        return ""
    if failed := sum(row.seeds < len(row.runs) for row in rows):
        return f"fails on {failed}"
    losses = [
        [last_values(each.runs, "test_loss").mean() for each in (row, task.row(baseline))]
        for row, task in zip(rows, tasks, strict=True)
    ]
    return _ratio(losses)


def _cost(tasks: Sequence[ComparedTask], name: str, baseline: str, column: str) -> str:
    return _ratio(
        [[getattr(task.row(each), column) for each in (name, baseline)] for task in tasks]
    )


def _ratio(pairs: list[list[float]]) -> str:
    """Return the geometric mean of some pairs' ratios, if all their numbers are positive."""
    if not (np.array(pairs) > 0).all():
        return ""
    return f"{statistics.geometric_mean(one / other for one, other in pairs):.2f}×"


def speedups(record: Record, tasks: Sequence[ComparedTask], colours: Palette) -> Chart:
    names = ranked(record, tasks)
    overall = [_speedups(record, tasks, name) for name in names]
    costs = {"in_steps": "steps", "in_seconds": "seconds"}
    if not any(in_seconds for _, in_seconds, _ in overall):
        del costs["in_seconds"]
    chart, panels = new_figure(f"Speed-up over {proper(record.baseline)}", len(costs))
    chart.set_figheight(1.3 + 0.24 * len(names))
    chart.panel_height = 0.7 + 0.19 * len(names)
    labels, ends = [plain(proper(name), 24) for name in names], [0.5, 2.0]
    for number, (axes, cost) in enumerate(zip(panels, costs, strict=True)):
        axes.yaxis.update_units(labels)
        for task, marker in zip(tasks if len(tasks) > 1 else [], itertools.cycle(MARKERS)):
            own = [getattr(task.row(name), cost) for name in names]
            values = [each.value if each else math.nan for each in own]
            marks: Any = {"marker": marker, "ms": 4, "mfc": "none", "mew": 0.6, "linestyle": ""}
            draw(axes, task.title, values, labels, color="0.45", **marks)
            ends += values
        for name, label, pair in zip(names, labels, overall, strict=True):
            if isinstance(each := pair[number], Speedup):
                style = {"color": colours[name], "marker": BOUND_MARKERS.get(each.bound, "o")}
                draw(axes, "", [each.value], [label], [each.low], [each.high], ms=6, **style)
                ends += each[:3]
    for axes, unit in zip(panels, costs.values(), strict=True):
        axes.axvline(1, color="0.3", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:.2g}×"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set(xlim=(np.nanmin(ends) / 1.2, np.nanmax(ends) * 1.2), ylim=(len(names) - 0.5, -0.5))
        axes.set_xlabel(f"speed-up in {unit}")
        axes.tick_params(labelleft=axes is panels[0])
    add_legend(chart)
    return chart
