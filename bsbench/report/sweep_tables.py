"""A sweep's sections of the report, and its summary.csv."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from bsbench.report import cells, figures
from bsbench.report.formats import Cells, Table, as_csv
from bsbench.report.labels import BOUNDS, differing_keys, task_keys
from bsbench.report.names import Names
from bsbench.report.papers import paper_task, reductions
from bsbench.report.scores import (
    MAX_LINES,
    SPLIT_WORDS,
    costs_of_goal,
    curves,
    estimate,
    has_column,
    last_values,
    logs,
    significant,
)
from bsbench.report.sections import Plot, Section
from bsbench.report.style import Palette
from bsbench.report.sweep import Sweep, ranked
from bsbench.runs.folder import RunFolder
from bsbench.runs.table import axis_of

BOUND_PLOTS_PER_TASK = 3
STATUS_WORDS = {"no_bounds": "with no bounds that learn"}
WHO = ["Optimizer", "Settings", "Trials", "Seeds", "Diverged"]
FLATTERING = ["Score at its peak", "Best seed"]
GOAL = ["Goal met, %", "Median evaluations"]
COSTS = [
    *("Median seconds", "Seeds reaching target", "Epochs to target", "Steps to target"),
    *("Seconds to target", *cells.RANGE_TEST),
]


def sweep_section(
    task: Sweep, name: str, names: Names, colours: Palette, target: float | None
) -> Section:
    unit, score = task.unit, task.unit.heading(task.headline)
    split = "val" if "val" in task.splits else task.headline
    if target is None:
        target = _usual_target(task, task.metric.column(split))
    note = [task.conclusion]
    if ways := reductions(task.settings):
        note.append(f"Reduced: {', '.join(ways)}.")
    aim = ""
    if task.has_goal:
        note.append(f"The goal is a training error of {task.settings['trainer.error_goal']:g}.")
    elif math.isfinite(target):
        aim = f"The target is a {SPLIT_WORDS[split]} {task.metric.name} of {unit.number(target)}."

    best = task.rows.iloc[0]
    bold = frozenset(
        [(0, score)] if best.seeds and not best.diverged and len(task.rows) > 1 else []
    )
    rows = [_cells(task, row, split, target) for row in task.rows.itertuples()]
    whole = Table.of(name, task.title, rows, " ".join(note), bold=bold)
    validation = [unit.heading("val")] if task.headline == "test" else []
    parts = {
        "differences": (["Against", *cells.DIFFERENCE, "Notes"], ""),
        "details": ([*validation, *FLATTERING, *GOAL], ""),
        "costs": (COSTS, aim),
        "speed": (cells.SPEED, ""),
    }
    tuning = list(_tuning_table(task, name))
    hidden = {*FLATTERING, *COSTS, *cells.SPEED, "Diverged"}
    printed = [whole.only([column for column in whole.header if column not in hidden])]
    return Section(
        whole.only([*WHO, score, "95% interval"]),
        [*tuning, *cells.parts_of(whole, list(task.rows.label), parts)],
        list(_plots(task, name, names, colours)),
        printed=tuning + printed if task.headline == "val" else printed,
        spreadsheet=whole,
    )


def _cells(task: Sweep, row: Any, split: str, target: float) -> Cells:
    found = {"Optimizer": row.name, "Settings": row.description}
    found["Trials"] = str(row.trials) if task.tried.tried.max() > 1 else ""
    found |= dict.fromkeys(["Seeds", "Diverged"], "")  # these come before any score
    if task.settings.get("dataset.val_fraction"):
        validation = last_values(row.runs, task.metric.column("val")).mean()
        found[task.unit.heading("val")] = task.unit.number(validation)
    found |= cells.score_cells(task, row) | {"Against": row.against}
    found |= cells.difference_cells(task, row)
    if row.seeds and task.has_goal:
        found |= _goal_cells(row.runs)
    elif row.seeds and not row.picks:  # a choice per fold has no curves of its own
        found |= _curve_cells(task, row.runs, task.metric.column(split), target)
    found |= cells.speed_cells(row.runs) | cells.range_test_cells(row.runs)
    return found | {"Notes": _notes(task, row)}


def _goal_cells(runs: pd.DataFrame) -> Cells:
    evaluations = costs_of_goal(runs, "evaluations")
    found = {"Goal met, %": f"{100 * (evaluations < math.inf).mean():.2f}"}
    if math.isfinite(seconds := costs_of_goal(runs, "cpu_seconds").median()):
        found["Median evaluations"] = f"{evaluations.median():g}"
        found["Median seconds"] = f"{seconds:.2g}"
    return found


def _curve_cells(task: Sweep, runs: pd.DataFrame, column: str, target: float) -> Cells:
    found, sign, arrivals = {}, task.metric.sign, []
    if task.headline == "test":
        merit = sign * curves(runs, task.metric.column("test"))
        found["Score at its peak"] = task.unit.number(sign * merit.max().mean())
        found["Best seed"] = task.unit.number(sign * merit.iloc[-1].max())
    for log, summary in zip(runs.log, runs.summary, strict=True):
        if (
            log is not None
            and column in log
            and (hit := sign * (log[column] - target) >= -1e-12).any()
        ):
            seconds = log["seconds"].loc[: hit.idxmax()].sum()
            arrivals.append((hit.idxmax(), seconds + summary.get("range_test_seconds", 0)))
    found["Seeds reaching target"] = str(len(arrivals))
    if len(arrivals) == len(logs(runs)):
        axis = axis_of(task.settings)
        reached, seconds = map(statistics.fmean, zip(*arrivals, strict=True))
        found[f"{axis.capitalize()}s to target"] = f"{reached:.{1 if axis == 'epoch' else 0}f}"
        found["Seconds to target"] = f"{seconds:.{1 if seconds > 1 else 3}f}"
    return found


def _usual_target(task: Sweep, column: str) -> float:
    """Return the best score that every run reaches, bar any that ends where the leader began."""
    if not has_column(task.runs, column):
        return math.nan
    sign = task.metric.sign
    merits = [sign * log[column] for runs in task.rows.runs for log in logs(runs).values()]
    start = max(merits, key=pd.Series.max).iloc[0]
    return sign * min((merit.max() for merit in merits if merit.max() >= start), default=math.nan)


def _notes(task: Sweep, row: Any) -> str:
    counts = Counter(status for status in row.runs.status if status != "finished")
    notes = [f"{count} {STATUS_WORDS.get(status, status)}" for status, count in counts.items()]
    if row.chosen and row.seeds:
        notes += [f"{key} at the edge of its grid" for key in _edges(task, row)]
    if row.seeds and task.has_goal:
        if math.isinf(costs_of_goal(row.runs, "evaluations").median()):
            notes.append("most miss the goal")
    elif row.seeds:
        passes = last_values(row.runs, "gradient_passes").mean()
        if not math.isclose(passes, last_values(row.runs, "epoch").mean()):  # as for a line search
            notes.append(f"{significant(passes)} epochs of gradients")
    if any("range_test_seconds" not in summary for summary in _probed(row.runs).summary):
        notes.append("its range test was not timed")
    if reductions(task.settings):
        notes.append("reduced")
    return ", ".join(notes)


def _edges(task: Sweep, row: Any) -> Iterator[str]:
    """Yield the settings in which a row lies at an end of the grid that was tried."""
    family = task.tried.settings[task.tried.version.isin([row.version])]
    for key in differing_keys(family):
        tried = {value for each in family if isinstance(value := each.get(key), int | float)}
        value = row.settings.get(key)
        is_grid = key.startswith("optimizer.") and isinstance(value, float) and len(tried) > 1
        if is_grid and value and value in (min(tried), max(tried)):  # nothing lies below zero
            yield key.removeprefix("optimizer.")


def _probed(runs: pd.DataFrame) -> pd.DataFrame:
    return runs.loc[[RunFolder(Path(folder)).range_test.exists() for folder in runs.folder]]


def _tuning_table(task: Sweep, name: str) -> Iterator[Table]:
    """Yield every setting that was tried, without its test score, so that nobody picks by that."""
    if "val" not in task.splits or task.tried.tried.max() == 1:
        return
    rows, counts, column = [], [], task.metric.column("val")
    picks = {
        pick["group"]: f"chosen in {count} of {sum(n for _, n in each)} folds"
        for each in task.rows.picks
        for pick, count in each
    }
    for _, family in task.tried.groupby("version", sort=False):
        counts.append(f"{family.name.iat[0]} {len(family)}")
        for row in ranked(family, column, task.metric.sign).itertuples():
            mean, low, high, _ = estimate(row.runs, column)
            notes = ["chosen" if row.chosen else picks.get(row.group), _notes(task, row)]
            rows.append(
                {
                    "Optimizer": row.name,
                    "Settings": row.description,
                    "Seeds": str(row.seeds),
                    "Diverged": str(row.diverged) if task.rows.diverged.any() else "",
                    task.unit.heading("val"): task.unit.number(mean),
                    "95% interval": task.unit.span(low, high),
                    "Notes": ", ".join(filter(None, notes)),
                }
            )
    note = f"Settings tried: {', '.join(counts)}."
    yield Table.of(f"{name}-tuning", f"Tuning: {task.title}", rows, note)


def _plots(task: Sweep, name: str, names: Names, colours: Palette) -> Iterator[Plot]:
    def plot(file: str, caption: str, draw: Any, *more: Any) -> Plot:
        return Plot(f"{name}-{file}", caption, partial(draw, task, colours, *more))

    rows, most = task.drawn, MAX_LINES
    cut = f" Only the best {most} rows are drawn." if len(task.rows) > most else ""
    if task.has_goal and len(rows) > 1:
        caption = f"Dolan-Moré profile. A network that misses the goal never counts.{cut}"
        if task.settings.get("dataset.block_size", 1) == 1:  # in a block, networks share their time
            yield plot("profile-time", caption, figures.profile, "cpu_seconds", "CPU time")
        yield plot("profile-evaluations", caption, figures.profile, "evaluations", "evaluations")
    band = f"the mean over seeds, in a band from the lowest to the highest.{cut}"
    if rows and task.metric.name != "loss" and task.splits:
        yield plot("curves", f"Learning curves: {band}", figures.learning_curves)
    if has_column(task.runs, "train_loss") and not task.settings.get("dataset.folds"):
        yield plot("losses", f"Losses: {band}", figures.losses)
    if figures.rate_grids(task) and task.splits:
        caption = "The last score against the learning rate. A cross marks a rate that diverged."
        yield plot("sensitivity", caption, figures.sensitivity)
    for row in [row for row in rows if row.version.name == "bsadam"][:BOUND_PLOTS_PER_TASK]:
        caption = "Bsadam's bounds, and where the per-element rates lie between them."
        file = names.of(f"{name}-bounds", sorted(row.settings.items()), always_numbered=True)
        yield Plot(file, caption, partial(figures.bounds, task, colours, row))
    for run in _probed(task.runs).head(1).itertuples():
        caption = "The range test: the probe, and the trials that chose the bounds."
        yield Plot(f"{name}-range-test", caption, partial(figures.range_test, run, task.title))


def range_test_sections(probes: pd.DataFrame, names: Names) -> Iterator[Section]:
    """Yield the section on the runs of `bsbench lr-range-test`, if any found bounds."""
    rows, plots = [], []
    for run in sorted(probes.itertuples(), key=lambda run: run.summary.get("started", "")):
        if "max_lr" in run.summary:
            bounds = {key: f"{run.summary[key]:g}" for key in ("min_lr", "max_lr")}
            rows.append({"Run": run.run} | bounds | cells.range_test_cells(probes.loc[[run.Index]]))
            name = names.of("range-test_", Path(run.folder).name, always_numbered=True)
            plots.append(Plot(name, "The range test.", partial(figures.range_test, run, run.run)))
    if rows:
        yield Section(Table.of("range-tests", "Range tests", rows), plots=plots)


def rates_sections(tasks: Sequence[Sweep]) -> Iterator[Section]:
    """Yield the Bsadam paper's Table 1 beside what validation data and the range test chose."""
    rows = []
    for task in tasks:
        table = (paper_task(task.settings) or {}).get("table", {})
        for version, family in task.tried.groupby("version", sort=False):
            here, notes, optimizer = [], "range test", version[0]
            choices = [r for r in task.rows.itertuples() if r.version == version and r.chosen]
            if optimizer == "bsadam":  # but never a bound that the user set
                runs = pd.concat(list(family.runs)).query("status == 'finished'")
                automatic = runs.summary[[not any(map(s.get, BOUNDS)) for s in runs.settings]]
                found = ([s["min_lr"], s["max_lr"]] for s in automatic if "max_lr" in s)
                here = next(found, [])
            elif choices and choices[0].seeds and len(family) > 1:
                here, notes = [choices[0].settings.get("optimizer.lr")], _notes(task, choices[0])
            if here and optimizer in table:
                theirs, ours = (
                    " to ".join(f"{rate:g}" for rate in rates)
                    for rates in (table[optimizer].values(), here)
                )
                who = {"Task": task.title, "Optimizer": family.name.iat[0]}
                rows.append(who | {"The paper": theirs, "Here": ours, "Notes": notes})
    if rows:
        yield Section(
            Table.of("table-1", "Learning rates: the Bsadam paper's Table 1 and ours", rows)
        )


