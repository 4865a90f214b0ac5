"""A comparison's part of the report: the answer first, then each task, then the methods."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from bsbench.report import comparison_figures as figures
from bsbench.report.contents import Plot, Section
from bsbench.report.figures import Artist, range_test
from bsbench.report.formats import Table, as_csv
from bsbench.report.groups import Task
from bsbench.report.labels import assignment
from bsbench.report.load import provenance
from bsbench.report.names import Names, slug
from bsbench.report.standings import Board, Standing
from bsbench.report.style import Palette, palette
from bsbench.report.tables import (
    Cells,
    heading,
    make_table,
    number,
    range_test_cells,
    significant,
    span,
    speed_cells,
)
from bsbench.report.wording import bracket, caveats, factor, methods, verdict_lines
from bsbench.runs.comparison import Comparison

MARKS = {"better": " ▲", "worse": " ▼"}
MAX_OPTIMIZER_COLUMNS = 4  # more would not fit a page


def comparison_sections(record: Comparison, boards: list[Board], names: Names) -> list[Section]:
    name = names.of(slug(f"comparison-{record.name}"), ("comparison", record.name))
    colours = palette(each.name for each in boards[0].standings)
    plots = []
    if any(each.in_steps for board in boards for each in board.rivals):
        caption = "Speed-ups over the baseline, with 95% intervals. An arrowhead is a bound."
        plots.append(Plot(f"{name}-speedups", caption, partial(figures.speedups, boards, colours)))
    overview = _overview(boards, name, f"Comparison: {record.name}")
    answer = Section(
        overview,
        plots=plots,
        lead=list(verdict_lines(boards)),
        caveats=list(caveats(record, boards)),
        printed=[overview],
    )
    tasks = []
    for board in boards:
        file = names.of(slug(f"{name}-{board.name}"), ("comparison", record.name, board.name))
        tasks += [_task_section(board, board.task, file, colours)] if board.task else []
    text = methods(record, boards, provenance([run for board in boards for run in board.runs]))
    last = [*_automatic_bounds(boards, name), Table(f"{name}-methods", "Methods", [], [], text)]
    return [answer, *tasks, *map(Section, last)]


def comparison_csv(boards: Sequence[Board]) -> str:
    """Unrounded, and without times, so that the same runs always give the same file."""
    entries = [each.entry for board in boards for each in board.standings]
    tuned = dict.fromkeys(name for entry in entries for name in entry.lists)
    rows = [_csv_row(board, each, list(tuned)) for board in boards for each in board.standings]
    cells = [[None if v != v else v for v in row.values()] for row in rows]  # NaN is left empty
    return as_csv(list(rows[0]), cells)


def _csv_row(board: Board, each: Standing, tuned: list[str]) -> dict[str, Any]:
    entry, speedup = each.entry, each.in_steps
    facts = {
        "task": board.name,
        "optimizer": each.name,
        "baseline": board.baseline.name,
        "metric": board.task.metric.name if board.task else None,
        "trials": len(entry.trials),
        "seeds": len(each.finals.finished),
        "lr": entry.chosen.get(entry.rate or ""),
    }
    is_one = each is board.baseline and any(rival.in_steps for rival in board.rivals)
    low, high = speedup.interval if speedup else (None, None)
    results = {
        **dict(zip(("mean", "ci_low", "ci_high"), each.estimate, strict=False)),
        **dict(
            zip(("difference", "difference_low", "difference_high"), each.difference, strict=False)
        ),
        "verdict": each.verdict.word,
        "speedup": speedup.value if speedup else 1.0 if is_one else None,
        "speedup_low": low,
        "speedup_high": high,
        "speedup_bound": speedup and speedup.bound,
        "p_value": each.verdict.p_value,
        "detectable": each.verdict.detectable,
        "diverged": each.finals.diverged,
        "bracketed": entry.is_bracketed,
        "note": each.error or each.verdict.reason,
    }
    taken = facts.keys() | results.keys()
    settings = {f"optimizer.{k}" if k in taken else k: entry.chosen.get(k) for k in tuned}
    return facts | settings | results


def _overview(boards: Sequence[Board], name: str, title: str) -> Table:
    optimizers = [each.name for each in boards[0].standings]
    tasks = [
        f"{board.name}, {heading(board.task, 'test').removeprefix('Test ')}"
        if board.task
        else board.name
        for board in boards
    ]
    cells = [[_score_cell(board, each) for each in board.standings] for board in boards]
    best = [(row, place) for row, board in enumerate(boards) for place in _best(board)]
    note = (
        "The test metric's mean and 95% interval, with the best in bold. "
        f"▲ is better than {boards[0].baseline.name} and ▼ worse; unmarked is unclear."
    )
    if len(optimizers) <= max(MAX_OPTIMIZER_COLUMNS, len(tasks)):
        rows = [[task, *row] for task, row in zip(tasks, cells, strict=True)]
        bold = frozenset((row, optimizers[place]) for row, place in best)
        return Table(name, title, ["Task", *optimizers], rows, note, bold)
    rows = [list(row) for row in zip(optimizers, *cells, strict=True)]
    bold = frozenset((place, tasks[row]) for row, place in best)
    return Table(name, title, ["Optimizer", *tasks], rows, note, bold)


def _best(board: Board) -> list[int]:
    """A mean that leaves out diverged seeds is never the best."""
    merits = {
        place: board.task.sign * each.estimate.mean
        for place, each in enumerate(board.standings)
        if board.task and math.isfinite(each.estimate.mean) and not each.finals.diverged
    }
    return [place for place, merit in merits.items() if merit == max(merits.values())]


def _score_cell(board: Board, each: Standing) -> str:
    mark = MARKS.get(each.verdict.word, "")
    if not (board.task and each.finals.finished):
        return "no result" if each.error else f"diverged{mark}"
    mean, _, high, _ = each.estimate
    text = " ± ".join(filter(None, [number(board.task, mean), number(board.task, high - mean)]))
    return text + mark + f" ({each.finals.diverged} diverged)" * bool(each.finals.diverged)


def _task_section(board: Board, task: Task, name: str, colours: Palette) -> Section:
    score = heading(task, "test")
    bold = frozenset((place, score) for place in _best(board))
    rows = [_cells(board, task, each) for each in board.standings]
    whole = make_table(name, board.name, rows, bold=bold)
    parts = {
        "differences": (
            ["Difference", "Its interval", "Corrected p", "Could have shown"],
            f"From {board.baseline.name}, paired by seed. The intervals are not corrected.",
        ),
        "speed-ups": (["In steps", "In seconds"], _ladder_note(board, task)),
        "settings": (["Trials", "Chosen settings"], ""),
        "costs": (["Gradient passes", "ms per step", "Optimizer ms", "Optimizer state, MB"], ""),
        "tuning-costs": (["Trials, seconds", "Range test steps", "Range test seconds"], ""),
    }
    more = []
    for part, (columns, note) in parts.items():
        title = f"{part.replace('tuning-', 'tuning ').capitalize()}: {board.name}"
        table = whole.only(["Optimizer", *columns], f"{name}-{part}", title)
        if len(table.header) > 1:
            filled = [row for row in table.rows if any(row[1:])]
            more.append(Table(table.name, title, table.header, filled, note))
    main = whole.only(["Optimizer", "Seeds", "Diverged", score, "95% interval", "Verdict"])
    return Section(main, more, list(_plots(board, task, name, colours)), spreadsheet=whole)


def _cells(board: Board, task: Task, each: Standing) -> Cells:
    entry, verdict, finals = each.entry, each.verdict, each.finals
    seconds = sum(run.summary.get("total_seconds") or 0 for run in each.trials if run)
    return {
        "Optimizer": each.name,
        "Seeds": str(len(finals.finished)),
        "Diverged": str(finals.diverged) * any(s.finals.diverged for s in board.standings),
        heading(task, "test"): number(task, each.estimate.mean),
        "95% interval": span(task, each.estimate),
        "Verdict": ": ".join(filter(None, verdict[:2])),
        "Difference": number(task, each.difference.mean, "+"),
        "Its interval": span(task, each.difference, "+"),
        "Corrected p": significant(verdict.p_value, 2),
        "Could have shown": number(task, verdict.detectable),
        **{
            column: factor(speedup) + bracket(speedup) if speedup else ""
            for column, speedup in [("In steps", each.in_steps), ("In seconds", each.in_seconds)]
        },
        "Trials": str(len(entry.trials)),
        "Chosen settings": ", ".join(assignment(*pair) for pair in entry.chosen.items()),
        **(speed_cells(finals.finished) if finals.finished else {}),
        "Trials, seconds": significant(seconds) if seconds else "",
        **range_test_cells([each.range_test] if each.range_test else []),
    }


def _automatic_bounds(boards: Sequence[Board], name: str) -> Iterator[Table]:
    """How much tuning added to the range test, whose bounds are the first trial."""
    rows = []
    for board in boards:
        for each in board.standings:
            found = each.range_test and each.range_test.summary.get("max_lr")
            if board.task and found and each.entry.chosen:
                scores = board.scores(each.trials)
                rates = [significant(rate) for rate in (found, each.entry.chosen["max_lr"])]
                shown = [_tuned_on(board, board.task, s) for s in (scores[0], min(scores))]
                rows.append([f"{board.name}, {board.score_name}", *rates, *shown])
    header = ["Task", "Automatic max_lr", "Tuned max_lr", "Automatic score", "Tuned score"]
    note = "Validation scores on the tuning seed. Tuning may have changed other settings too."
    if rows:
        yield Table(f"{name}-bounds", "Bsadam's automatic bounds", header, rows, note)


def _tuned_on(board: Board, task: Task, score: float) -> str:
    if not math.isfinite(score):
        return "diverged"
    by_loss = board.contest.tune_on == "loss"
    return significant(score, 4) if by_loss else number(task, -task.sign * score)


def _ladder_note(board: Board, task: Task) -> str:
    rungs = [
        f"{_tuned_on(board, task, sum(scores) / len(scores))} at {share:g}×"
        for share, scores in board.ladder_scores.items()
    ]
    return (
        f"Steps count gradient evaluations. The validation {board.score_name}"
        f" of {board.baseline.name}, not retuned, is {', '.join(rungs)} the budget."
    )


def _plots(board: Board, task: Task, name: str, colours: Palette) -> Iterator[Plot]:
    caption = "The final runs: the mean over seeds, in a band from the lowest to the highest."
    yield Plot(f"{name}-losses", caption, Artist(task, board.name, colours).losses)
    if any(each.entry.rate and each.trials for each in board.standings):
        caption = (
            "The trials. A ring is the chosen one, a hollow marker has other settings changed "
            "too, and a marker on the edge diverged or is off the scale."
        )
        yield Plot(f"{name}-rates", caption, partial(figures.rates, board, colours))
    if any(each.trials for each in board.standings):
        caption = "The best result so far. A line that is still falling could use more trials."
        yield Plot(f"{name}-trials", caption, partial(figures.best_so_far, board, colours))
    for run in [each.range_test for each in board.standings if each.range_test][:1]:
        caption = "The range test that Bsadam's search started from."
        yield Plot(f"{name}-range-test", caption, partial(range_test, run, board.name))
