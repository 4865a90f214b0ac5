"""The report's tables of results."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from bsbench.report.formats import Table, as_csv
from bsbench.report.groups import FoldChoice, Group, Task, differing_keys
from bsbench.report.labels import (
    BOUNDS,
    describe_settings,
    group_labels,
    is_latest,
    optimizer_names,
    task_keys,
    task_title,
)
from bsbench.report.load import Run
from bsbench.report.papers import paper_task, reductions
from bsbench.report.statistics import Interval, mean_interval
from bsbench.report.winner import conclusion

STATUS_WORDS = {"no_bounds": "with no bounds that learn"}
SPLIT_WORDS = {"train": "training", "val": "validation", "test": "test"}

AGAINST = ("Against", "Difference", "Its interval")
FLATTERING = ("Score at its peak", "Best seed")
GOAL = ("Goal met, %", "Median evaluations")
COSTS = (
    *("Median seconds", "Seeds reaching target", "Epochs to target", "Steps to target"),
    *("Seconds to target", "Range test steps", "Range test seconds"),
)
SPEED = ("Gradient passes", "ms per step", "Optimizer ms", "Optimizer state, MB")

Cells = dict[str, str]


class Results:
    """A task's table with every column, and the parts of it that fit a page."""

    def __init__(self, task: Task, name: str, title: str, target: float | None) -> None:
        self.task, self.name, self.title = task, name, title
        self.target_split = "val" if task.has_validation else task.headline
        self.target = self._usual_target() if target is None else target
        self.score = heading(task, task.headline)
        note = [conclusion(task).text]
        if ways := reductions(task.settings):
            note.append(f"Reduced: {', '.join(ways)}.")
        if task.has_goal:
            note.append(f"The goal is a training error of {task.settings['trainer.error_goal']:g}.")
        best = task.shown[0]
        is_best = best.finished and not best.diverged and len(task.shown) > 1
        bold = frozenset([(0, self.score)] if is_best else [])
        self.whole = make_table(name, title, list(map(self._row, task.shown)), " ".join(note), bold)

    @property
    def main(self) -> Table:
        who = ["Optimizer", "Settings", "Trials", "Seeds", "Diverged"]
        return self.whole.only([*who, self.score, "95% interval"])

    @property
    def printed(self) -> Table:
        hidden = {*FLATTERING, *COSTS, *SPEED, "Diverged"}
        return self.whole.only([column for column in self.whole.header if column not in hidden])

    @property
    def more(self) -> list[Table]:
        task = self.task
        validation = [heading(task, "val")] * (task.headline == "test")
        aim = ""
        if not task.has_goal and math.isfinite(self.target):
            score = f"{SPLIT_WORDS[self.target_split]} {task.metric.name}"
            aim = f"The target is a {score} of {number(task, self.target)}."
        parts = {
            "differences": ([*AGAINST, "Notes"], ""),
            "details": ([*validation, *FLATTERING, *GOAL], ""),
            "costs": (COSTS, aim),
            "speed": (SPEED, ""),
        }
        labels, tables = group_labels(task), []
        for part, (columns, note) in parts.items():
            table = self.whole.only(columns)
            rows = [[labels[g], *row] for g, row in zip(task.shown, table.rows, strict=True)]
            if table.header:
                name, title = f"{self.name}-{part}", f"{part.capitalize()}: {self.title}"
                tables.append(Table(name, title, ["Optimizer", *table.header], rows, note))
        return tables

    def _row(self, group: Group) -> Cells:
        task = self.task
        rival, estimate = task.rival(group), task.estimate(group)
        lead = task.difference(group, rival) if rival else mean_interval([])
        is_tuned = any(len(family) > 1 for family in task.families.values())
        cells = _who(task, group, trials=is_tuned)
        if task.settings.get("dataset.val_fraction"):
            cells[heading(task, "val")] = number(task, task.estimate(group, "val").mean)
        cells |= {self.score: number(task, estimate.mean), "95% interval": span(task, estimate)}
        cells |= {
            "Against": group_labels(task)[rival] if rival else "",
            "Difference": number(task, lead.mean, "+"),
            "Its interval": span(task, lead, "+"),
        }
        if group.finished:
            cells |= _goal_cells(group) if task.has_goal else self._curve_cells(group)
            cells |= speed_cells(group.finished)
        return cells | range_test_cells(group.runs) | {"Notes": _notes(task, group)}

    def _curve_cells(self, group: Group) -> Cells:
        task, cells = self.task, {}
        if isinstance(group, FoldChoice):  # whose curves are those of one of its settings
            return {}
        if task.headline == "test":
            merit = task.sign * group.curves(task.column("test"))
            cells["Score at its peak"] = number(task, task.sign * merit.max().mean())
            cells["Best seed"] = number(task, task.sign * merit.iloc[-1].max())
        arrivals = []
        for run in group.finished:
            scores = run.metrics.get(task.column(self.target_split))
            if scores is not None and (hit := task.sign * (scores - self.target) >= -1e-12).any():
                so_far = run.metrics.loc[: hit.idxmax()]
                before = run.summary.get("range_test_seconds", 0)
                arrivals.append((hit.idxmax(), before + so_far["seconds"].sum()))
        cells["Seeds reaching target"] = str(len(arrivals))
        if len(arrivals) == len(group.finished):
            place, seconds = map(statistics.fmean, zip(*arrivals, strict=True))
            cells[f"{task.axis.capitalize()}s to target"] = f"{place:.{int(task.axis == 'epoch')}f}"
            cells["Seconds to target"] = f"{seconds:.{1 if seconds > 1 else 3}f}"
        return cells

    def _usual_target(self) -> float:
        """The best score that every run reaches, but for any that ends where the leader began."""
        task, column = self.task, self.task.column(self.target_split)
        if not task.has(column):
            return math.nan
        curves = [task.sign * run.metrics[column] for g in task.shown for run in g.finished]
        start = max(curves, key=lambda curve: curve.max()).iloc[0]
        peaks = [curve.max() for curve in curves if curve.max() >= start]
        return task.sign * min(peaks, default=math.nan)


