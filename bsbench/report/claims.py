"""A verdict on each of the papers' claims, computed from the runs."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bsbench.report.formats import Table
from bsbench.report.groups import Group, Task
from bsbench.report.papers import PAPERS, matches, reductions
from bsbench.report.statistics import MIN_PAIRS, Interval, mean_interval, share_interval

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


def claims_table(tasks: Sequence[Task]) -> Table | None:
    """Of the papers' tasks that these runs bear on, at any scale."""
    papers = [p for p in PAPERS["tasks"] if any(matches(t.settings, p["is"]) for t in tasks)]
    rows = []
    for claim in PAPERS["claims"]:
        missing: dict[str, list[str]] = {}
        for paper in papers:
            if not paper["name"].startswith(tuple(claim["where"])):
                continue
            verdicts = [v for task in tasks if (v := _judge(claim, paper, task))]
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
    return Table("claims", "The papers' claims", header, rows, NOTE) if rows else None


def _judge(claim: Entry, paper: Entry, task: Task) -> tuple[str, str] | None:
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
            g for g in task.groups if matches(g.settings, wanted) and (g.finished or g.diverged)
        ]
        if not found or reductions(task.settings):
            return None
        if len(found) > 1:
            return "inconclusive", f"{len(found)} different groups of {name} runs match; keep one"
        if found[0].diverged:
            return "inconclusive", f"{name} diverged on {found[0].diverged} seed(s)"
        groups[name] = found[0]

    checks = list(_checks(claim, task, groups))
    evidence = "; ".join(f"{what} {_worded(interval)}" for what, interval, _ in checks)
    if any(margin.size < MIN_PAIRS for _, _, margin in checks):
        return "inconclusive", f"{evidence} (fewer than {MIN_PAIRS} seeds)"
    if any(margin.high < 0 for _, _, margin in checks):
        return "not reproduced", evidence
    return "reproduced" if all(m.low > 0 for _, _, m in checks) else "inconclusive", evidence


def _checks(
    claim: Entry, task: Task, groups: dict[str, Group]
) -> Iterator[tuple[str, Interval, Interval]]:
    """What was measured, its interval, and the room by which that satisfies the claim."""
    if claim["measure"] == "success":
        for name, group in groups.items():
            met = group.networks["status"] == "goal_met"
            rate = share_interval(int(met.sum()), len(met)).times(100)
            if "at_least" in claim:
                yield name, rate, _shifted(rate, -claim["at_least"])
            else:
                yield name, rate, _shifted(rate.times(-1), claim["at_most"])
        return
    for ahead, behind in itertools.product(claim["ahead"], claim["behind"]):
        lead = _lead(claim["measure"], task, groups[ahead], groups[behind])
        yield f"{ahead} over {behind}", lead, _shifted(lead, claim.get("margin", 0))


def _lead(measure: str, task: Task, ahead: Group, behind: Group) -> Interval:
    if measure == "evaluations":
        ours, theirs = ahead.costs("evaluations").align(behind.costs("evaluations"), join="inner")
        # Cost is a fact about training on this very table, so reused rows need no correction.
        return mean_interval(np.subtract(ours < theirs, ours > theirs, dtype=float)).times(100)

    when, split = measure.split("_")

    def values(group: Group) -> pd.Series:
        if when == "last":
            return group.final(task.column(split))
        curves = group.curves(task.column(split))
        return curves.head(math.ceil(EARLY_SHARE * len(curves))).mean()

    lead = task.paired(task.column(split), values(ahead), values(behind))
    return lead.times(task.sign * task.scale)


def _shifted(interval: Interval, amount: float) -> Interval:
    mean, low, high, count = interval
    return Interval(mean + amount, low + amount, high + amount, count)


def _worded(interval: Interval) -> str:
    if math.isnan(interval.low):
        return f"{interval.mean:.2f}" if interval.size else "(no seed in common)"
    return f"{interval.mean:.2f} [{interval.low:.2f}, {interval.high:.2f}]"
