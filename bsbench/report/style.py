"""How figures look: one colour per optimizer, safe for colour-blind readers."""

import io
import itertools
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter
from numpy.typing import ArrayLike

# Okabe and Ito's palette, and then Paul Tol's.
COLOURS = {
    "bsadam": "#D55E00",
    "adamw": "#0072B2",
    "sgdm": "#009E73",
    "adam": "#56B4E9",
    "muon": "#CC79A7",
    "adagrad": "#DDAA33",
    "rmsprop": "#999933",
    "nesterov": "#882255",
    "sgd": "#332288",
    "amsgrad": "#44AA99",
    "pr": "#999933",
    "pr+": "#44AA99",
    "mpr+": "#882255",
}
# The user's own optimizers stand out, in heavier lines.
OWN_COLOURS = ["#000000", "#E6002E", "#7B2FBE", "#777777", "#117733", "#CC6677"]
DASHES = ["-", "--", ":", "-.", (0, (7, 2)), (0, (3, 1, 1, 1, 1, 1))]
MARKERS = "osD^vPX*"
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


class NotebookFigure(Figure):
    """A figure that a notebook shows even though pyplot knows nothing of it."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        with styled():
            self.savefig(image, format="png", dpi=110)
        return image.getvalue()


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(RC), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def palette(optimizers: Iterable[str]) -> Palette:
    own = sorted(set(optimizers) - set(COLOURS))
    return COLOURS | dict(zip(own, itertools.cycle(OWN_COLOURS)))


def line_styles(optimizers: Sequence[str], colours: Palette) -> list[dict[str, Any]]:
    """Return a style per line. Dashes tell apart the lines of one colour."""
    dashes = {colours[name]: itertools.cycle(DASHES) for name in optimizers}
    return [
        {"color": colours[name], "linestyle": next(dashes[colours[name]])}
        | ({} if name in COLOURS else {"linewidth": 2.0, "zorder": 3})
        for name in optimizers
    ]


def log_axis(axis: Axis, values: ArrayLike) -> None:
    """Make an axis logarithmic if the values allow it, and label it with plain numbers."""
    finite = np.asarray(values, float)
    finite = finite[np.isfinite(finite)]
    if not len(finite) or finite.min() <= 0:
        return
    assert axis.axes is not None
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})  # type: ignore[attr-defined]
    ratio = finite.max() / finite.min()
    if ratio < 4:
        axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
    elif ratio < 10:
        axis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    elif ratio < 200:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if ratio < 40 else (1, 3)))
    axis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axis.set_minor_formatter(NullFormatter())


def plain(text: str, width: int = 100) -> str:
    """Wrap a text and escape its dollar signs, between which matplotlib reads mathematics."""
    return textwrap.fill(text, width).replace("$", r"\$")


def new_figure(title: str, panels: int = 1, rows: int = 1) -> tuple[Figure, list[Axes]]:
    figure = NotebookFigure(figsize=(7, 1.4 + 2.2 * rows), layout="constrained")
    figure.suptitle(plain(title), fontsize=9)
    return figure, list(figure.subplots(rows, panels, squeeze=False).flat)


def add_legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Put a legend below the axes, where it hides no data."""
    columns = max(min(100 // (max(map(len, labels)) + 8), len(labels)), 1)
    figure.set_figheight(figure.get_figheight() + 0.17 * ((len(labels) - 1) // columns))
    # matplotlib leaves out labels that start with an underscore.
    texts = [plain(label) if label[0] != "_" else f" {plain(label)}" for label in labels]
    figure.legend(handles, texts, loc="outside lower center", ncols=columns, frameon=False)
