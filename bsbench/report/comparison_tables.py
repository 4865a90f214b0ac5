"""A comparison's sections of the report: the answer first, then each task, then the methods."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from bsbench.report import cells, figures, tuning_figures
from bsbench.report.comparison import ComparedTask, has_speedups
from bsbench.report.formats import Cells, Table, as_csv
from bsbench.report.labels import assignment
from bsbench.report.leaderboard import leaderboard, speedups
from bsbench.report.methods import methods
from bsbench.report.names import Names, slug
from bsbench.report.proper_names import proper
from bsbench.report.scaling import scaling_figure, scalings
from bsbench.report.scores import significant
from bsbench.report.sections import Plot, Section
from bsbench.report.style import Palette, palette
from bsbench.report.wording import MARKS, bracket, budget, caveats, factor, listed, verdict_lines
from bsbench.runs.comparison import Record

MAX_OPTIMIZER_COLUMNS = 4  # more would not fit a page
DETECTABLE = "Smallest detectable difference"


def comparison_sections(
    record: Record,
    tasks: list[ComparedTask],
    edits: list[Table],
    names: Names,
    name: str,
    owner: tuple[str, ...],
) -> list[Section]:
    """Return its sections, whose files start with `name`. The first holds the leaderboard."""
    colours = palette(tasks[0].record.optimizers)
    board = leaderboard(record, tasks, names.of(f"{name}-leaderboard", owner))
    table = overview(record, tasks, name)
    paragraph = Table(f"{name}-methods", "Methods", [], [], methods(record, tasks))
    untuned = []
    if record.untuned:
        untuned = [_untuned_table(record, tasks, names.of(f"{name}-untuned", owner))]
    plots = [
        Plot(f"{name}-{kind}", caption, draw)
        for kind, caption, draw in overall_plots(record, tasks, colours)
    ]
    sections = [
        Section(
            board,
            [table, *untuned, *edits],
            plots,
            lead=list(verdict_lines(record, tasks)),
            caveats=list(caveats(record, tasks)),
            for_a_paper=[board, table, paragraph],
            printed=[table, board, *edits],
            comparison=record.name,
        )
    ]
    for task in tasks:
        if task.rows.seeds.any():
            file = names.of(f"{name}-{slug(task.title, 120)}", (*owner, task.title))
            sections.append(_task_section(task, record.baseline, file, colours))
    return [*sections, *map(Section, [*_automatic_bounds(tasks, name), paragraph])]


def comparison_csv(record: Record, tasks: Sequence[ComparedTask]) -> str:
    """Return the results unrounded and without times, so that the same runs give the same file."""
    tuned = dict.fromkeys(name for task in tasks for space in task.rows.space for name in space)
    rows = [
        _csv_row(task, row, record.baseline, list(tuned))
        for task in tasks
        for row in task.rows.itertuples()
    ]
    return as_csv(list(rows[0]), [list(row.values()) for row in rows])


def _csv_row(task: ComparedTask, row: Any, baseline: str, tuned: list[str]) -> dict[str, Any]:
    facts = {
        "task": task.title,
        "optimizer": row.optimizer,
        "baseline": baseline,
        "metric": task.metric.name if task.rows.seeds.any() else None,
        "trials": row.trials_per_seed,
        "seeds": row.seeds,
        "lr": row.chosen.get(row.rate),
    }
    speedup, is_one = row.in_steps, row.optimizer == baseline and any(task.rows.in_steps)
    judged = ["mean", "ci_low", "ci_high", "difference", "difference_low", "difference_high"]
    results = {
        **{key: getattr(row, key) for key in [*judged, "verdict"]},
        "speedup": speedup.value if speedup else 1.0 if is_one else None,
        "speedup_low": speedup and speedup.low,
        "speedup_high": speedup and speedup.high,
        "speedup_bound": speedup and speedup.bound,
        **{key: getattr(row, key) for key in ("p_value", "detectable", "diverged")},
        "bracketed": not (row.error or row.objection),
        "note": row.error or row.reason,
        **{f"untuned_{key}": getattr(row.untuned, key, None) for key in ("mean", "verdict")},
    }
    taken = facts.keys() | results.keys()
    settings = {f"optimizer.{k}" if k in taken else k: row.chosen.get(k) for k in tuned}
    return facts | settings | results


def choices_csv(tasks: Sequence[ComparedTask]) -> str:
    """Return a row per task, optimizer and seed, with what its search chose and how that scored."""
    rows = []
    for task in tasks:
        for row in task.rows.itertuples():
            for run in row.runs.itertuples():
                summary = run.summary if run.status == "finished" else {}
                found = {"task": task.title, "optimizer": row.optimizer, "seed": run.seed}
                scores = {"status": run.status, "metric": task.metric.name}
                scores["val_loss"] = summary.get("val_loss")
                scores |= {
                    f"{s}_score": summary.get(task.metric.column(s)) for s in ("val", "test")
                }
                settings = {"lr": run.point.get(row.rate)}
                taken = found.keys() | scores.keys() | {"lr", "run"}
                for key, value in run.point.items():
                    if key != row.rate:
                        settings[f"optimizer.{key}" if key in taken else key] = value
                rows.append((found | settings, scores | {"run": run.run}))
    header = list(dict.fromkeys(key for part in (0, 1) for row in rows for key in row[part]))
    return as_csv(header, [[(first | last).get(key) for key in header] for first, last in rows])


def overview(record: Record, tasks: Sequence[ComparedTask], name: str) -> Table:
    scores = [[_score_cell(task, row) for row in task.rows.itertuples()] for task in tasks]
    best = [(number, each) for number, task in enumerate(tasks) for each in _best(task)]
    note = (
        "The test metric's mean and 95% interval, with the best in bold. "
        f"▲ is better than {proper(record.baseline)} and ▼ worse; unmarked is unclear."
    )
    table = _by_task(name, f"Comparison: {record.name}", tasks, scores, best)
    return table.for_a_paper(note, budget(record, tasks))


def _untuned_table(record: Record, tasks: Sequence[ComparedTask], name: str) -> Table:
    scores = [[_score_cell(t, row) if row else "" for row in t.rows.untuned] for t in tasks]
    note = (
        "Each optimizer as it comes, with no tuning. "
        f"▲ is better than tuned {proper(record.baseline)} and ▼ worse; unmarked is unclear."
    )
    return replace(_by_task(name, f"Untuned: {record.name}", tasks, scores, []), note=note)


def _by_task(
    name: str,
    title: str,
    tasks: Sequence[ComparedTask],
    scores: list[list[str]],
    best: list[tuple[int, int]],
) -> Table:
    """Return a table of tasks by optimizers, turned in whichever way fits a page."""
    optimizers = list(tasks[0].record.optimizers)
    titles = [f"{t.title}, {t.unit.name}" if t.rows.seeds.any() else t.title for t in tasks]
    if len(optimizers) <= max(MAX_OPTIMIZER_COLUMNS, len(tasks)):
        header = ["Task", *optimizers]
        rows = [[each, *row] for each, row in zip(titles, scores, strict=True)]
        bold = frozenset((task, optimizers[optimizer]) for task, optimizer in best)
    else:
        header = ["Optimizer", *titles]
        rows = [list(row) for row in zip(optimizers, *scores, strict=True)]
        bold = frozenset((optimizer, titles[task]) for task, optimizer in best)
    return Table(name, title, header, rows, bold=bold)


def _best(task: ComparedTask) -> list[int]:
    """Return the rows with the best mean. One that leaves out diverged seeds is never the best."""
    merits = task.merits
    return list(merits.index[merits == merits.max()])


def _score_cell(task: ComparedTask, row: Any) -> str:
    mark = f" {MARKS.get(row.verdict, '')}".rstrip()
    if not row.seeds:
        has_crashed = len(row.runs) and not row.diverged
        return "no result" if row.error or has_crashed else f"diverged{mark}"
    text = task.unit.with_margin(row.mean, row.ci_high)
    return f"{text}{mark} ({row.diverged} diverged)" if row.diverged else text + mark


def _task_section(task: ComparedTask, baseline: str, name: str, colours: Palette) -> Section:
    score = task.unit.heading("test")
    rows = [_cells(task, row) for row in task.rows.itertuples()]
    whole = Table.of(name, task.title, rows, bold=frozenset((n, score) for n in _best(task)))
    ladder = ", ".join(
        f"{_tuned_on(task, score)} at {share:g}×" for share, score in task.ladder.median().items()
    )
    parts = {
        "differences": (
            [*cells.DIFFERENCE, "Corrected p", DETECTABLE],
            f"From {proper(baseline)}, paired by seed. The intervals are not corrected.",
        ),
        "speed-ups": (
            ["In steps", "In seconds"],
            f"Steps count gradient evaluations. The median validation {task.score_name} of "
            f"{proper(baseline)} is {ladder} the budget.",
        ),
        "settings": (["Trials", "Chosen settings"], "The median over the seeds."),
        "costs": ([*cells.SPEED, "Peak memory, MB"], ""),
        "tuning costs": (["Trials, seconds", *cells.RANGE_TEST], ""),
    }
    return Section(
        whole.only(["Optimizer", "Seeds", "Diverged", score, "95% interval", "Verdict"]),
        [replace(part, name="") for part in cells.parts_of(whole, list(task.rows.label), parts)],
        [Plot(f"{name}-{kind}", text, draw) for kind, text, draw in task_plots(task, colours)],
        spreadsheet=whole,
    )


def _cells(task: ComparedTask, row: Any) -> Cells:
    seconds = sum(summary.get("total_seconds") or 0 for summary in row.trials.summary)
    ratios = {"In steps": row.in_steps, "In seconds": row.in_seconds}
    return {
        "Optimizer": row.optimizer,
        **cells.score_cells(task, row),
        "Verdict": ": ".join(filter(None, [row.verdict, row.reason])),
        **cells.difference_cells(task, row),
        "Corrected p": significant(row.p_value, 2),
        DETECTABLE: task.unit.number(row.detectable),
        **{key: factor(each) + bracket(each) if each else "" for key, each in ratios.items()},
        "Untuned test score": _score_cell(task, row.untuned) if row.untuned else "",
        "Trials": str(row.trials_per_seed),
        "Chosen settings": ", ".join(assignment(*pair) for pair in row.chosen.items()),
        **cells.speed_cells(row.runs),
        "Peak memory, MB": significant(row.peak_bytes / 1e6),
        "Trials, seconds": significant(seconds) if seconds else "",
        **cells.range_test_cells(task.runs[task.runs.optimizer == row.optimizer]),
    }


def _automatic_bounds(tasks: Sequence[ComparedTask], name: str) -> Iterator[Table]:
    """Yield how much tuning added to the range test, whose bounds are the first trial."""
    rows = []
    for task in tasks:
        for probe in task.runs[task.runs.purpose == "range test"].itertuples():
            row = task.row(probe.optimizer)
            if "max_lr" in probe.summary and row.chosen:
                rates = map(significant, [probe.summary["max_lr"], row.chosen["max_lr"]])
                scores = [
                    _tuned_on(task, s) for s in (row.trials.score.iat[0], row.trials.score.min())
                ]
                rows.append([f"{task.title}, {task.score_name}", *rates, *scores])
    header = ["Task", "Automatic max_lr", "Tuned max_lr", "Automatic score", "Tuned score"]
    note = "Validation scores on the tuning seed. Tuning may have changed other settings too."
    if rows:
        yield Table(f"{name}-bounds", "Bsadam's automatic bounds", header, rows, note)


def _tuned_on(task: ComparedTask, score: float) -> str:
    if not math.isfinite(score):
        return "diverged"
    if task.record.tune_on == "loss":
        return significant(score, 4)
    return task.unit.number(-task.metric.sign * score)


def overall_plots(
    record: Record, tasks: Sequence[ComparedTask], colours: Palette
) -> Iterator[tuple[str, str, Any]]:
    """Yield each figure of several tasks: its kind, its caption, and a function that draws it."""
    if has_speedups(tasks):
        caption = "Speed-ups with 95% intervals. An arrowhead is a bound."
        caption += " Grey marks are single tasks." * (len(tasks) > 1)
        yield "speedups", caption, partial(speedups, record, tasks, colours)
    for number, scaling in enumerate(scalings(tasks), start=1):
        caption = (
            f"{listed([task.title for task in scaling.tasks.values()])}. A gain has its 95% "
            "interval, and a rate is the median over seeds, from the lowest to the highest. "
            "An arrowhead is a bound."
        )
        kind = "scaling" if number == 1 else f"scaling-{number}"
        yield kind, caption, partial(scaling_figure, scaling, record.baseline, colours)


def task_plots(task: ComparedTask, colours: Palette) -> Iterator[tuple[str, str, Any]]:
    """Yield each of a task's figures: its kind, its caption, and a function that draws it."""
    caption = "The final runs: the mean over seeds, in a band from the lowest to the highest."
    if len(task.drawn) < task.rows.seeds.astype(bool).sum():
        caption += " Of the other optimizers, these figures show only the best."
    yield "losses", caption, partial(figures.losses, task, colours)
    trials = (
        "The trials of all seeds, with a line through the medians of neighbours. They differ in "
        "the other settings too. A mark on the edge diverged or is off the scale."
    )
    if tuning_figures.searched_settings(task):
        yield "sensitivity", trials, partial(tuning_figures.sensitivity, task, colours)
    if any(row.rate and len(row.trials) for row in task.drawn):
        caption = f"{trials} A ring marks a chosen trial."
        yield "rates", caption, partial(tuning_figures.rates, task, colours)
    if any(len(row.trials) for row in task.drawn):
        caption = (
            "The best trial so far, as the median over seeds. A line that still falls needs more."
        )
        yield "trials", caption, partial(tuning_figures.best_so_far, task, colours)
    for run in task.runs.query("purpose == 'range test' and status != 'missing'")[:1].itertuples():
        caption = "The range test that Bsadam's search started from."
        yield "range-test", caption, partial(figures.range_test, run, task.title)
