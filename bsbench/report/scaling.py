"""Find the tasks of a comparison that differ in one number, and plot the results against it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import NullLocator, StrMethodFormatter

from bsbench.config.roles import flatten
from bsbench.report.comparison import ComparedTask
from bsbench.report.proper_names import proper
from bsbench.report.style import (
    Chart,
    Palette,
    add_legend,
    draw,
    line_styles,
    log_axis,
    new_figure,
    plain,
)

SECTIONS = ("task", "dataset", "model", "trainer")
BATCH, STEPS = "trainer.batch_size", "trainer.steps"
FOLLOWS_THE_BUDGET = "trainer.eval_every"
BOUND_MARKERS = {"over": "^", "under": "v"}


class Scaling(NamedTuple):
    key: str
    tasks: dict[float, ComparedTask]  # by that setting's value, from the lowest


def scalings(tasks: Sequence[ComparedTask]) -> Iterator[Scaling]:
    found: dict[tuple[str, str], dict[float, ComparedTask]] = defaultdict(dict)
    for task in tasks:
        settings = _settings(task)
        for key, value in settings.items():
            if (number := _number(value)) is None:
                continue
            others = {k: v for k, v in settings.items() if k != key}
            if isinstance(value, list):
                others[key] = len(value)
            found[key, repr(others)][number] = task
            if key == BATCH and settings.get(STEPS):  # as many examples, in fewer steps
                others[STEPS] = f"{settings[STEPS] * value} examples"
                found[key, repr(others)][number] = task
    for (key, _), by_value in found.items():
        if len(by_value) > 1:
            yield Scaling(key, dict(sorted(by_value.items())))


def _settings(task: ComparedTask) -> dict[str, Any]:
    """Return what sets a task apart. Conjugate gradient counts its own steps, so it comes last."""
    finals = task.runs[(task.runs.purpose == "final") & (task.runs.status != "missing")]
    if finals.empty:
        return {}
    config = min(finals.config, key=lambda each: not each.get("scheduler"))
    settings = flatten({section: config.get(section) for section in SECTIONS})
    return {key: value for key, value in settings.items() if key != FOLLOWS_THE_BUDGET}


def _number(value: Any) -> float | None:
    """Return a setting's number. A list such as [64, 64] stands for the one that it repeats."""
    values = value if isinstance(value, list) else [value]
    are_numbers = all(type(each) in (int, float) for each in values)
    return values[0] if are_numbers and len(set(values)) == 1 else None


def scaling_figure(scaling: Scaling, baseline: str, colours: Palette) -> Chart:
    across, tasks = list(scaling.tasks), list(scaling.tasks.values())
    names = [row.optimizer for row in tasks[0].drawn]
    has_speedups = all(any(task.rows.in_steps) for task in tasks)
    is_tuned = any(row.rate and row.chosen for row in tasks[0].drawn)
    chart, (gains, *more) = new_figure(f"Against {scaling.key}", 1 + is_tuned)
    rates: list[float] = []
    for name, style in zip(names, line_styles(names, colours), strict=True):
        rows, style = [task.row(name) for task in tasks], style | {"marker": "o", "ms": 4}
        if name != baseline:
            found = [_gain(row, task, has_speedups) for row, task in zip(rows, tasks, strict=True)]
            draw(gains, proper(name), across, *np.transpose(found), **style)
            for value, row in zip(across, rows, strict=True) if has_speedups else ():
                if arrowhead := row.in_steps and BOUND_MARKERS.get(row.in_steps.bound):
                    gains.plot(value, row.in_steps.value, arrowhead, ms=9, color=style["color"])
        if more and rows[0].rate:
            chosen = [[point[row.rate] for point in row.runs.point] or [math.nan] for row in rows]
            low, middle, high = np.transpose([np.quantile(each, [0, 0.5, 1]) for each in chosen])
            draw(more[0], proper(name), across, middle, low, high, **style)
            rates += [*low, *high]
    gains.axhline(float(has_speedups), color="0.3", linewidth=0.8)
    gain = "speed-up in steps" if has_speedups else f"gain in test {tasks[0].unit.name}"
    gains.set_ylabel(plain(f"{gain} over {proper(baseline)}", 22))
    for axes in more:
        axes.set_ylabel("best learning rate")
        log_axis(axes.yaxis, rates)
    for axes in gains, *more:
        axes.set(xscale="log" if across[0] > 0 else "linear", xlabel=plain(_words(scaling.key)))
        axes.set_xticks(across)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_locator(NullLocator())
    add_legend(chart)
    return chart


def _gain(row: Any, task: ComparedTask, as_speedup: bool) -> Sequence[float]:
    """Return an optimizer's gain over the baseline, and the ends of its interval."""
    if as_speedup:
        return row.in_steps[:3] if row.in_steps else [math.nan] * 3
    factor = task.metric.sign * task.unit.scale
    ends = sorted([factor * row.difference_low, factor * row.difference_high])
    return [factor * row.difference, *ends]


def _words(key: str) -> str:
    return key.removeprefix("trainer.").replace("_", " ") if key.startswith("trainer.") else key