def tuning_table(task: Task, name: str, title: str) -> Table | None:
    """Every setting that was tried, without its test score, so that nobody chooses by that."""
    if not task.has_validation or all(len(family) == 1 for family in task.families.values()):
        return None
    rows = []
    for optimizer, family in task.families.items():
        choice = task.choices[optimizer]
        for group in task.ranked(family, "val"):
            estimate, chosen = task.estimate(group, "val"), "chosen" * (group is choice)
            if isinstance(choice, FoldChoice) and choice.picks[group]:
                chosen = f"chosen in {choice.picks[group]} of {choice.picks.total()} folds"
            rows.append(
                _who(task, group, trials=False)
                | {heading(task, "val"): number(task, estimate.mean)}
                | {"95% interval": span(task, estimate)}
                | {"Notes": ", ".join(filter(None, [chosen, _notes(task, group)]))}
            )
    names = optimizer_names(task)
    tried = ", ".join(f"{names[each]} {len(family)}" for each, family in task.families.items())
    return make_table(f"{name}-tuning", f"Tuning: {title}", rows, f"Settings tried: {tried}.")


def rates_table(tasks: Sequence[Task]) -> Table | None:
    """The Bsadam paper's Table 1 beside what validation data and the range test choose here."""
    rows = []
    for task in tasks:
        table = (paper_task(task.settings) or {}).get("table", {})
        for optimizer, family in task.families.items():
            choice, here, notes = task.choices[optimizer], [], "range test"
            if optimizer.name == "bsadam":  # but never a bound that the user set
                automatic = [g for g in family if not any(map(g.settings.get, BOUNDS))]
                for run in [r for g in automatic for r in g.finished if "max_lr" in r.summary][:1]:
                    here = [run.summary["min_lr"], run.summary["max_lr"]]
            elif choice and choice.finished and len(family) > 1:
                here, notes = [choice.settings.get("optimizer.lr")], _notes(task, choice)
            if here and optimizer.name in table:
                theirs, ours = (
                    " to ".join(f"{rate:g}" for rate in rates)
                    for rates in (table[optimizer.name].values(), here)
                )
                who = {
                    "Task": task_title(task, tasks),
                    "Optimizer": optimizer_names(task)[optimizer],
                }
                rows.append(who | {"The paper": theirs, "Here": ours, "Notes": notes})
    title = "Learning rates: the Bsadam paper's Table 1 and ours"
    return make_table("table-1", title, rows) if rows else None


