"""Draw a report's figures as PNG and PDF files, on all cores, since each takes half a second."""

import io
import multiprocessing
import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

from bsbench.processes import leave_stopping_to_parent
from bsbench.report.panels import one_by_one
from bsbench.report.sections import Plot
from bsbench.report.style import Chart, styled

MAX_PROCESSES = 8

_plots: Sequence[Plot] = ()  # of a drawing process, which inherits them as they cannot be pickled


def draw_all(plots: Sequence[Plot]) -> list[dict[str, bytes] | str]:
    """Return each plot's files by name, or else why it could not be drawn."""
    count = min(os.process_cpu_count() or 1, len(plots), MAX_PROCESSES)
    if count < 2:
        return list(map(_files, plots))
    forking = multiprocessing.get_context("fork")
    with (
        # Python warns of other threads, but drawing needs none of them, nor any lock of theirs.
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
        ProcessPoolExecutor(count, forking, _inherit, (plots,)) as pool,
    ):
        return list(pool.map(_files_of, range(len(plots))))


def _inherit(plots: Sequence[Plot]) -> None:
    global _plots
    _plots = plots
    leave_stopping_to_parent()


def _files_of(number: int) -> dict[str, bytes] | str:
    return _files(_plots[number])


def _files(plot: Plot) -> dict[str, bytes] | str:
    files = {}
    try:
        with styled():
            chart = plot.draw()
            for kind in "png", "pdf":
                files[f"figures/{plot.name}.{kind}"] = _image(chart, kind)
            for panel, data in one_by_one(chart):
                files[f"panels/{plot.name}/{panel}.pdf"] = _image(chart, "pdf")
                files[f"panels/{plot.name}/{panel}.csv"] = data.encode()
    except (OSError, ValueError, LookupError, AttributeError) as error:
        return str(error)
    return files


def _image(chart: Chart, kind: str) -> bytes:
    image = io.BytesIO()
    metadata = {"CreationDate": None} if kind == "pdf" else {}
    chart.savefig(image, format=kind, dpi=150, metadata=metadata)
    chart.set_layout_engine("none")  # laying it out once is enough
    return image.getvalue()