def summary_csv(tasks: Sequence[Sweep]) -> str:
    """Return a row per group of seeds, unrounded. A choice per fold gets a row of its own."""
    names, differing = ["dataset", "model", "optimizer"], []
    for task in tasks:
        differing += task_keys(task.settings, [other.settings for other in tasks])
        differing += differing_keys(task.tried.settings)
    keys = [
        k
        for k in dict.fromkeys(differing)
        if k not in ("optimizer.name", "scheduler", "range_test")
    ]
    rows = []
    for task in tasks:
        test, val = task.metric.column("test"), task.metric.column("val")
        rest = ranked(task.tried[~task.tried.group.isin(task.rows.group)], val, task.metric.sign)
        for row in [*task.rows.itertuples(), *rest.itertuples()]:
            tuned = differing_keys(pick["settings"] for pick, _ in row.picks)
            settings = {key: value for key, value in row.settings.items() if key not in tuned}
            rows.append(
                [
                    *(settings[f"{name}.name"] for name in names),
                    *(_cell(key, settings) for key in keys),
                    *(test, row.seeds, row.diverged),
                    *map(float, [*estimate(row.runs, test)[:3], estimate(row.runs, val).mean]),
                    row.chosen if "val" in task.splits else None,
                    *(bool(reductions(task.settings)), row.trials, row.latest),
                    row.group == task.winner,
                ]
            )
    results = ["metric", "seeds", "diverged", "mean", "ci_low", "ci_high", "val_mean", "chosen"]
    return as_csv([*names, *keys, *results, "reduced", "trials", "latest", "winner"], rows)


def _cell(key: str, settings: dict[str, Any]) -> Any:
    """Return a setting's value. A class can tell a null argument from one that it was not given."""
    is_argument = key.startswith("optimizer.") and "optimizer._target_" in settings
    value = settings.get(key)
    if isinstance(value, str) and value in ("true", "false"):
        return value == "true"
    return "null" if is_argument and key in settings and value is None else value