def summary_csv(tasks: Sequence[Task]) -> str:
    """A row per group, unrounded. A choice made fold by fold gets a row of its own."""
    names = ["dataset", "model", "optimizer"]
    differing: dict[str, None] = {}
    for task in tasks:
        differing |= dict.fromkeys(task_keys(task, tasks))
        differing |= dict.fromkeys(differing_keys([group.settings for group in task.groups]))
    keys = [key for key in differing if key not in ("optimizer.name", "scheduler", "range_test")]
    rows = []
    for task in tasks:
        winner = conclusion(task).winner
        rest = [group for group in task.groups if group not in task.shown]
        for group in [*task.shown, *task.ranked(rest, "val")]:
            settings = group.settings
            if isinstance(group, FoldChoice):
                tuned = differing_keys([pick.settings for pick in group.picks])
                settings = {key: value for key, value in settings.items() if key not in tuned}
            row: list[Any] = [settings[f"{name}.name"] for name in names]
            row += [_cell(key, settings) for key in keys]
            row += [task.column("test"), len(group.finished), group.diverged]
            means = [*task.estimate(group, "test")[:3], task.estimate(group, "val").mean]
            row += [None if math.isnan(mean) else float(mean) for mean in means]
            row += [group is task.choices[group.optimizer] if task.has_validation else None]
            row += [bool(reductions(task.settings)), task.trials(group)]
            rows.append([*row, is_latest(task, group.optimizer), group is winner])
    results = ["metric", "seeds", "diverged", "mean", "ci_low", "ci_high", "val_mean", "chosen"]
    return as_csv([*names, *keys, *results, "reduced", "trials", "latest", "winner"], rows)


def _cell(key: str, settings: dict[str, Any]) -> Any:
    """A class can tell an argument that is null from one that it was not given."""
    is_argument = key.startswith("optimizer.") and "optimizer._target_" in settings
    value = settings.get(key)
    if isinstance(value, str) and value in ("true", "false"):
        return value == "true"
    return "null" if is_argument and key in settings and value is None else value


def make_table(
    name: str, title: str, rows: list[Cells], note: str = "", bold: frozenset = frozenset()
) -> Table:
    header = [*sorted(rows, key=len)[-1]]  # a group without a result has fewer cells
    header += list(dict.fromkeys(key for row in rows for key in row if key not in header))
    cells = [[row.get(column, "") for column in header] for row in rows]
    return Table(name, title, header, cells, note, bold).only(header)


def _who(task: Task, group: Group, trials: bool) -> Cells:
    has_failures = any(other.diverged for other in task.shown)
    return {
        "Optimizer": optimizer_names(task)[group.optimizer],
        "Settings": describe_settings(task, group),
        "Trials": str(task.trials(group)) if trials else "",
        "Seeds": str(len(group.finished)),
        "Diverged": str(group.diverged) if has_failures else "",
    }


def range_test_cells(runs: Sequence[Run]) -> Cells:
    """The means over the runs that recorded it."""
    timed = [run.summary for run in runs if "range_test_seconds" in run.summary]
    if not timed:
        return {}
    steps = statistics.fmean(summary["range_test_steps"] for summary in timed)
    seconds = statistics.fmean(summary["range_test_seconds"] for summary in timed)
    return {"Range test steps": f"{steps:.0f}", "Range test seconds": f"{seconds:.1f}"}


