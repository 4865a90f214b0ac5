"""What a report holds, and in which order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from matplotlib.figure import Figure

from bsbench.report.claims import NOT_RUN, claims_table
from bsbench.report.figures import MAX_LINES, Artist, range_test, rate_grids
from bsbench.report.formats import Table
from bsbench.report.groups import Task
from bsbench.report.labels import task_title
from bsbench.report.load import Problem, Run
from bsbench.report.names import Names
from bsbench.report.style import palette
from bsbench.report.tables import Results, make_table, range_test_cells, rates_table, tuning_table

BOUND_PLOTS_PER_TASK = 3


@dataclass(frozen=True)
class Plot:
    name: str  # of its files
    caption: str
    draw: Callable[[], Figure]


@dataclass(frozen=True)
class Section:
    table: Table  # with no rows, its note is a paragraph
    more_tables: list[Table] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)  # the most telling first
    folded: bool = False
    lead: list[str] = field(default_factory=list)  # paragraphs above its table
    caveats: list[str] = field(default_factory=list)  # and those that qualify them
    printed: list[Table] = field(default_factory=list)  # for the terminal
    spreadsheet: Table | None = None  # its table's CSV, where that has more columns


def task_sections(tasks: Sequence[Task], names: Names, target: float | None) -> list[Section]:
    colours = palette(group.optimizer.name for task in tasks for group in task.groups)
    files, sections = names.of_tasks(tasks), []
    for task in tasks:
        name, title = files[task], task_title(task, tasks)
        results = Results(task, name, title, target)
        tuning = [table for table in [tuning_table(task, name, title)] if table]
        sections.append(
            Section(
                results.main,
                tuning + results.more,
                list(_plots(Artist(task, title, colours), name, names)),
                printed=[*tuning * (task.headline == "val"), results.printed],
                spreadsheet=results.whole,
            )
        )
    return sections


def closing_sections(tasks: Sequence[Task], runs: Sequence[Run], names: Names) -> list[Section]:
    sections = []
    probes = [
        r for r in runs if r.summary.get("command") == "lr-range-test" and "max_lr" in r.summary
    ]
    if probes:
        rows, plots = [], []
        for run in sorted(probes, key=lambda run: run.started):
            bounds = {key: f"{run.summary[key]:g}" for key in ("min_lr", "max_lr")}
            rows.append({"Run": run.name} | bounds | range_test_cells([run]))
            name = names.of("range-test_", run.folder.path.name, always_numbered=True)
            plots.append(Plot(name, "The range test.", partial(range_test, run, run.name)))
        sections.append(Section(make_table("range-tests", "Range tests", rows), plots=plots))
    if rates := rates_table(tasks):
        sections.append(Section(rates))
    if claims := claims_table(tasks):
        sections.append(Section(claims, folded=all(row[2] == NOT_RUN for row in claims.rows)))
    return sections


def problem_sections(problems: Sequence[Problem]) -> list[Section]:
    rows = [[problem.run, problem.status, problem.detail] for problem in problems]
    table = Table("problems", "Runs that are in no mean", ["Run", "Status", "Detail"], rows)
    return [Section(table, printed=[table])] if rows else []


def _plots(artist: Artist, name: str, names: Names) -> Iterator[Plot]:
    task, groups = artist.task, artist.groups
    cut = f" Only the best {MAX_LINES} rows are drawn." if len(task.shown) > MAX_LINES else ""
    if task.has_goal and len(groups) > 1:
        caption = f"Dolan-Moré profile. A network that misses the goal never counts.{cut}"
        costs = {"evaluations": "evaluations"}
        if task.settings.get("dataset.block_size", 1) == 1:  # in a block, networks share their time
            costs = {"cpu_seconds": "CPU time"} | costs
        for cost, words in costs.items():
            file = f"{name}-profile-{words.split()[-1]}"
            yield Plot(file, caption, partial(artist.profile, cost, words))
    band = f"the mean over seeds, in a band from the lowest to the highest.{cut}"
    if groups and task.metric.name != "loss" and artist.held_out:
        yield Plot(f"{name}-curves", f"Learning curves: {band}", artist.learning_curves)
    if groups and task.has("train_loss") and not task.settings.get("dataset.folds"):
        yield Plot(f"{name}-losses", f"Losses: {band}", artist.losses)
    if rate_grids(task) and artist.held_out:
        caption = "The last score against the learning rate. A cross marks a rate that diverged."
        yield Plot(f"{name}-sensitivity", caption, artist.sensitivity)
    for group in [g for g in groups if g.optimizer.name == "bsadam"][:BOUND_PLOTS_PER_TASK]:
        caption = "Bsadam's bounds, and where the per-element rates lie between them."
        file = names.of(f"{name}-bounds", sorted(group.settings.items()), always_numbered=True)
        yield Plot(file, caption, partial(artist.bounds, group))
    for run in [run for run in task.runs if run.probed][:1]:
        caption = "The range test: the probe, and the trials that chose the bounds."
        yield Plot(f"{name}-range-test", caption, partial(range_test, run, artist.title))
