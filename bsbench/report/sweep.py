"""Analyses a sweep: which runs are averaged, which settings are chosen, and whether any wins."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from bsbench.report.judge import DIFFERENCE, MIN_PAIRS, judge
from bsbench.report.labels import label_rows, task_titles, version_of
from bsbench.report.scores import (
    DIVERGED,
    TaskResults,
    Unit,
    has_column,
    last_values,
    metric_of,
    networks,
)

MAX_TRIAL_RATIO = 2


@dataclass(frozen=True, eq=False, kw_only=True)
class Sweep(TaskResults):
    """One task of a sweep. Its `rows` are the chosen settings, with the best first."""

    tried: pd.DataFrame  # a row per setting that was tried
    conclusion: str
    winner: str | None  # the `group` of the first row, if that is clearly ahead


def analyse(runs: pd.DataFrame) -> list[Sweep]:
    """Return the tasks of some runs, with the full ones before the reduced ones."""

    def order(settings: dict[str, Any]) -> tuple:
        sizes = (
            settings.get(key) or 0 for key in ("simulations", "trainer.epochs", "trainer.steps")
        )
        return settings["dataset.name"], settings["model.name"], *(-size for size in sizes)

    tasks = [
        each.sort_values("seed", kind="stable") for _, each in runs.groupby("task", sort=False)
    ]
    tasks.sort(key=lambda task: order(task.settings.iat[0]))
    return list(map(_analyse, tasks, task_titles(tasks), strict=True))


def ranked(rows: pd.DataFrame, column: str, sign: int) -> pd.DataFrame:
    """Put the best first, but a mean that leaves out diverged seeds after those that do not."""
    means = np.array([last_values(runs, column).mean() for runs in rows.runs])
    merits = np.nan_to_num(sign * means, nan=-math.inf)
    return rows.iloc[np.lexsort((-merits, rows.diverged > 0, rows.seeds == 0))]


def _analyse(runs: pd.DataFrame, title: str) -> Sweep:
    settings, metric = runs.settings.iat[0], metric_of(runs)
    validation = metric.column("val")
    has_validation = bool(settings.get("dataset.val_fraction")) or has_column(runs, validation)
    tried = pd.DataFrame([_tried(own) for _, own in runs.groupby("group", sort=False)])
    results = (tried.seeds + tried.diverged > 0).groupby(tried.version).transform("sum")
    tried["trials"] = results.clip(lower=1)
    tried["tried"] = tried.groupby("version").group.transform("size")
    families = (family for _, family in tried.groupby("version", sort=False))
    rows = pd.DataFrame([row for each in families for row in _choose(each, has_validation)])
    tried["chosen"] = tried.group.isin(rows.group[rows.chosen])

    headline = "test"
    if settings.get("trainer.score_test") == "false":
        headline = "val" if has_validation else "train"
    elif settings.get("dataset.val_fraction") and all(
        len(last_values(own, validation)) < MIN_PAIRS for own in rows.runs
    ):
        headline = "val"  # the user is still tuning, so test scores stay out of sight
    tried, rows = label_rows(tried, ranked(rows, metric.column(headline), metric.sign))
    rows = _judged(rows, headline)
    objection = _objection(rows, headline, has_validation)
    shown = {"val": has_validation, "test": headline == "test"}
    shown["test"] &= "trainer.score_test" not in settings
    return Sweep(
        title,
        runs,
        rows,
        Unit.of(runs, rows["mean"].iat[0]),
        [split for split in shown if shown[split]],
        headline,
        tried=tried,
        conclusion=objection or _victory(rows),
        winner=None if objection else rows.group.iat[0],
    )


def _tried(runs: pd.DataFrame) -> dict[str, Any]:
    settings = runs.settings.iat[0]
    return {
        "group": runs.group.iat[0],
        "version": version_of(settings, runs.summary.iat[0]),
        "settings": settings,
        "runs": runs,
        "seeds": int((runs.status == "finished").sum()),
        "diverged": int(runs.status.isin(DIVERGED).sum()),
        "latest": bool(runs.latest.any()),
        "picks": [],  # where each fold chooses: the rows that were picked, and how often
    }


def _choose(family: pd.DataFrame, has_validation: bool) -> Iterator[dict[str, Any]]:
    """Yield an optimizer's best setting on validation data, or all of them if none can be told."""
    rows = family.to_dict("records")
    candidates = [row for row in rows if row["seeds"]]
    candidates = [row for row in candidates if not row["diverged"]] or candidates
    # In the order of their settings, so that no tie goes by a folder's name.
    candidates.sort(key=lambda row: sorted(map(str, row["settings"].items())))
    if len(rows) > 1 and has_validation and candidates:
        metric = metric_of(candidates[0]["runs"])
        scores = [last_values(row["runs"], metric.column("val")) for row in candidates]
        shared = reduce(pd.Index.intersection, (score.index for score in scores))
        if len(shared):  # otherwise a lucky seed could pass for a good setting
            merits = np.nan_to_num([metric.sign * s[shared] for s in scores], nan=-math.inf)
            # The loss settles a tie.
            losses = [last_values(r["runs"], "val_loss").reindex(shared) for r in candidates]
            order = np.nan_to_num(losses), -merits
            if shared.nlevels > 1 and len(candidates) > 1:
                rows = [_choose_per_fold(candidates, shared, np.lexsort(order, axis=0)[0])]
            else:
                rows = [candidates[np.lexsort([each.mean(1) for each in order])[0]]]
    for row in rows:
        yield row | {"chosen": len(rows) == 1}


