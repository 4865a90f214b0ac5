"""The figures of one task. Each is a function of its results."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from bsbench.config.roles import Settings
from bsbench.config.schema import CONJUGATE_GRADIENT
from bsbench.report.labels import RATES, assignment, differing_keys, with_detail
from bsbench.report.proper_names import proper
from bsbench.report.range_plot import range_figure
from bsbench.report.scores import (
    MAX_LINES,
    SPLIT_WORDS,
    TaskResults,
    costs_of_goal,
    curves,
    has_column,
    last_values,
    logs,
)
from bsbench.report.statistics import performance_profiles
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
from bsbench.report.sweep import Sweep
from bsbench.runs.folder import RunFolder
from bsbench.runs.table import axis_of


def learning_curves(task: TaskResults, colours: Palette) -> Chart:
    rows, splits = task.drawn, task.splits
    if has_column(task.runs, task.metric.column("train")):
        splits = ["train", *splits]
    figure, panels = new_figure(task.title, len(splits))
    for split, axes in zip(splits, panels, strict=True):
        is_goal = task.has_goal and split == "train"
        column, scale = (
            ("train_loss", 1) if is_goal else (task.metric.column(split), task.unit.scale)
        )
        drawn = [scale * curves(row.runs, column) for row in rows]
        for row, each, style in zip(rows, drawn, _styles(rows, colours), strict=True):
            _band(axes, row, each.index, each, style)
        axes.set_xlabel(axis_of(rows[0].runs.settings.iat[0]))
        axes.set_ylabel("training error" if is_goal else _axis_name(task, split))
        if task.has_goal:  # conjugate gradient takes tens of epochs, and the others thousands
            axes.set_xscale("log")
        else:
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
            fit_scores(axes, drawn, task.metric.sign)
    add_legend(figure)
    return figure


def losses(task: TaskResults, colours: Palette) -> Chart:
    rows, splits = task.drawn, ["train", *task.splits[:1]]
    costs = {"gradient evaluations": _steps, "seconds of training": _seconds}
    figure, panels = new_figure(task.title, len(costs), rows=len(splits))
    for axes, (split, cost) in zip(panels, itertools.product(splits, costs), strict=True):
        drawn = [curves(row.runs, f"{split}_loss") for row in rows]
        for row, each, style in zip(rows, drawn, _styles(rows, colours), strict=True):
            _band(axes, row, costs[cost](row.runs), each, style)
        axes.set(xlabel=cost, ylabel=f"{SPLIT_WORDS[split]} loss")
        axes.set_xlim(left=0)
        fit_losses(axes, drawn)
    add_legend(figure)
    return figure


def sensitivity(task: Sweep, colours: Palette) -> Chart:
    column, sign, scale = task.metric.column(task.splits[0]), task.metric.sign, task.unit.scale
    figure, [axes] = new_figure(task.title)
    grids = rate_grids(task)[:MAX_LINES]
    styles = _styles([grid[0] for grid in grids], colours)
    drawn = []
    for grid, label, style, marker in zip(
        grids, _grid_labels(grids), styles, itertools.cycle(MARKERS)
    ):
        rates = np.array([row.settings[_rate_key(row.settings)] for row in grid])
        means = scale * np.array([last_values(row.runs, column).mean() for row in grid])
        drawn += list(means[np.isfinite(means)])
        draw(axes, proper(label), rates, means, marker=marker, ms=4, **style)
        failed = rates[[bool(row.diverged) for row in grid]]
        along_edge = {"transform": axes.get_xaxis_transform(), "color": style["color"]}
        axes.plot(failed, np.full(len(failed), 0.5 - 0.47 * sign), "x", **along_edge)
    axes.set(xscale="log", xlabel="learning rate", ylabel=_axis_name(task, task.splits[0]))
    if sign < 0:
        log_axis(axes.yaxis, drawn)
    elif scale == 100 and drawn and 90 < max(drawn) < 100 and min(drawn) > 0:
        # Stretches the top, where the good rates differ by tenths of a point.
        axes.set_yscale("function", functions=(_stretch, _unstretch))
        axes.set_yticks([t for t in (10, 50, 80, 90, 95, 97, 98, 99) if t >= min(drawn) - 5])
        axes.set_ylim(min(drawn) - 0.2 * (100 - min(drawn)), max(drawn) + 0.2 * (100 - max(drawn)))
    add_legend(figure)
    return figure


def profile(task: TaskResults, colours: Palette, cost: str, cost_name: str) -> Chart:
    figure, [axes] = new_figure(f"{task.title}: {cost_name}")
    rows = task.drawn
    costs = pd.concat([costs_of_goal(row.runs, cost) for row in rows], axis=1, join="inner")
    profiles = performance_profiles(costs.to_numpy())
    # The last hundredth of a curve can reach far to the right.
    end = max([1.5, *(f[np.searchsorted(s, 0.99 * s[-1])] for f, s in profiles if len(f))]) * 1.1
    for row, (factors, shares), style in zip(rows, profiles, _styles(rows, colours), strict=True):
        heights = [0, *shares, shares[-1] if len(shares) else 0]
        across = [1, *factors, max(end, *factors, 1)]
        draw(axes, proper(row.label), across, heights, drawstyle="steps-post", **style)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    if end < 4:
        axes.set_xticks([1, 1.25, 1.5, 2, 2.5, 3, 4])
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set(xlim=(1, end), ylim=(-0.02, 1.02), ylabel=f"share of {len(costs):,} networks")
    axes.set_xlabel(f"goal met within this factor\nof the best method's {cost_name}")
    add_legend(figure)
    return figure


def bounds(task: TaskResults, colours: Palette, row: Any) -> Chart:
    (seed, log), colour = next(iter(logs(row.runs).items())), colours["bsadam"]
    figure, (rates, clipped) = new_figure(f"{task.title}: {proper(row.label)}, seed {seed}", 2)
    held: dict[str, Any] = {"drawstyle": "steps-mid"}
    median = {"color": colour, "lw": 2.5, **held}
    for low, high in ("05", "95"), ("25", "75"):
        ends, part = (log[f"rate_q{low}"], log[f"rate_q{high}"]), f"{int(low)}% to {high}%"
        label = "median rate, with 25% to 75% and 5% to 95%"
        draw(rates, label, log.index, log.rate_q50, *ends, part, **median)
    for side, dashes in ("lower", "--"), ("upper", ":"):
        style = {"color": "black", "linestyle": dashes, **held}
        draw(rates, f"{side} bound", log.index, log[f"{side}_bound"], **style)
        draw(clipped, f"{side} bound", log.index, 100 * log[f"clipped_{side}"], **style)
    rates.set(yscale="log", ylabel="per-element rate")
    clipped.set(ylabel="clipped elements, %", ylim=(-2, 102))
    for axes in rates, clipped:
        axes.set_xlabel(axis_of(task.settings))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    add_legend(figure)
    return figure


def _styles(rows: Sequence[Any], colours: Palette) -> list[dict[str, Any]]:
    return line_styles([row.runs.optimizer.iat[0] for row in rows], colours)


def _band(axes: Axes, row: Any, across: Any, seeds: pd.DataFrame, style: dict[str, Any]) -> None:
    """Draw the mean over seeds, in a band from the lowest to the highest."""
    spread = seeds.mean(axis=1), seeds.min(axis=1), seeds.max(axis=1)
    draw(axes, proper(row.label), across, *spread, marker="o" if len(seeds) == 1 else "", **style)


def _axis_name(task: TaskResults, split: str) -> str:
    return plain(f"{SPLIT_WORDS[split]} {task.unit.name}")


def fit_scores(axes: Axes, drawn: list[pd.DataFrame], sign: int) -> None:
    """Leave the first epochs and any straggler out of view, since they would flatten the rest."""
    if max(map(len, drawn)) < 10:
        return
    merits = [sign * curves.mean(axis=1) for curves in drawn]
    best = max((sign * curves).max(axis=None) for curves in drawn)
    early = np.median([merit.iloc[len(merit) // 50] for merit in merits])
    worst = min(early, *(-_late_high(-merit) for merit in merits))
    if np.isfinite(worst) and best > worst:
        limits = worst - 0.1 * (best - worst), best + 0.06 * (best - worst)
        axes.set_ylim(*sorted(sign * limit for limit in limits))


def fit_losses(axes: Axes, drawn: list[pd.DataFrame]) -> None:
    """Use a log axis, without the first moments or the height of a blow-up."""
    means = [curves.mean(axis=1).dropna() for curves in drawn]
    means = [mean for mean in means if len(mean) and np.isfinite(mean).all()]
    if not means:
        return
    low = min(np.nanmin(curves.to_numpy()) for curves in drawn)
    high = max(np.median([mean.iloc[len(mean) // 20] for mean in means]), *map(_late_high, means))
    log_axis(axes.yaxis, [low, high])
    if 0 < low < high:
        axes.set_ylim(low / (high / low) ** 0.05, high * (high / low) ** 0.1)


def _late_high(curve: pd.Series) -> float:
    """Return a curve's end, or its plateau before a last drop in the rate, but not a lone spike."""
    return max(curve.iloc[-1], curve.iloc[len(curve) // 2 :].quantile(0.9, "lower"))


def _steps(runs: pd.DataFrame) -> pd.Series:
    """Return the batches' gradients so far, of which some optimizers take several in a step."""
    run = runs[runs.status == "finished"].iloc[0]
    per_epoch = run.log["step"].iat[-1] / run.log["epoch"].iat[-1]
    if run.settings["optimizer.name"] in CONJUGATE_GRADIENT:  # whose step is a whole pass
        rows, size = run.summary.get("train_rows", 1), run.settings["trainer.batch_size"]
        per_epoch = math.ceil(rows / ((size or rows) * run.settings.get("dataset.window", 1)))
    return curves(runs, "gradient_passes").mean(axis=1) * per_epoch


def _seconds(runs: pd.DataFrame) -> pd.Series:
    """Return the time so far, with what Bsadam's range test took."""
    elapsed = [
        log["seconds"].cumsum() + summary.get("range_test_seconds", 0)
        for log, summary in zip(runs.log, runs.summary, strict=True)
        if log is not None
    ]
    return pd.concat(elapsed, axis=1, sort=True).ffill().median(axis=1)


def _rate_key(settings: Settings) -> str:
    return "optimizer.max_lr" if "optimizer.max_lr" in settings else "optimizer.lr"


def rate_grids(task: Sweep) -> list[list[Any]]:
    """Return the sets of three or more rows that differ in the learning rate alone."""
    grids: dict[frozenset, dict[float, Any]] = {}
    for row in task.tried.itertuples():
        others = {k: v for k, v in row.settings.items() if k != "optimizer.min_lr"}
        if rate := others.pop(_rate_key(others), None):
            grids.setdefault(frozenset(others.items()), {})[rate] = row
    return [[grid[rate] for rate in sorted(grid)] for grid in grids.values() if len(grid) > 2]


def _grid_labels(grids: list[list[Any]]) -> list[str]:
    labels = []
    for first, *_ in grids:
        keys = differing_keys(grid[0].settings for grid in grids if grid[0].name == first.name)
        words = [
            assignment(k, v) for k, v in first.settings.items() if k in keys and k not in RATES
        ]
        labels.append(with_detail(first.name, ", ".join(words)))
    return labels


def range_test(run: Any, title: str) -> Chart:
    return range_figure(RunFolder(Path(run.folder)), f"{title}: range test, seed {run.seed}")


def _stretch(percent: np.ndarray) -> np.ndarray:
    return -np.log(np.maximum(100 - percent, 1e-3))


def _unstretch(height: np.ndarray) -> np.ndarray:
    return 100 - np.exp(-height)
