"""The result of a comparison, as Python and notebooks get it."""

import html
import io
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from bsbench.errors import InputError, suggest
from bsbench.report import figures
from bsbench.report.comparison import ComparedTask
from bsbench.report.comparison_tables import (
    choices_csv,
    comparison_csv,
    overall_plots,
    overview,
    task_plots,
)
from bsbench.report.formats import Table
from bsbench.report.leaderboard import leaderboard
from bsbench.report.methods import methods
from bsbench.report.style import palette, styled
from bsbench.report.wording import caveats, verdict_lines
from bsbench.runs.comparison import Record
from bsbench.runs.outcome import text_table


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """A finished comparison. Printed, or shown in a notebook, it is its tables and its verdicts."""

    record: Record
    tasks: list[ComparedTask]
    folder: Path  # its `output_dir`

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def has_errors(self) -> bool:
        """Return whether any optimizer failed, and so has no result."""
        return any(any(task.rows.error) for task in self.tasks)

    @cached_property
    def choices(self) -> pd.DataFrame:
        """Return choices.csv, which has a row per task, optimizer and seed."""
        return pd.read_csv(io.StringIO(choices_csv(self.tasks)))

    @cached_property
    def table(self) -> pd.DataFrame:
        """Return comparison.csv, which has a row per task and optimizer."""
        return pd.read_csv(io.StringIO(comparison_csv(self.record, self.tasks)))

    @property
    def methods(self) -> str:
        """Return a paragraph for a paper that says how the comparison was made."""
        return methods(self.record, self.tasks)

    def figure(self, kind: str, task: str | None = None) -> Figure:
        """Draw `curves`, `losses`, `rates`, `sensitivity`, `trials`, `speedups` or `scaling`.

        All but the last two are of one task, which is the first unless `task` names another.
        """
        tasks = {each.title: each for each in self.tasks}
        if task is not None and task not in tasks:
            raise InputError(f"There is no task {task}. {suggest(task, tasks)}")
        chosen = tasks[task] if task else self.tasks[0]
        if not chosen.rows.seeds.any():
            raise InputError(f"No final run on {chosen.title} finished, so it has no figures.")
        colours = palette(chosen.record.optimizers)
        offered = [*task_plots(chosen, colours), *overall_plots(self.record, self.tasks, colours)]
        plots = {name: draw for name, _, draw in offered}
        plots["curves"] = partial(figures.learning_curves, chosen, colours)
        if kind not in plots:
            raise InputError(f"This comparison has no figure {kind}. {suggest(kind, plots)}")
        with styled():
            return plots[kind]()

    def _sentences(self) -> list[str]:
        return [*caveats(self.record, self.tasks), *verdict_lines(self.record, self.tasks)]

    def _tables(self) -> list[Table]:
        return [each(self.record, self.tasks, "") for each in (overview, leaderboard)]

    def __repr__(self) -> str:
        tables = [f"{each.title}\n{text_table(each.header, each.rows)}" for each in self._tables()]
        return "\n".join([*tables, *self._sentences()])

    def _repr_html_(self) -> str:
        frames = [pd.DataFrame(each.rows, columns=each.header) for each in self._tables()]
        cells = "".join(frame.to_html(index=False, border=0) for frame in frames)
        text = "".join(f"<p>{html.escape(line)}</p>" for line in self._sentences())
        # The classes keep a notebook from reading dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{cells}{text}</div>'
