"""The figures of a comparison's searches: the scores against each setting, and the trials."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from bsbench.report.comparison import ComparedTask, counted_trials
from bsbench.report.proper_names import proper
from bsbench.report.style import (
    MARKERS,
    Chart,
    Palette,
    add_legend,
    draw,
    line_styles,
    log_axis,
    new_figure,
    plain,
)
from bsbench.runs.comparison import BRACKET

TRIALS_PER_MEDIAN, MOST_MEDIANS = 6, 6
MOST_SETTINGS = 8
# Settings that mean the same share a panel. A moving average's is shown by its distance from 1.
AVERAGES = {
    **dict.fromkeys(["momentum", "beta", "beta1", "betas 1"], "1 − β1, or 1 − momentum"),
    **dict.fromkeys(["beta2", "betas 2"], "1 − β2"),
    "betas 3": "1 − β3",
}


def rates(task: ComparedTask, colours: Palette) -> Chart:
    chart, [axes] = new_figure(f"{task.title}: the rate")
    tuned = [row for row in task.drawn if row.rate and len(row.trials)]
    edge = _fit_scores(axes, task, [row.trials.score.to_numpy() for row in tuned])
    for row, style in _styled(tuned, colours):
        points, scores = list(row.trials.point), _unit(task) * row.trials.score.to_numpy()
        tried = np.array([point[row.rate] for point in points])
        _draw_trials(axes, proper(row.label), tried, scores, edge, style)
        is_chosen = np.array([point in list(row.runs.point) for point in points])
        axes.plot(tried[is_chosen], scores[is_chosen], "o", ms=8, mfc="none", c=style["color"])
    axes.set(xscale="log", xlabel="learning rate")
    add_legend(chart)
    return chart


def searched_settings(task: ComparedTask) -> dict[str, dict[str, pd.DataFrame]]:
    """Return the trials' `value` and `score`, by each setting but the rate, and by optimizer."""
    found: dict[str, dict[str, pd.DataFrame]] = defaultdict(dict)
    for row in task.drawn:
        trials = row.trials[row.trials.rung.isna()]  # a walk moves nothing but the rate
        values = pd.DataFrame([dict(_settings(row, point)) for point in trials.point])
        for name in values:
            if values[name].nunique() > 1:
                found[name][row.label] = pd.DataFrame(
                    {"value": values[name], "score": trials.score.to_numpy()}
                )
    return dict(list(found.items())[:MOST_SETTINGS])


