"""The report's tables of results."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from bsbench.report.formats import Table, as_csv
from bsbench.report.groups import Group, Task
from bsbench.report.labels import describe_settings, group_keys, group_labels, task_keys, task_title
from bsbench.report.load import Run
from bsbench.report.papers import paper_task, reductions
from bsbench.report.statistics import Interval, mean_interval

STATUS_WORDS = {"no_bounds": "with no bounds that learn"}

Cells = dict[str, str]


def results_table(task: Task, name: str, title: str) -> Table:
    keys, labels, target = group_keys(task), group_labels(task), _target(task)
    rows = []
    for group in task.shown:
        rival = task.rival(group)
        lead = task.difference(group, rival) if rival else mean_interval([])
        estimate = task.estimate(group)
        cost = _goal_cells(group) if task.has_goal else _curve_cells(task, group, target)
        rows.append(
            _who(group, keys[group])
            | {_heading(task, "Test"): _number(task, estimate.mean)}
            | {"95% interval": _range(task, estimate)}
            | {"Against": labels[rival] if rival else ""}
            | {"Difference": _number(task, lead.mean, "+"), "Its interval": _range(task, lead, "+")}
            | cost
            | {"Range test": range_test_cost(group.runs)}
            | {"Notes": _notes(task, group)}
        )
    note = [conclusion(task)]
    if ways := reductions(task.settings):
        note.append(f"Reduced: {', '.join(ways)}.")
    if task.has_goal:
        note.append(f"The goal is a training error of {task.settings['trainer.error_goal']:g}.")
    elif math.isfinite(target):
        note.append(f"The target is the median row's test {task.score}, {_number(task, target)}.")
    return _table(name, title, rows, " ".join(note))


def tuning_table(task: Task, name: str, title: str) -> Table | None:
    """Every setting that was tried, without its test score, so that nobody chooses by that."""
    if len(task.shown) == len(task.groups):
        return None
    keys, rows = group_keys(task), []
    for family in task.families.values():
        for group in family:
            estimate = task.estimate(group, f"val_{task.score}")
            chosen = "chosen" if group is family[0] and group.finished else ""
            rows.append(
                _who(group, keys[group])
                | {_heading(task, "Validation"): _number(task, estimate.mean)}
                | {"95% interval": _range(task, estimate)}
                | {"Notes": ", ".join(filter(None, [chosen, _notes(task, group)]))}
            )
    tried = ", ".join(f"{optimizer} {len(family)}" for optimizer, family in task.families.items())
    return _table(f"{name}-tuning", f"Tuning: {title}", rows, f"Settings tried: {tried}.")


def conclusion(task: Task) -> str:
    leader, *rest = task.shown
    others = [g for g in rest if g.optimizer != leader.optimizer]
    if not leader.finished or not others:
        return "There is nothing to compare."
    if any(not group.finished and not group.diverged for group in others) or leader.diverged:
        return "No winner: some runs have no result."
    if len(task.families[leader.optimizer]) > 1 and not task.has_validation:
        return (
            f"No winner: without validation data, none of {leader.optimizer}'s settings is chosen."
        )
    for other in (group for group in others if group.finished):
        lead = task.difference(leader, other).times(task.sign)
        if math.isnan(lead.low):
            return "No winner: an interval needs two seeds that the optimizers share."
        if lead.low <= 0:
            return f"No winner: {leader.optimizer} is not clearly ahead of {other.optimizer}."
    return f"{leader.optimizer} is clearly ahead of every other optimizer."


def rates_table(tasks: Sequence[Task]) -> Table | None:
    """The Bsadam paper's Table 1 beside what validation data and the range test choose here."""
    rows = []
    for task in tasks:
        paper = paper_task(task.settings)
        for optimizer, rates in paper["table"].items() if paper else ():
            family = [group for group in task.families.get(optimizer, []) if group.finished]
            if optimizer == "bsadam":
                own = {"optimizer.min_lr", "optimizer.max_lr"}  # a bound that the user set
                probed = [run for g in family for run in g.finished if not own & set(g.settings)]
                ours = [[run.summary["min_lr"], run.summary["max_lr"]] for run in probed[:1]]
            else:
                tuned = task.has_validation and len(task.families.get(optimizer, [])) > 1
                ours = [[g.settings["optimizer.lr"]] for g in family[:1] if tuned]
            for found in ours:
                theirs, ours_text = (
                    " to ".join(f"{r:g}" for r in x) for x in (rates.values(), found)
                )
                rows.append(
                    {"Task": task_title(task, tasks), "Optimizer": optimizer}
                    | {"The paper": theirs, "Here": ours_text}
                    | {"Notes": _notes(task, family[0]) if optimizer != "bsadam" else "range test"}
                )
    return (
        _table("table-1", "Learning rates: the Bsadam paper's Table 1 and ours", rows)
        if rows
        else None
    )


