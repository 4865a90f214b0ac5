"""A verdict on each of the papers' claims, computed from the runs."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bsbench.report.formats import Table
from bsbench.report.judge import MIN_PAIRS, judge
from bsbench.report.papers import PAPERS, matches, reductions
from bsbench.report.scores import costs_of_goal, curves, last_values
from bsbench.report.sections import Section
from bsbench.report.statistics import Interval, share_interval
from bsbench.report.sweep import Sweep

EARLY_SHARE = 0.1  # "early on" is the mean over this share of the epochs
NOT_RUN = "not run at the paper's scale"
NOT_THE_PAPERS = ("scheduler.warmup_steps", "optimizer.decay_on")
NOTE = (
    "A claim is reproduced if every paired 95% interval lies on its side of the margin, and not "
    "reproduced if one lies wholly on the other side. Differences are in points, positive where "
    f"they favour the claim. Early means the first {EARLY_SHARE:.0%} of the epochs. Evaluations "
    "count the networks on which a method needs fewer, less those on which it needs more, in "
    "percent of all."
)

Entry = dict[str, Any]


def claims_sections(tasks: Sequence[Sweep]) -> Iterator[Section]:
    """Yield the table of the claims that these runs bear on, at any scale."""
    papers = [p for p in PAPERS["tasks"] if any(matches(t.settings, p["is"]) for t in tasks)]
    rows = []
    for claim in PAPERS["claims"]:
        missing: dict[str, list[str]] = {}
        for paper in papers:
            if not paper["name"].startswith(tuple(claim["where"])):
                continue
            verdicts = [v for task in tasks if (v := _verdict(claim, paper, task))]
            caveat = " (rests on reconstructed settings)" if paper["experiment"] == "cg-uci" else ""
            for verdict, evidence in verdicts:
                rows.append([claim["text"], paper["name"], verdict + caveat, evidence])
            if not verdicts:
                experiment = claim.get("experiment", paper["experiment"])
                missing.setdefault(experiment, []).append(paper["name"])
        for experiment, names in missing.items():
            command = f"bsbench train -m experiment={experiment}"
            rows.append([claim["text"], ", ".join(names), NOT_RUN, command])
    header = ["Claim", "Task", "Verdict", "Evidence"]
    if rows:
        table = Table("claims", "The papers' claims", header, rows, NOTE)
        yield Section(table, folded=all(row[2] == NOT_RUN for row in rows))


def _verdict(claim: Entry, paper: Entry, task: Sweep) -> tuple[str, str] | None:
    if (
        not matches(task.settings, paper["is"] | {"dataset.val_fraction": 0})
        or task.headline != "test"
    ):
        return None
    groups = {}
    for name in claim.get("ahead", []) + claim.get("behind", []):
        wanted = paper["recipe"] | paper["table"].get(name, {}) | PAPERS["optimizers"][name]
        wanted = {"trainer.clip_norm": None} | dict.fromkeys(NOT_THE_PAPERS) | wanted
        wanted["trainer.epochs"] = paper["scale"]["trainer.epochs"]
        found = [
            row
            for row in task.tried.itertuples()
            if matches(row.settings, wanted) and (row.seeds or row.diverged)
        ]
        if not found or reductions(task.settings):
            return None
        if len(found) > 1:
            return "inconclusive", f"{len(found)} different groups of {name} runs match; keep one"
        if found[0].diverged:
            return "inconclusive", f"{name} diverged on {found[0].diverged} seed(s)"
        groups[name] = found[0].runs.assign(optimizer=name, role="")

    checks = list(_checks(claim, task, groups))
    evidence = "; ".join(f"{what} {_worded(interval)}" for what, interval, _ in checks)
    verdicts = {verdict for _, _, verdict in checks}
    if any(interval.size < MIN_PAIRS for _, interval, _ in checks):
        return "inconclusive", f"{evidence} (fewer than {MIN_PAIRS} seeds)"
    if "worse" in verdicts:
        return "not reproduced", evidence
    return "reproduced" if verdicts == {"better"} else "inconclusive", evidence


def _checks(
    claim: Entry, task: Sweep, groups: dict[str, pd.DataFrame]
) -> Iterator[tuple[str, Interval, str]]:
    """Yield what was measured, its interval, and whether that is `better` than the claim needs."""
    if claim["measure"] == "success":
        for name, runs in groups.items():
            met = costs_of_goal(runs, "evaluations") < math.inf
            rate = share_interval(int(met.sum()), len(met)).times(100)
            if "at_least" in claim:
                room = rate.plus(-claim["at_least"])
            else:
                room = rate.times(-1).plus(claim["at_most"])
            yield name, rate, "better" if room.low > 0 else "worse" if room.high < 0 else "unclear"
        return
    when, _, split = claim["measure"].partition("_")
    for ahead, behind in itertools.product(claim["ahead"], claim["behind"]):
        measures = {"last": last_values, "early": _early}
        measures["evaluations"] = partial(_needs_fewer, groups[behind])
        row = judge(
            pd.concat([groups[ahead], groups[behind]]),
            behind,
            split=split or "test",
            measure=measures[when],
            margin=claim.get("margin", 0) / task.unit.scale,
            # Cost is a fact about training on this very table, so reused rows need no correction.
            held_out=when != "evaluations",
        ).iloc[0]
        lead = Interval(*row[["difference", "difference_low", "difference_high", "pairs"]])
        yield f"{ahead} over {behind}", lead.times(task.metric.sign * task.unit.scale), row.verdict


def _early(runs: pd.DataFrame, column: str) -> pd.Series:
    seeds = curves(runs, column)
    return seeds.head(math.ceil(EARLY_SHARE * len(seeds))).mean()


def _needs_fewer(others: pd.DataFrame, runs: pd.DataFrame, _: str) -> pd.Series:
    """Return 1 for each network that needs fewer evaluations than the other's, and -1 for more."""
    ours, theirs = (costs_of_goal(each, "evaluations") for each in (runs, others))
    ours, theirs = ours.align(theirs, join="inner")
    return np.subtract(ours < theirs, ours > theirs, dtype=float)


def _worded(interval: Interval) -> str:
    if math.isnan(interval.low):
        return f"{interval.mean:.2f}" if interval.size else "(no seed in common)"
    return f"{interval.mean:.2f} [{interval.low:.2f}, {interval.high:.2f}]"
