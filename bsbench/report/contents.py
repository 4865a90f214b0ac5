"""What a report holds, and in which order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from matplotlib.figure import Figure

from bsbench.report.claims import NOT_RUN, claims_table
from bsbench.report.figures import MAX_LINES, Artist, range_test, rate_grids
from bsbench.report.formats import Table
from bsbench.report.groups import Task
from bsbench.report.labels import file_names, task_title
from bsbench.report.load import Problem, Run
from bsbench.report.style import palette
from bsbench.report.tables import range_test_cost, rates_table, results_table, tuning_table

BOUND_PLOTS_PER_TASK = 3


@dataclass(frozen=True)
class Plot:
    name: str  # of its files
    caption: str
    draw: Callable[[], Figure]


@dataclass(frozen=True)
class Section:
    table: Table
    more_tables: list[Table] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)  # the most telling first
    folded: bool = False


def task_sections(tasks: Sequence[Task]) -> list[Section]:
    colours = palette(group.optimizer for task in tasks for group in task.groups)
    names, sections = file_names(tasks), []
    for task in tasks:
        name, title = names[task], task_title(task, tasks)
        tuning = tuning_table(task, name, title)
        plots = list(_plots(Artist(task, title, colours), name))
        sections.append(
            Section(results_table(task, name, title), [tuning] if tuning else [], plots)
        )
    return sections


def closing_sections(tasks: Sequence[Task], runs: Sequence[Run]) -> list[Section]:
    sections = []
    probes = [
        r for r in runs if r.summary.get("command") == "lr-range-test" and "max_lr" in r.summary
    ]
    if probes:
        rows = [
            [r.name, f"{r.summary['min_lr']:g}", f"{r.summary['max_lr']:g}", range_test_cost([r])]
            for r in probes
        ]
        table = Table("range-tests", "Range tests", ["Run", "min_lr", "max_lr", "Cost"], rows)
        plots = [
            Plot(f"range-test_{number}", "The range test.", partial(range_test, run, run.name))
            for number, run in enumerate(probes, start=1)
        ]
        sections.append(Section(table, plots=plots))
    if rates := rates_table(tasks):
        sections.append(Section(rates))
    claims = claims_table(tasks)
    return [*sections, Section(claims, folded=all(row[2] == NOT_RUN for row in claims.rows))]


def problem_sections(problems: Sequence[Problem]) -> list[Section]:
    rows = [[problem.run, problem.status, problem.detail] for problem in problems]
    table = Table("problems", "Runs that are in no mean", ["Run", "Status", "Detail"], rows)
    return [Section(table)] if rows else []


def _plots(artist: Artist, name: str) -> Iterator[Plot]:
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
    if groups:
        caption = (
            f"Learning curves: the mean over seeds, in a band from the lowest to the highest.{cut}"
        )
        yield Plot(f"{name}-curves", caption, artist.learning_curves)
    if rate_grids(task):
        caption = "The last epoch against the learning rate. A cross marks a rate that diverged."
        yield Plot(f"{name}-sensitivity", caption, artist.sensitivity)
    bsadams = [group for group in groups if group.optimizer == "bsadam"]
    for number, group in enumerate(bsadams[:BOUND_PLOTS_PER_TASK], start=1):
        caption = "Bsadam's bounds, and where the per-element rates lie between them."
        yield Plot(f"{name}-bounds{number}", caption, partial(artist.bounds, group))
    probed = [run for group in task.ranking for run in group.runs if run.probed]
    for run in probed[:1]:
        caption = "The range test: the probe, and the trials that chose the bounds."
        yield Plot(f"{name}-range-test", caption, partial(range_test, run, artist.title))
