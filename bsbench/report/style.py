"""How figures look: one colour per optimizer, safe for colour-blind readers."""

import itertools
import textwrap
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette, and then Paul Tol's muted one.
COLOURS = {
    "bsadam": "#D55E00",
    "sgdm": "#0072B2",
    "adam": "#009E73",
    "adagrad": "#E69F00",
    "rmsprop": "#CC79A7",
    "nesterov": "#56B4E9",
    "sgd": "#332288",
    "amsgrad": "#117733",
    "adamw": "#44AA99",
    "pr": "#999933",
    "pr+": "#882255",
    "mpr+": "#000000",
}
OTHER_COLOURS = ["#AA4499", "#777777", "#CC6677", "#DDCC77", "#88CCEE"]
DASHES = ["-", "--", ":", "-.", (0, (7, 2)), (0, (3, 1, 1, 1, 1, 1))]
RC = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.grid": True,
    "grid.alpha": 0.3,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.3,
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "text.usetex": False,
}

Palette = dict[str, str]


def palette(optimizers: Iterable[str]) -> Palette:
    """A user's optimizer gets its colour from its name, unless another of theirs has taken it."""
    colours = dict(COLOURS)
    for name in sorted(set(optimizers) - set(COLOURS)):
        free = [c for c in OTHER_COLOURS if c not in colours.values()] or OTHER_COLOURS
        colours[name] = free[zlib.crc32(name.encode()) % len(free)]
    return colours


def line_styles(optimizers: Sequence[str], colours: Palette) -> list[dict[str, Any]]:
    """Dashes tell apart the settings of one optimizer."""
    dashes = {name: itertools.cycle(DASHES) for name in optimizers}
    return [{"color": colours[name], "linestyle": next(dashes[name])} for name in optimizers]


def plain(text: str, width: int = 100) -> str:
    """Between dollar signs, matplotlib would read mathematics."""
    return textwrap.fill(text, width).replace("$", r"\$")


def new_figure(title: str, panels: int = 1) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    figure.suptitle(plain(title), fontsize=9)
    return figure, list(figure.subplots(1, panels, squeeze=False)[0])


def add_legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Below the axes, where it hides no data."""
    columns = max(min(100 // (max(map(len, labels)) + 8), len(labels)), 1)
    figure.set_figheight(figure.get_figheight() + 0.17 * ((len(labels) - 1) // columns))
    # matplotlib leaves out labels that start with an underscore.
    texts = [plain(label) if label[0] != "_" else f" {plain(label)}" for label in labels]
    figure.legend(handles, texts, loc="outside lower center", ncols=columns, frameon=False)
