"""The result of a comparison, as Python and notebooks get it."""

import html
import io
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from bsbench.errors import InputError, suggest
from bsbench.report import comparison_figures, figures
from bsbench.report.comparison import ComparedTask
from bsbench.report.comparison_tables import choices_csv, comparison_csv, overview, task_plots
from bsbench.report.methods import methods
from bsbench.report.style import palette, styled
from bsbench.report.wording import caveats, verdict_lines
from bsbench.runs.comparison import Record
from bsbench.runs.outcome import text_table


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """A finished comparison. Printed, or shown in a notebook, it is its table and its verdicts."""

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
        """Draw `curves`, `losses`, `rates`, `trials` or `speedups`.

        All but the last are of one task, which is the first unless `task` names another.
        """
        tasks = {each.title: each for each in self.tasks}
        if task is not None and task not in tasks:
            raise InputError(f"There is no task {task}. {suggest(task, tasks)}")
        chosen = tasks[task] if task else self.tasks[0]
        if not chosen.rows.seeds.any():
            raise InputError(f"No final run on {chosen.title} finished, so it has no figures.")
        colours = palette(chosen.record.optimizers)
        plots = {name: draw for name, _, draw in task_plots(chosen, colours)}
        plots["curves"] = partial(figures.learning_curves, chosen, colours)
        if any(any(each.rows.in_steps) for each in self.tasks):
            baseline = self.record.baseline
            plots["speedups"] = partial(comparison_figures.speedups, self.tasks, colours, baseline)
        if kind not in plots:
            raise InputError(f"This comparison has no figure {kind}. {suggest(kind, plots)}")
        with styled():
            return plots[kind]()

    def _sentences(self) -> list[str]:
        return [*caveats(self.record, self.tasks), *verdict_lines(self.record, self.tasks)]

    def __repr__(self) -> str:
        table = overview(self.record, self.tasks, "")
        return "\n".join([table.title, text_table(table.header, table.rows), *self._sentences()])

    def _repr_html_(self) -> str:
        table = overview(self.record, self.tasks, "")
        cells = pd.DataFrame(table.rows, columns=table.header).to_html(index=False, border=0)
        text = "".join(f"<p>{html.escape(line)}</p>" for line in self._sentences())
        # The classes keep a notebook from reading dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{cells}{text}</div>'