def speed_cells(runs: Sequence[Run]) -> Cells:
    """Medians over the runs, since one may have shared its machine."""
    passes = statistics.fmean(run.metrics["gradient_passes"].iat[-1] for run in runs)
    cells = {"Gradient passes": significant(passes)}
    if runs[0].networks is None:  # a study's networks stop at different steps
        for name, column in ("ms per step", "seconds"), ("Optimizer ms", "optimizer_seconds"):
            logs = [run.metrics for run in runs if column in run.metrics]
            times = [1000 * log[column].sum(skipna=False) / log["step"].iat[-1] for log in logs]
            cells[name] = significant(statistics.median(times)) if times else ""
    if sizes := [s for run in runs if (s := run.summary.get("optimizer_state_bytes")) is not None]:
        cells["Optimizer state, MB"] = significant(max(sizes) / 1e6)
    return cells


def _goal_cells(group: Group) -> Cells:
    evaluations, seconds = group.costs("evaluations"), group.costs("cpu_seconds").median()
    reached = math.isfinite(seconds)
    return {
        "Goal met, %": f"{100 * (evaluations < math.inf).mean():.2f}",
        "Median evaluations": f"{evaluations.median():g}" if reached else "",
        "Median seconds": f"{seconds:.2g}" if reached else "",
    }


def _notes(task: Task, group: Group) -> str:
    counts = Counter(run.status for run in group.runs if run.status != "finished")
    notes = [f"{count} {STATUS_WORDS.get(status, status)}" for status, count in counts.items()]
    notes += [
        f"{key.removeprefix('optimizer.')} at the edge of its grid" for key in task.edges(group)
    ]
    if group.finished and task.has_goal:
        notes += ["most miss the goal"] * math.isinf(group.costs("evaluations").median())
    elif group.finished:
        passes = group.final("gradient_passes").mean()
        if not math.isclose(passes, group.final("epoch").mean()):  # as for a line search
            notes.append(f"{significant(passes)} gradient passes")
    if any(run.probed and "range_test_seconds" not in run.summary for run in group.runs):
        notes.append("its range test was not timed")
    return ", ".join(notes + ["reduced"] * bool(reductions(task.settings)))


def heading(task: Task, split: str) -> str:
    unit = ", %" if task.scale == 100 else ""
    return f"{SPLIT_WORDS[split].capitalize()} {task.metric.name}{unit}"


def significant(value: float, digits: int = 3, sign: str = "") -> str:
    if not math.isfinite(value):
        return "" if math.isnan(value) else f"{value:{sign}}"
    if value and not 1e-4 <= abs(value) < 1e6:
        return f"{value:{sign}.{digits - 1}e}"
    decimals = max(digits - 1 - math.floor(math.log10(abs(value))), 0) if value else 0
    return f"{value:{sign}.{decimals}f}"


def number(task: Task, value: float, sign: str = "") -> str:
    """In the metric's unit, to the same decimal place throughout a table."""
    value *= task.scale
    if task.scale == 100 or (task.metric.name == "perplexity" and task.typical_score >= 10):
        decimals = 2
    else:
        decimals = max(3 - math.floor(math.log10(task.typical_score or 1)), 0)
    if not abs(value) < 1e6 or decimals > 6:
        return significant(value, sign=sign)
    return f"{value:{sign}z.{decimals}f}"


def span(task: Task, interval: Interval, sign: str = "") -> str:
    ends = [interval.low, interval.high]
    if task.scale == 100 and not sign:  # a t interval knows nothing of 0% and 100%
        ends = [min(max(end, 0), 1) for end in ends]
    low, high = (number(task, end, sign) for end in ends)
    return f"[{low}, {high}]" if low else ""
