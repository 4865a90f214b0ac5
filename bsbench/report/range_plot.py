"""The picture of a range test, drawn from a run's files."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from bsbench.report.style import NotebookFigure, log_axis
from bsbench.runs.folder import RunFolder

CHOSEN, OTHER = "#D55E00", "#0072B2"


def range_figure(folder: RunFolder, title: str) -> Figure:
    figure = NotebookFigure(figsize=(8, 3.8), layout="constrained")
    figure.suptitle(title, fontsize=10)
    has_trials = folder.range_trials.exists()
    panels = figure.subplots(1, 1 + has_trials, squeeze=False)[0]
    curve = _read(folder.range_test)
    curve = curve[np.isfinite(curve["loss"])]
    panels[0].plot(curve["lr"], curve["loss"], color="0.55", linewidth=0.7, label="batch loss")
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
    figure.legend(loc="outside lower center", ncols=5, frameon=False, fontsize=8)
    return figure


def _draw_trials(axes: Axes, trials: np.ndarray, top: float) -> None:
    rates = trials["max_lr"]
    train, held_out = (
        np.where(trials[name] < top, trials[name], np.nan)
        for name in ("train_loss", "held_out_loss")
    )
    axes.plot(rates, train, "o--", ms=4, color="0.3", label="training loss")
    axes.plot(rates, held_out, "o-", ms=4, color=OTHER, label="held-out loss")
    log_axis(axes.yaxis, [train, held_out])
    if len(failed := rates[np.isnan(held_out)]):
        along_top = np.full(len(failed), 0.96)
        place = axes.get_xaxis_transform()
        axes.plot(failed, along_top, "x", color="black", transform=place, label="blew up")
    for trial in trials[trials["chosen"] == 1]:
        label = f"bounds: {trial['min_lr']:g} to {trial['max_lr']:g}"
        axes.axvline(trial["max_lr"], color=CHOSEN, linestyle="-.", label=label)
    verdict = "" if trials["chosen"].any() else ". No bounds found"
    axes.set(title=f"Trials: Bsadam from fresh weights{verdict}", xlabel="max_lr", xscale="log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())


def _read(path: Path) -> np.ndarray:
    return np.genfromtxt(path, delimiter=",", names=True, ndmin=1)
