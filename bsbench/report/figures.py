"""The report's figures."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from bsbench.report.groups import Group, Task, bucketed, differing_keys
from bsbench.report.labels import RATES, assignment, group_labels, optimizer_names
from bsbench.report.load import Run
from bsbench.report.range_plot import range_figure
from bsbench.report.statistics import performance_profiles
from bsbench.report.style import (
    MARKERS,
    Palette,
    add_legend,
    line_styles,
    log_axis,
    new_figure,
    plain,
)
from bsbench.report.tables import SPLIT_WORDS

MAX_LINES = 14


@dataclass(frozen=True)
class Artist:
    """Draws one task's figures."""

    task: Task
    title: str
    colours: Palette

    @property
    def groups(self) -> list[Group]:
        return [group for group in self.task.shown if group.finished][:MAX_LINES]

    @property
    def held_out(self) -> list[str]:
        """The splits that may be shown."""
        has_test = self.task.headline == "test" and "trainer.score_test" not in self.task.settings
        return ["val"] * self.task.has_validation + ["test"] * has_test

    def learning_curves(self) -> Figure:
        task = self.task
        splits = ["train"] * task.has(task.column("train")) + self.held_out
        figure, panels = new_figure(self.title, len(splits))
        for split, axes in zip(splits, panels, strict=True):
            is_goal = task.has_goal and split == "train"
            column, scale = ("train_loss", 1) if is_goal else (task.column(split), task.scale)
            lines, drawn = [], [scale * group.curves(column) for group in self.groups]
            for curves, (_, style) in zip(drawn, self._styled(), strict=True):
                lines += axes.plot(curves.mean(axis=1), **style, marker="o" * (len(curves) == 1))
                low, high = curves.min(axis=1), curves.max(axis=1)
                axes.fill_between(curves.index, low, high, color=style["color"], alpha=0.15, lw=0)
            axes.set(
                xlabel=task.axis, ylabel="training error" if is_goal else self._axis_name(split)
            )
            if task.has_goal:  # conjugate gradient takes tens of epochs, and the others thousands
                axes.set_xscale("log")
            else:
                axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
                fit_scores(axes, drawn, task.sign)
        self._legend(figure, lines)
        return figure

    def losses(self) -> Figure:
        splits = ["train", *self.held_out[:1]]
        figure, panels = new_figure(self.title, 2, rows=len(splits))
        for number, axes in enumerate(panels):
            split, against = splits[number // 2], ("step", "seconds")[number % 2]
            lines, shown = [], []
            for group, style in self._styled():
                losses = group.curves(f"{split}_loss")
                places = _steps(group) if against == "step" else _seconds(group)
                lines += axes.plot(
                    places, losses.mean(axis=1), **style, marker="o" * (len(losses) == 1)
                )
                low, high = losses.min(axis=1), losses.max(axis=1)
                axes.fill_between(places, low, high, color=style["color"], alpha=0.15, lw=0)
                shown.append(losses)
            label = "gradient evaluations" if against == "step" else "seconds of training"
            axes.set(xlabel=label, ylabel=f"{SPLIT_WORDS[split]} loss")
            axes.set_xlim(left=0)
            fit_losses(axes, shown)
        self._legend(figure, lines)
        return figure

    def sensitivity(self) -> Figure:
        task, split = self.task, self.held_out[0]
        figure, [axes] = new_figure(self.title)
        grids = rate_grids(task)[:MAX_LINES]
        styles = line_styles([grid[0].optimizer.name for grid in grids], self.colours)
        lines, drawn = [], []
        for grid, style, marker in zip(grids, styles, itertools.cycle(MARKERS)):
            rates = np.array([group.settings[rate_key(group)] for group in grid])
            means = task.scale * np.array([task.estimate(group, split).mean for group in grid])
            drawn += list(means[np.isfinite(means)])
            lines += axes.plot(rates, means, marker=marker, ms=4, **style)
            failed = rates[[bool(group.diverged) for group in grid]]
            along_edge = {"transform": axes.get_xaxis_transform(), "color": style["color"]}
            axes.plot(failed, np.full(len(failed), 0.5 - 0.47 * task.sign), "x", **along_edge)
        axes.set(xscale="log", xlabel="learning rate", ylabel=self._axis_name(split))
        if task.sign < 0:
            log_axis(axes.yaxis, drawn)
        elif task.scale == 100 and drawn and 90 < max(drawn) < 100 and min(drawn) > 0:
            # Stretches the top, where the good rates differ by tenths of a point.
            axes.set_yscale("function", functions=(_stretch, _unstretch))
            axes.set_yticks([t for t in (10, 50, 80, 90, 95, 97, 98, 99) if t >= min(drawn) - 5])
            axes.set_ylim(
                min(drawn) - 0.2 * (100 - min(drawn)), max(drawn) + 0.2 * (100 - max(drawn))
            )
        add_legend(figure, lines, _grid_labels(task, grids))
        return figure

    def profile(self, cost: str, cost_name: str) -> Figure:
        figure, [axes] = new_figure(f"{self.title}: {cost_name}")
        costs = pd.concat([group.costs(cost) for group in self.groups], axis=1, join="inner")
        profiles = performance_profiles(costs.to_numpy())
        # The last hundredth of a curve can reach far to the right.
        end = (
            max([1.5, *(f[np.searchsorted(s, 0.99 * s[-1])] for f, s in profiles if len(f))]) * 1.1
        )
        lines = []
        for (factors, shares), (_, style) in zip(profiles, self._styled(), strict=True):
            heights = [0, *shares, shares[-1] if len(shares) else 0]
            lines += axes.step([1, *factors, max(end, *factors, 1)], heights, where="post", **style)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        if end < 4:
            axes.set_xticks([1, 1.25, 1.5, 2, 2.5, 3, 4])
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set(xlim=(1, end), ylim=(-0.02, 1.02), ylabel=f"share of {len(costs):,} networks")
        axes.set_xlabel(f"goal met within this factor of the best method's {cost_name}")
        self._legend(figure, lines)
        return figure

    def bounds(self, group: Group) -> Figure:
        run, colour = group.finished[0], self.colours["bsadam"]
        title = f"{self.title}: {group_labels(self.task)[group]}, seed {run.seed}"
        figure, (rates, clipped) = new_figure(title, 2)
        log = run.metrics
        held: dict[str, Any] = {"drawstyle": "steps-mid"}
        bands: dict[str, Any] = {"color": colour, "step": "mid", "lw": 0}
        handles = {
            "5% to 95%": rates.fill_between(
                log.index, log.rate_q05, log.rate_q95, alpha=0.15, **bands
            ),
            "25% to 75%": rates.fill_between(
                log.index, log.rate_q25, log.rate_q75, alpha=0.35, **bands
            ),
            "median rate": rates.plot(log.rate_q50, color=colour, lw=2.5, **held)[0],
        }
        for side, dashes in ("lower", "--"), ("upper", ":"):
            style = {"color": "black", "linestyle": dashes, **held}
            [handles[f"{side} bound"]] = rates.plot(log[f"{side}_bound"], **style)
            clipped.plot(100 * log[f"clipped_{side}"], **style)
        rates.set(yscale="log", xlabel=self.task.axis, ylabel="per-element rate")
        clipped.set(
            xlabel=self.task.axis, ylabel="elements clipped at each bound, %", ylim=(-2, 102)
        )
        for axes in rates, clipped:
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        add_legend(figure, list(handles.values()), list(handles))
        return figure

    def _styled(self) -> list[tuple[Group, dict]]:
        styles = line_styles([group.optimizer.name for group in self.groups], self.colours)
        return list(zip(self.groups, styles, strict=True))

    def _legend(self, figure: Figure, lines: Sequence) -> None:
        labels = group_labels(self.task)
        add_legend(figure, lines, [labels[group] for group in self.groups])

    def _axis_name(self, split: str) -> str:
        return plain(
            f"{SPLIT_WORDS[split]} {self.task.metric.name}{', %' * (self.task.scale == 100)}"
        )


def fit_scores(axes: Axes, drawn: list[pd.DataFrame], sign: int) -> None:
    """The first epochs, or one straggler's, would flatten everything else."""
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
    """A log axis, without the first moments or the height of a blow-up."""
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
    """Its end, or the plateau before a last drop in the rate, but not a lone spike."""
    return max(curve.iloc[-1], curve.iloc[len(curve) // 2 :].quantile(0.9, "lower"))


def _steps(group: Group) -> pd.Series:
    """Counting every gradient of a batch, for optimizers that take several in a step."""
    passes, log = group.curves("gradient_passes").mean(axis=1), group.finished[0].metrics
    per_epoch = log["step"].iat[-1] / log["epoch"].iat[-1]
    if "optimizer.c1" in group.settings:  # whose step is a pass
        rows, size = (
            group.finished[0].summary.get("train_rows", 1),
            group.settings["trainer.batch_size"],
        )
        per_epoch = math.ceil(rows / ((size or rows) * group.settings.get("dataset.window", 1)))
    return passes * per_epoch


def _seconds(group: Group) -> pd.Series:
    """With the time that Bsadam's bounds took."""
    elapsed = {
        run.seed: run.metrics["seconds"].cumsum() + run.summary.get("range_test_seconds", 0)
        for run in group.finished
    }
    return pd.DataFrame(elapsed).ffill().median(axis=1)


def rate_key(group: Group) -> str:
    return "optimizer.max_lr" if "optimizer.max_lr" in group.settings else "optimizer.lr"


def rate_grids(task: Task) -> list[list[Group]]:
    """Sets of groups that differ in the learning rate alone."""

    def all_but_rate(group: Group) -> frozenset:
        rates = (rate_key(group), "optimizer.min_lr")
        return frozenset(item for item in group.settings.items() if item[0] not in rates)

    rated = [group for group in task.groups if group.settings.get(rate_key(group))]
    grids = [grid for grid in bucketed(rated, all_but_rate).values() if len(grid) > 2]
    return [sorted(grid, key=lambda group: group.settings[rate_key(group)]) for grid in grids]


def _grid_labels(task: Task, grids: list[list[Group]]) -> list[str]:
    labels = []
    for first, *_ in grids:
        siblings = [grid[0].settings for grid in grids if grid[0].optimizer == first.optimizer]
        keys = [
            key for key in differing_keys(siblings) if key not in RATES and key in first.settings
        ]
        detail = ", ".join(assignment(key, first.settings[key]) for key in keys)
        labels.append(optimizer_names(task)[first.optimizer] + f" ({detail})" * bool(detail))
    return labels


def range_test(run: Run, title: str) -> Figure:
    return range_figure(run.folder, plain(f"{title}: range test, seed {run.seed}"))


def _stretch(percent: np.ndarray) -> np.ndarray:
    return -np.log(np.maximum(100 - percent, 1e-3))


def _unstretch(height: np.ndarray) -> np.ndarray:
    return 100 - np.exp(-height)
