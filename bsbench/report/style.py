"""How figures look: one colour per optimizer, safe for colour-blind readers."""

import io
import itertools
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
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
    "sgd": "#BBBBBB",
    "amsgrad": "#44AA99",
    "soap": "#332288",
    "schedulefree": "#8C6D31",
    "prodigy": "#6699CC",
    "lion": "#EE8866",
    "ademamix": "#117733",
    "mars": "#661100",
    "pr": "#999933",
    "pr+": "#44AA99",
    "mpr+": "#882255",
}
# The user's own optimizers stand out, in heavier lines.
OWN_COLOURS = ["#000000", "#E6002E", "#7B2FBE", "#777777", "#00A000", "#CC6677"]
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


class Series(NamedTuple):
    axes: Axes
    label: str  # empty for one that the legend leaves out
    handle: Artist
    points: pd.DataFrame


class Chart(Figure):
    """A chart knows the data that it shows. A notebook displays it, though pyplot never made it."""

    panel_height = 2.4  # in inches, for a panel on its own and without its legend

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.series: list[Series] = []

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


def new_figure(title: str, panels: int = 1, rows: int = 1) -> tuple[Chart, list[Axes]]:
    chart = Chart(figsize=(7, 1.4 + 2.2 * rows), layout="constrained")
    chart.suptitle(plain(title), fontsize=9)
    return chart, list(chart.subplots(rows, panels, squeeze=False).flat)


def draw(
    axes: Axes,
    label: str,
    x: Any,
    y: Any,
    low: Any = None,
    high: Any = None,
    part: str | None = None,
    **style: Any,
) -> None:
    """Draw a series, and keep it for the legend and the CSV.

    `low` and `high` are a band around `y`, or bars along `x` if `y` holds names.
    """
    columns = {"part": part, "x": x, "y": y, "low": low, "high": high}
    given = {k: v if k == "part" else np.asarray(v) for k, v in columns.items() if v is not None}
    [line] = axes.plot(given["x"], given["y"], **style)
    if low is not None and given["y"].dtype.kind == "U":
        axes.hlines(y, low, high, line.get_color(), linewidth=1.8)
    elif low is not None:
        step = "mid" if "drawstyle" in style else None
        shade: Any = {"color": line.get_color(), "alpha": 0.15, "lw": 0, "step": step}
        axes.fill_between(given["x"], given["low"], given["high"], **shade)
    points = pd.DataFrame({"series": label or "all"} | given)
    cast(Chart, axes.figure).series.append(Series(axes, label, line, points))


def add_legend(chart: Chart, font_size: float = 9) -> None:
    """Put a legend below the axes, where it hides no data."""
    handles: dict[str, Artist] = {}
    for each in chart.series:
        if each.label and each.axes in chart.axes:
            handles.setdefault(each.label, each.handle)
    if not handles:
        return
    width = int(128 * chart.get_figwidth() / font_size)  # in characters
    # matplotlib leaves out labels that start with an underscore.
    texts = [" " * (label[0] == "_") + plain(label, width - 8) for label in handles]
    longest = max(len(line) for text in texts for line in text.splitlines())
    columns = max(min(width // (longest + 6), len(texts)), 1)
    lines = sum(text.count("\n") + 1 for text in texts)
    chart.set_figheight(chart.get_figheight() + 0.02 * font_size * ((lines - 1) // columns))
    options: Any = {"ncols": columns, "fontsize": font_size, "columnspacing": 1.2}
    chart.legend(handles.values(), texts, loc="outside lower center", frameon=False, **options)
