"""The figures that only a comparison has."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter
from numpy.typing import NDArray

from bsbench.report.comparison import ComparedTask, counted_trials, overall_speedups
from bsbench.report.speedup import Speedup
from bsbench.report.style import (
    MARKERS,
    Palette,
    add_legend,
    line_styles,
    log_axis,
    new_figure,
    plain,
)
from bsbench.runs.comparison import BRACKET

BOUND_MARKERS = {"over": ">", "under": "<"}


def speedups(tasks: list[ComparedTask], colours: Palette, baseline: str) -> Figure:
    names = [name for name in tasks[0].record.optimizers if name != baseline]
    rows: dict[str, list[Any]] = {
        task.title: [(row.in_steps, row.in_seconds) for row in map(task.row, names)]
        for task in tasks
    }
    if len(tasks) > 1:
        rows["geometric mean"] = [overall_speedups(tasks, name, baseline) for name in names]
    figure, panels = new_figure(f"Speed-up over {baseline}", 2)
    figure.set_figheight(1.5 + len(rows) * (0.2 + 0.11 * len(names)))
    ends = [0.5, 2.0]
    for unit, axes in enumerate(panels):
        for row, measured in enumerate(rows.values()):
            for number, (name, pair) in enumerate(zip(names, measured, strict=True)):
                if pair and pair[unit]:
                    height = row + 0.7 * ((number + 0.5) / len(names) - 0.5)
                    _draw_speedup(axes, pair[unit], height, colours[name])
                    ends += filter(math.isfinite, pair[unit][:3])
    for axes, cost in zip(panels, ["gradient evaluations", "seconds"], strict=True):
        axes.axvline(1, color="0.3", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:.2g}×"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set(xlim=(min(ends) / 1.2, max(ends) * 1.2), ylim=(len(rows) - 0.5, -0.5))
        axes.set_xlabel(f"in {cost}")
        axes.set_yticks(
            range(len(rows)), [plain(row, 24) if axes is panels[0] else "" for row in rows]
        )
        axes.grid(False, axis="y")
        for row in range(1, len(rows), 2):
            axes.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    add_legend(figure, [Line2D([], [], color=colours[name], marker="o") for name in names], names)
    return figure


def _draw_speedup(axes: Axes, speedup: Speedup, height: float, colour: str) -> None:
    axes.plot([speedup.low, speedup.high], [height, height], color=colour)
    axes.plot(speedup.value, height, BOUND_MARKERS.get(speedup.bound, "o"), color=colour, ms=5)


def rates(task: ComparedTask, colours: Palette) -> Figure:
    figure, [axes] = new_figure(f"{task.title}: the trials")
    tuned = [row for row in task.rows.itertuples() if row.rate and len(row.trials)]
    edge, lines = _fit_scores(axes, task, [row.trials.score.to_numpy() for row in tuned]), []
    for row, style in _styled(tuned, colours):
        points, shown = list(row.trials.point), _unit(task) * row.trials.score.to_numpy()
        tried = np.array([point[row.rate] for point in points])
        marks = {"marker": style["marker"], "color": style["color"], "linestyle": "", "ms": 3}
        lines += axes.plot(tried, shown, alpha=0.6, **marks)
        low, high = axes.get_ylim()
        outside = tried[~((low <= shown) & (shown <= high))]
        axes.plot(outside, np.full(len(outside), edge), clip_on=False, in_layout=False, **marks)
        is_chosen = np.array([point in list(row.runs.point) for point in points])
        axes.plot(tried[is_chosen], shown[is_chosen], "o", ms=9, mfc="none", color=style["color"])
    axes.set(xscale="log", xlabel="learning rate")
    add_legend(
        figure, lines, [r.label if r.rate == "lr" else f"{r.label} ({r.rate})" for r in tuned]
    )
    return figure


def best_so_far(task: ComparedTask, colours: Palette) -> Figure:
    figure, [axes] = new_figure(f"{task.title}: the best trial so far")
    tuned, lines = [row for row in task.rows.itertuples() if len(row.trials)], []
    drawn = []
    for row, style in _styled(tuned, colours):
        searches = [counted_trials(each) for _, each in row.trials.groupby("search")]
        best = _unit(task) * pd.DataFrame(searches).cummin(axis=1).median().to_numpy()
        first = BRACKET - 1 if row.trials.rung.notna().any() else 0  # the bracket comes all at once
        lines += axes.plot(np.arange(first, len(best)) + 1, best[first:], **style)
        drawn.append(best[first:] / _unit(task))
    _fit_scores(axes, task, drawn, share=1)
    axes.set_xlabel("trials")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(figure, lines, [row.label for row in tuned])
    return figure


def _styled(rows: list[Any], colours: Palette) -> list[tuple[Any, dict[str, Any]]]:
    styles = line_styles([row.optimizer for row in rows], colours)
    return [
        (row, style | {"marker": MARKERS[number % len(MARKERS)], "ms": 4})
        for number, (row, style) in enumerate(zip(rows, styles, strict=True))
    ]


def _unit(task: ComparedTask) -> float:
    """Return the factor that turns a tuning score into the number that tables show."""
    return 1 if task.record.tune_on == "loss" else -task.metric.sign * task.unit.scale


def _fit_scores(axes: Axes, task: ComparedTask, scores: list[NDArray], share: float = 0.8) -> float:
    """Keep the best `share` of the scores in view, and return the worse end of the axis."""
    scores = [each[np.isfinite(each)] for each in scores if np.isfinite(each).any()] or [np.ones(1)]
    best = min(map(np.min, scores))
    worst = max(np.quantile(np.concatenate(scores), share, method="lower"), *map(np.min, scores))
    room = worst - best or abs(best) / 10 or 1
    ends = np.array([best - 0.08 * room, worst + 0.15 * room]) * _unit(task)
    if _unit(task) > 0 and best > 0 and worst > 2 * best:
        ends = np.array([best / (worst / best) ** 0.08, worst * (worst / best) ** 0.15])
        log_axis(axes.yaxis, ends)
    axes.set(ylim=sorted(ends), ylabel=plain(f"validation {task.score_name}"))
    return float(ends[1])