def summary_csv(tasks: Sequence[Task]) -> str:
    """A row per group, unrounded."""
    names = ["dataset", "model", "optimizer"]
    differing: dict[str, None] = {}
    for task in tasks:
        for keys in task_keys(task, tasks), *group_keys(task).values():
            differing |= dict.fromkeys(keys)
    results = ["metric", "seeds", "diverged", "mean", "ci_low", "ci_high"]
    rows = []
    for task in tasks:
        for group in task.ranking:
            row: list[Any] = [group.settings[f"{name}.name"] for name in names]
            row += [group.settings.get(key) for key in differing]
            row += [task.metric, len(group.finished), group.diverged]
            means = [*task.estimate(group)[:3], task.estimate(group, f"val_{task.score}").mean]
            row += [None if math.isnan(mean) else float(mean) for mean in means]
            row += [group in task.shown if task.has_validation else None]
            rows.append([*row, bool(reductions(task.settings))])
    return as_csv([*names, *differing, *results, "val_mean", "chosen", "reduced"], rows)


def _table(name: str, title: str, rows: list[Cells], note: str = "") -> Table:
    header = [*sorted(rows, key=len)[-1]]  # a group without a result has fewer cells
    cells = [[row.get(column, "") for column in header] for row in rows]
    return Table(name, title, header, cells, note).without_empty_columns()


def _who(group: Group, keys: list[str]) -> Cells:
    settings = describe_settings(group, keys)
    return {"Optimizer": group.optimizer, "Settings": settings, "Seeds": str(len(group.finished))}


def range_test_cost(runs: Sequence[Run]) -> str:
    """The mean over the runs that recorded it."""
    timed = [run.summary for run in runs if "range_test_seconds" in run.summary]
    if not timed:
        return "not recorded" if any(run.probed for run in runs) else ""
    steps = statistics.fmean(summary["range_test_steps"] for summary in timed)
    seconds = statistics.fmean(summary["range_test_seconds"] for summary in timed)
    return f"{steps:,.0f} steps, {seconds:,.1f} s"


def _goal_cells(group: Group) -> Cells:
    if not group.finished:
        return {}
    evaluations, seconds = group.costs("evaluations"), group.costs("cpu_seconds").median()
    reached = math.isfinite(seconds)
    return {
        "Goal met, %": f"{100 * (evaluations < math.inf).mean():.2f}",
        "Median evaluations": f"{evaluations.median():g}" if reached else "not reached",
        "Median seconds": f"{seconds:.2g}" if reached else "not reached",
    }


def _curve_cells(task: Task, group: Group, target: float) -> Cells:
    if not group.finished:
        return {}
    merit = task.sign * group.curves(task.metric)
    arrivals = []
    for run in group.finished:
        reached = task.sign * run.metrics[task.metric] >= task.sign * target - 1e-12
        if reached.any():
            before = run.summary.get("range_test_seconds", 0)
            so_far = run.metrics.loc[: reached.idxmax()]
            arrivals.append((len(so_far), before + so_far["seconds"].sum()))
    epochs, seconds = f"{len(arrivals)} of {len(group.finished)} reach it", ""
    if len(arrivals) == len(group.finished):
        mean_epochs, mean_seconds = map(statistics.fmean, zip(*arrivals, strict=True))
        epochs, seconds = f"{mean_epochs:.1f}", f"{mean_seconds:.{1 if mean_seconds > 1 else 3}f}"
    return {
        "Best epoch": _number(task, task.sign * merit.max().mean()),
        "Best seed": _number(task, task.sign * merit.iloc[-1].max()),
        "Epochs to target": epochs,
        "Seconds to target": seconds,
    }


def _target(task: Task) -> float:
    means = [task.sign * task.estimate(group).mean for group in task.shown if group.finished]
    return task.sign * statistics.median_low(means) if means else math.nan


def _notes(task: Task, group: Group) -> str:
    notes = [
        f"{n} {STATUS_WORDS.get(s, s)}"
        for s, n in Counter(run.status for run in group.runs).items()
        if s != "finished"
    ]
    notes += [
        f"{key.removeprefix('optimizer.')} at the edge of its grid" for key in task.edges(group)
    ]
    if group.finished and not task.has_goal:
        passes = group.final("gradient_passes").mean()
        if passes != task.settings["trainer.epochs"]:  # as for a line search
            notes.append(f"{passes:.0f} gradient passes")
    if reductions(task.settings):
        notes.append("reduced")
    return ", ".join(notes)


def _heading(task: Task, split: str) -> str:
    return f"{split} {task.score}{', %' if task.score == 'accuracy' else ''}"


def _number(task: Task, value: float, sign: str = "") -> str:
    value *= 100 if task.score == "accuracy" else 1
    return "" if math.isnan(value) else f"{value:{sign}z{'.2f' if abs(value) < 1e6 else '.3g'}}"


def _range(task: Task, interval: Interval, sign: str = "") -> str:
    ends = [interval.low, interval.high]
    if task.score == "accuracy" and not sign:  # a t interval knows nothing of 0% and 100%
        ends = [min(max(end, 0), 1) for end in ends]
    low, high = (_number(task, end, sign) for end in ends)
    return f"[{low}, {high}]" if low else ""
