"""The report's figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from bsbench.report.groups import Group, Task, bucketed
from bsbench.report.labels import group_labels
from bsbench.report.load import Run
from bsbench.report.range_plot import range_figure
from bsbench.report.statistics import performance_profiles
from bsbench.report.style import Palette, add_legend, line_styles, new_figure, plain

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
    def scale(self) -> int:
        return 100 if self.task.score == "accuracy" else 1

    def learning_curves(self) -> Figure:
        task = self.task
        splits = ["train", "val", "test"] if task.has_validation else ["train", "test"]
        figure, panels = new_figure(self.title, len(splits))
        for split, axes in zip(splits, panels, strict=True):
            is_goal = task.has_goal and split == "train"
            column, scale = ("train_loss", 1) if is_goal else (f"{split}_{task.score}", self.scale)
            lines, drawn = [], [scale * group.curves(column) for group in self.groups]
            for curves, (_, style) in zip(drawn, self._styled(), strict=True):
                lines += axes.plot(curves.mean(axis=1), **style, marker="o" * (len(curves) == 1))
                low, high = curves.min(axis=1), curves.max(axis=1)
                axes.fill_between(curves.index, low, high, color=style["color"], alpha=0.15, lw=0)
            axes.set(xlabel="epoch", ylabel="training error" if is_goal else self._axis_name(split))
            if task.has_goal:  # conjugate gradient takes tens of epochs, and the others thousands
                axes.set_xscale("log")
            else:
                axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
                self._zoom(axes, drawn)
        self._legend(figure, lines)
        return figure

    def sensitivity(self) -> Figure:
        task, split = self.task, "val" if self.task.has_validation else "test"
        figure, [axes] = new_figure(self.title)
        grids = rate_grids(task)[:MAX_LINES]
        names, lines, drawn = [grid[0].optimizer for grid in grids], [], []
        for grid, style in zip(grids, line_styles(names, self.colours), strict=True):
            rates = np.array([group.settings["optimizer.lr"] for group in grid])
            means = [task.estimate(group, f"{split}_{task.score}").mean for group in grid]
            drawn += [self.scale * mean for mean in means if np.isfinite(mean)]
            lines += axes.plot(rates, self.scale * np.array(means), marker="o", ms=4, **style)
            failed = rates[[bool(group.diverged) for group in grid]]
            along_bottom = {"transform": axes.get_xaxis_transform(), "color": style["color"]}
            axes.plot(failed, np.full(len(failed), 0.03), "x", **along_bottom)
        axes.set(xscale="log", xlabel="learning rate", ylabel=self._axis_name(split))
        if task.score == "perplexity":
            axes.set_yscale("log")
        elif drawn and max(drawn) > 90 and max(drawn) < 100 and min(drawn) > 0:
            # Stretches the top, where the good rates differ by tenths of a point.
            axes.set_yscale("function", functions=(_stretch, _unstretch))
            axes.set_yticks([t for t in (10, 50, 80, 90, 95, 97, 98, 99) if t >= min(drawn) - 5])
            axes.set_ylim(
                min(drawn) - 0.2 * (100 - min(drawn)), max(drawn) + 0.2 * (100 - max(drawn))
            )
        add_legend(figure, lines, names)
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
        rates.set(yscale="log", xlabel="epoch", ylabel="per-element rate")
        clipped.set(xlabel="epoch", ylabel="elements clipped at each bound, %", ylim=(-2, 102))
        for axes in rates, clipped:
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        add_legend(figure, list(handles.values()), list(handles))
        return figure

    def _styled(self) -> list[tuple[Group, dict]]:
        styles = line_styles([group.optimizer for group in self.groups], self.colours)
        return list(zip(self.groups, styles, strict=True))

    def _legend(self, figure: Figure, lines: Sequence) -> None:
        labels = group_labels(self.task)
        add_legend(figure, lines, [labels[group] for group in self.groups])

    def _axis_name(self, split: str) -> str:
        name = {"train": "training", "val": "validation", "test": "test"}[split]
        return f"{name} {self.task.score}{', %' if self.scale == 100 else ''}"

    def _zoom(self, axes: Axes, drawn: list[pd.DataFrame]) -> None:
        """The first epochs, or one straggler's, would flatten everything else."""
        if max(map(len, drawn)) < 10:
            return
        merits = [self.task.sign * curves.mean(axis=1) for curves in drawn]
        best = max((self.task.sign * curves).max(axis=None) for curves in drawn)
        worst = min(
            np.median([merit.iloc[len(merit) // 50] for merit in merits]),
            *(merit.iloc[-1] for merit in merits),
        )
        if np.isfinite(worst) and best > worst:
            limits = worst - 0.1 * (best - worst), best + 0.06 * (best - worst)
            axes.set_ylim(*sorted(self.task.sign * limit for limit in limits))


def rate_grids(task: Task) -> list[list[Group]]:
    """Sets of groups that differ in the learning rate alone."""

    def all_but_rate(group: Group) -> frozenset:
        return frozenset(item for item in group.settings.items() if item[0] != "optimizer.lr")

    grids = [grid for grid in bucketed(task.ranking, all_but_rate).values() if len(grid) > 2]
    return [sorted(grid, key=lambda group: group.settings["optimizer.lr"]) for grid in grids]


def range_test(run: Run, title: str) -> Figure:
    return range_figure(run.folder, plain(f"{title}: range test, seed {run.seed}"))


def _stretch(percent: np.ndarray) -> np.ndarray:
    return -np.log(np.maximum(100 - percent, 1e-3))


def _unstretch(height: np.ndarray) -> np.ndarray:
    return 100 - np.exp(-height)
