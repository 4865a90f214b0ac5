"""The picture of a range test, drawn from a run's files."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from bsbench.report.style import Chart, add_legend, draw, log_axis, new_figure
from bsbench.runs.folder import RunFolder

CHOSEN, OTHER = "#D55E00", "#0072B2"


def range_figure(folder: RunFolder, title: str) -> Chart:
    has_trials = folder.range_trials.exists()
    figure, panels = new_figure(title, 1 + has_trials)
    curve = _read(folder.range_test)
    curve = curve[np.isfinite(curve["loss"])]
    draw(panels[0], "batch loss", curve["lr"], curve["loss"], color="0.55", linewidth=0.7)
    panels[0].set_xscale("log")
    panels[0].set(title="The probe: SGD at a rising rate", xlabel="learning rate", ylabel="loss")
    top = np.inf
    if len(curve):  # the blow-up would flatten everything else
        low, top = curve["loss"].min(), curve["loss"][0] + abs(curve["loss"][0]) / 2
        panels[0].set_ylim(low - 0.05 * (top - low) - 1e-12, top)
    if has_trials:
        _draw_trials(panels[1], _read(folder.range_trials), top)
    for axes in panels:
        axes.grid(alpha=0.3)
        axes.title.set_fontsize(9)
    add_legend(figure, font_size=8)
    return figure


def _draw_trials(axes: Axes, trials: np.ndarray, top: float) -> None:
    rates = trials["max_lr"]
    train, held_out = (
        np.where(trials[name] < top, trials[name], np.nan)
        for name in ("train_loss", "held_out_loss")
    )
    draw(axes, "training loss", rates, train, marker="o", linestyle="--", ms=4, color="0.3")
    draw(axes, "held-out loss", rates, held_out, marker="o", ms=4, color=OTHER)
    log_axis(axes.yaxis, [train, held_out])
    upright: Any = {"transform": axes.get_xaxis_transform(), "part": "share of the height"}
    if len(failed := rates[np.isnan(held_out)]):
        along_top = np.full(len(failed), 0.96)
        draw(axes, "blew up", failed, along_top, marker="x", linestyle="", c="black", **upright)
    for trial in trials[trials["chosen"] == 1]:
        label = f"bounds: {trial['min_lr']:g} to {trial['max_lr']:g}"
        draw(axes, label, [trial["max_lr"]] * 2, [0, 1], color=CHOSEN, linestyle="-.", **upright)
    verdict = "" if trials["chosen"].any() else ". No bounds found"
    axes.set(title=f"Trials: Bsadam from fresh weights{verdict}", xlabel="max_lr", ylabel="loss")
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())


def _read(path: Path) -> np.ndarray:
    return np.genfromtxt(path, delimiter=",", names=True, ndmin=1)
