"""The picture of a range test. It needs no torch, so that reports can draw it too."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bsbench.runs.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def save_range_plot(
    path: Path, rates: Sequence[float], losses: Sequence[float], bounds: tuple[float, float] | None
) -> None:
    from matplotlib.figure import Figure  # slow to import, and most runs draw nothing

    from bsbench.optim.range_curve import smooth

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    finite = np.isfinite(losses)
    x, y = np.array(rates)[finite], np.array(losses)[finite]
    draw_range_test(axes, x, y, bounds)
    axes.plot(x, smooth(x, y), color="black", linewidth=1.4, label="running median")
    axes.set_title("Learning-rate range test" + ("" if bounds else ": no bounds found"))
    axes.legend(loc="lower left")
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=120)
    write_atomically(path, image.getbuffer())


def draw_range_test(
    axes: "Axes", rates: np.ndarray, losses: np.ndarray, bounds: tuple[float, float] | None
) -> None:
    axes.plot(rates, losses, color="0.65", linewidth=0.7, label="batch loss")
    if bounds:
        axes.axvline(bounds[0], color="#0072B2", linestyle="--", label=f"min_lr = {bounds[0]:g}")
        axes.axvline(bounds[1], color="#D55E00", linestyle="-.", label=f"max_lr = {bounds[1]:g}")
    axes.set(xscale="log", xlabel="learning rate", ylabel="training loss")
    if len(losses) and losses[0] > 0:  # the blow-up would flatten everything else
        low, high = losses.min(), min(losses.max(), 1.5 * losses[0])
        margin = 0.1 * (high - low) or 0.1 * high
        axes.set_ylim(max(low - margin, 0), high + margin)
    axes.grid(alpha=0.3)
