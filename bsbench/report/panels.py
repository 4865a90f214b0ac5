"""Take a figure apart, so that a paper can use each panel at a column's width, or redraw it."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.axes import Axes

from bsbench.report.formats import as_csv
from bsbench.report.names import slug
from bsbench.report.style import Chart, add_legend

COLUMN_INCHES = 3.25  # as in papers with two columns
SPELT = str.maketrans({"β": "beta", "η": "eta", "−": "minus"})


def one_by_one(chart: Chart) -> Iterator[tuple[str, str]]:
    """Turn the chart into each of its panels in turn, and yield that panel's name and data."""
    panels = list(chart.axes)
    chart.suptitle("").set_in_layout(False)
    for axes in panels:
        chart.delaxes(axes)
    for axes in panels:
        axes.set_subplotspec(chart.add_gridspec()[0])
        chart.add_subplot(axes)
        axes.set_title("")
        axes.tick_params(labelleft=True)
        chart.legends.clear()
        chart.set_size_inches(COLUMN_INCHES, chart.panel_height)
        add_legend(chart, font_size=7)
        chart.set_layout_engine("constrained")
        name = " by ".join(filter(None, _axis_names(axes))).translate(SPELT)
        yield slug(name, 80), _data(chart, axes)
        chart.delaxes(axes)


def _axis_names(axes: Axes) -> list[str]:
    return [
        " ".join(name.replace(r"\$", "$").split())
        for name in (axes.get_ylabel(), axes.get_xlabel())
    ]


def _data(chart: Chart, axes: Axes) -> str:
    frames = [each.points for each in chart.series if each.axes is axes]
    points = pd.concat(frames) if frames else pd.DataFrame(columns=["series", "x", "y"])
    y, x = _axis_names(axes)
    header = [{"x": x, "y": y or "optimizer"}.get(name, name) for name in points]
    return as_csv(header, points.to_numpy().tolist())