def _settings(row: Any, point: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, given in point.items():
        is_several = key == "betas" and isinstance(given, list)
        parts = {f"{key} {n}": v for n, v in enumerate(given, 1)} if is_several else {key: given}
        for name, value in parts.items() if key != row.rate else ():
            if type(value) not in (int, float):
                yield name, str(value).lower()
            elif name in AVERAGES and 0 <= value < 1:
                yield AVERAGES[name], round(1 - value, 9)
            else:
                yield f"η of {proper(row.label)}" if name == "lr" else name.replace("_", " "), value


def sensitivity(task: ComparedTask, colours: Palette) -> Chart:
    settings = searched_settings(task)
    columns = min(len(settings), 2)
    title = f"{task.title}: the other settings"
    chart, panels = new_figure(title, columns, rows=math.ceil(len(settings) / columns))
    styles = {row.label: style for row, style in _styled(task.drawn, colours)}
    for axes, (name, of_optimizers) in zip(panels, settings.items(), strict=False):
        edge = _fit_scores(axes, task, [each.score.to_numpy() for each in of_optimizers.values()])
        everything = pd.concat(of_optimizers.values()).value
        is_numeric = pd.api.types.is_numeric_dtype(everything)
        for label, trials in of_optimizers.items():
            values = trials.value if is_numeric else trials.value.astype(str).map(plain)
            scores = _unit(task) * trials.score.to_numpy()
            _draw_trials(axes, proper(label), values.to_numpy(), scores, edge, styles[label])
        if is_numeric and everything.max() > 200 * everything.min() > 0:
            axes.set_xscale("log")  # whose labels are powers of ten, and so fit
        elif is_numeric and everything.max() > 4 * everything.min():
            log_axis(axes.xaxis, everything)
        axes.set_xlabel(plain(name, 40))
    for axes in panels[len(settings) :]:
        axes.remove()
    add_legend(chart)
    return chart


def _draw_trials(
    axes: Axes, label: str, values: NDArray, scores: NDArray, edge: float, style: dict[str, Any]
) -> None:
    """Draw each trial, and a line through the medians of neighbouring ones."""
    low, high = axes.get_ylim()
    trials = pd.DataFrame({"value": values, "score": scores}).sort_values("value")
    if values.dtype.kind in "if" and trials.value.nunique() > MOST_MEDIANS:
        count = min(max(len(trials) // TRIALS_PER_MEDIAN, 1), MOST_MEDIANS)
        medians = trials.groupby(np.arange(len(trials)) * count // len(trials)).median()
    else:
        medians = trials.groupby("value", as_index=False).median()
    draw(axes, label, medians.value, medians.score, part="median", **style)
    marks = {"marker": style["marker"], "color": style["color"], "linestyle": "", "ms": 2.5}
    draw(axes, label, values, scores, part="trial", alpha=0.35, mew=0, **marks | {"ms": 3.5})
    outside = values[~((low <= scores) & (scores <= high))]
    axes.plot(outside, np.full(len(outside), edge), clip_on=False, in_layout=False, **marks)


def best_so_far(task: ComparedTask, colours: Palette) -> Chart:
    chart, [axes] = new_figure(f"{task.title}: the best trial so far")
    drawn = []
    for row, style in _styled([row for row in task.drawn if len(row.trials)], colours):
        searches = [counted_trials(each) for _, each in row.trials.groupby("search")]
        best = pd.DataFrame(searches).cummin(axis=1).median().to_numpy()
        first = BRACKET - 1 if row.trials.rung.notna().any() else 0  # the bracket comes all at once
        trials = np.arange(first, len(best)) + 1
        draw(axes, proper(row.label), trials, _unit(task) * best[first:], **style)
        drawn.append(best[first:])
    _fit_scores(axes, task, drawn, share=1)
    axes.set_xlabel("trials")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(chart)
    return chart


def _styled(rows: list[Any], colours: Palette) -> list[tuple[Any, dict[str, Any]]]:
    styles = line_styles([row.optimizer for row in rows], colours)
    return [
        (row, style | {"marker": MARKERS[row.Index % len(MARKERS)], "ms": 4})
        for row, style in zip(rows, styles, strict=True)
    ]


def _unit(task: ComparedTask) -> float:
    """Return the factor that turns a tuning score into the number that tables show."""
    return 1 if task.record.tune_on == "loss" else -task.metric.sign * task.unit.scale


def _fit_scores(axes: Axes, task: ComparedTask, scores: list[NDArray], share: float = 0.8) -> float:
    """Keep the best `share` of the scores in view, and return the worse end of the axis."""
    scores = [each[np.isfinite(each)] for each in scores if np.isfinite(each).any()] or [np.ones(1)]
    best = min(map(np.min, scores))
    worst = max(np.quantile(np.concatenate(scores), share, method="lower"), *map(np.median, scores))
    room = worst - best or abs(best) / 10 or 1
    ends = np.array([best - 0.08 * room, worst + 0.15 * room]) * _unit(task)
    if _unit(task) > 0 and best > 0 and worst > 2 * best:
        ends = np.array([best / (worst / best) ** 0.08, worst * (worst / best) ** 0.15])
        log_axis(axes.yaxis, ends)
    axes.set(ylim=sorted(ends), ylabel=plain(f"validation {task.score_name}"))
    return float(ends[1])