def _choose_per_fold(candidates: list[dict], shared: pd.Index, best: np.ndarray) -> dict[str, Any]:
    """Return a row of each fold's network with the settings that its own validation rows prefer.

    One fold's validation rows are another's test rows, so they must not be pooled. The curves are
    those of the settings that were picked most often.
    """
    parts = [networks(row["runs"]).loc[shared[best == n]] for n, row in enumerate(candidates)]  # type: ignore[union-attr]
    by_seed = {seed: part.droplevel(0) for seed, part in pd.concat(parts).groupby(level=0)}
    picks = [(candidates[number], count) for number, count in Counter(best).most_common()]
    row = picks[0][0]
    runs = pd.DataFrame(
        [r | {"folds": by_seed.get(r["seed"])} for r in row["runs"].to_dict("records")]
    )
    return row | {"runs": runs, "group": "per fold " + row["group"], "picks": picks}


def _judged(rows: pd.DataFrame, split: str) -> pd.DataFrame:
    """Add each row's mean, and its difference from the best row of another optimizer."""
    rows = rows.set_index("group", drop=False).rename_axis(None)
    runs = pd.concat([own.assign(optimizer=group, role="") for group, own in rows.runs.items()])
    finished = rows[rows.seeds > 0]
    rivals = {}
    for group, version in finished.version.items():
        if len(others := finished.index[finished.version != version]):
            rivals[group] = others[0]
    judged = {
        baseline: judge(runs, baseline, split=split, correct_over=None).set_index("optimizer")
        for baseline in {rows.index[0], *rivals.values()}
    }
    columns = ["mean", "ci_low", "ci_high"]
    against = {group: judged[rival].loc[group] for group, rival in rivals.items()}
    rows = rows.join(judged[rows.index[0]][columns])
    rows = rows.join(pd.DataFrame(against).T.reindex(columns=[*DIFFERENCE, "verdict"]))
    return rows.assign(against=[rows.label.get(rivals.get(group), "") for group in rows.index])


def _objection(rows: pd.DataFrame, headline: str, has_validation: bool) -> str:
    """Return a sentence that says why the first row is no winner, or nothing if it is one."""
    leader = next(rows.itertuples())
    rivals = [row for row in rows.itertuples() if row.version != leader.version]
    if not leader.seeds or not rivals:
        return "There is nothing to compare."

    def reasons() -> Iterator[str]:
        if headline != "test":
            yield f"these are tuning runs, and a verdict needs test scores on {MIN_PAIRS} seeds"
        if leader.diverged or not all(rival.seeds or rival.diverged for rival in rivals):
            yield "some runs have no result"
        if not any(rival.seeds for rival in rivals):
            yield f"the others diverged, which does not show that {leader.name} did well"
        if not leader.chosen:
            lacking = "seeds that they share" if has_validation else "validation data"
            yield f"without {lacking}, none of {leader.name}'s settings is chosen"
        for rival in rivals:
            if rival.settings.get("trainer.clip_norm") != leader.settings.get("trainer.clip_norm"):
                yield f"{leader.name} and {rival.name} differ in trainer.clip_norm"
            if leader.trials > MAX_TRIAL_RATIO * rival.trials:
                counts = f"{leader.trials} tuning trials, and {rival.name} only {rival.trials}"
                yield f"{leader.name} had {counts}"
        for rival in rivals:
            if rival.seeds and rival.pairs < MIN_PAIRS:
                both = f"both {leader.name} and {rival.name}"
                yield f"that needs {MIN_PAIRS} seeds on which {both} finished"
            if rival.seeds and rival.verdict != "worse":
                yield f"{leader.name} is not clearly ahead of {rival.name}"

    return next((f"No winner: {reason}." for reason in reasons()), "")


def _victory(rows: pd.DataFrame) -> str:
    rivals = rows[rows.version != rows.version.iat[0]]
    others = "other optimizer" if rivals.seeds.all() else "optimizer that did not diverge"
    return f"{rows.name.iat[0]} is clearly ahead of every {others}."
