"""The one judge: whether an optimizer is better or worse than a baseline, or that is unclear."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from bsbench.report.scores import DIVERGED, interval, last_values, metric_of
from bsbench.report.statistics import Interval, mean_interval
from bsbench.runs.comparison import run_has_learnt

LEVEL = 0.05  # the chance that an optimizer which equals the baseline gets any verdict
MIN_PAIRS = 3  # of seeds or networks, for a verdict
NO_EFFECT = "rate has no effect"
DIFFERENCE = ("difference", "difference_low", "difference_high", "pairs")

type Measure = Callable[[pd.DataFrame, str], pd.Series]


def judge(
    runs: pd.DataFrame,
    baseline: str,
    *,
    split: str = "test",
    measure: Measure = last_values,
    margin: float = 0.0,
    correct_over: Literal["optimizer", "all"] | None = "optimizer",
    held_out: bool = True,
) -> pd.DataFrame:
    """Return a row per task and optimizer, with its mean, its difference and its verdict.

    Args:
        runs: Rows of the table of runs. Trials and other budgets are never scored.
        measure: Gives one optimizer's scores in a column, by seed or by network.
        margin: How far an optimizer may trail the baseline and still be `better`.
        correct_over: Which verdicts Holm's correction covers. Over one optimizer's tasks, adding a
            rival changes nobody's verdict.
        held_out: Whether the scores come from a finite split, which limits what they can show.
    """
    rows, families = list[dict](), defaultdict(list)
    for task, of_task in runs.groupby("task", sort=False):
        metric = metric_of(of_task)
        column = metric.column(split)
        results = {
            name: _result(own, column, measure) | {"task": task, "optimizer": name}
            for name, own in of_task.groupby("optimizer", sort=False)
        }
        rows += results.values()
        theirs = results.pop(baseline)
        for name, row in results.items():
            compare = partial(interval, row["runs"], column) if held_out else _plain_interval
            row |= zip(DIFFERENCE, compare(row["scores"], theirs["scores"]), strict=True)
            lead = compare(*_with_divergence(row, theirs, metric.sign)).times(metric.sign)
            objection = _objection(row, "it", "its")
            objection = objection or _objection(theirs, "the baseline", "the baseline's")
            row |= {"verdict": "unclear", "reason": objection}
            family = {"optimizer": name, "all": "", None: (task, name)}[correct_over]
            families[family].append((row, theirs["runs"], lead.plus(margin)))

    for family in families.values():
        p_values = holm([1.0 if row["reason"] else p_value(lead) for row, _, lead in family])
        level = LEVEL / max(sum(p > LEVEL for p in p_values), 1)
        for (row, others, lead), p in zip(family, p_values, strict=True):
            if not row["reason"]:
                row |= _verdict(row["runs"], others, lead, p, level)
    return pd.DataFrame(rows)


def _plain_interval(ours: pd.Series, theirs: pd.Series) -> Interval:
    return mean_interval((ours - theirs).dropna())


def _with_divergence(ours: dict, theirs: dict, sign: int) -> list[pd.Series]:
    """Return both optimizers' scores, with the same bad one for each seed that diverged.

    It is worse than the worst by the spread of them all. That treats the two alike, so one test
    covers both ways of losing, and its level holds however often they diverge.
    """
    scores = [each["scores"] for each in (ours, theirs)]
    merits = sign * np.concatenate(scores)
    merits = merits[np.isfinite(merits)]
    if not len(merits) or any(each.index.nlevels > 1 for each in scores):
        return scores
    bad = sign * (merits.min() - (np.ptp(merits) or abs(merits[0]) or 1))
    return [
        each.where(np.isfinite(each)).reindex([*each.index, *_diverged(row["runs"])]).fillna(bad)
        for each, row in zip(scores, (ours, theirs), strict=True)
    ]


def _diverged(runs: pd.DataFrame) -> set[int]:
    return {seed for seed, status in zip(runs.seed, runs.status, strict=True) if status in DIVERGED}


def p_value(lead: Interval) -> float:
    """Return the two-sided p value of a paired t test."""
    if lead.size < MIN_PAIRS or not lead.mean or math.isnan(lead.high):
        return 1.0
    error = _standard_error(lead)
    return float(2 * stdtr(lead.size - 1, -abs(lead.mean) / error)) if error else 0.0


def holm(p_values: Sequence[float]) -> list[float]:
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    scaled = np.array(p_values)[order] * np.arange(len(order), 0, -1)
    adjusted[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return adjusted.tolist()


def _standard_error(lead: Interval) -> float:
    return (lead.high - lead.mean) / stdtrit(lead.size - 1, 0.975)


def _result(runs: pd.DataFrame, column: str, measure: Measure) -> dict[str, Any]:
    """Return what is known of one optimizer on one task, before it meets the baseline."""
    error, objection = _trouble(runs) if "purpose" in runs else ("", "")
    scored = runs[runs.role.isin(["final", ""]) & (not error)]
    scores = measure(scored, column)
    return {
        "runs": scored,
        "scores": scores,
        "seeds": int((scored.status == "finished").sum()),
        "diverged": int(scored.status.isin(DIVERGED).sum()),
        **dict(zip(("mean", "ci_low", "ci_high"), interval(scored, column, scores), strict=False)),
        **dict.fromkeys([*DIFFERENCE, "p_value", "detectable"], math.nan),
        "verdict": "baseline",
        "reason": "",
        "error": error,
        "objection": objection,
    }


def _trouble(runs: pd.DataFrame) -> tuple[str, str]:
    """Return why an optimizer has no result in a comparison, and else why it gets no verdict."""
    if error := next(filter(None, runs.error), ""):
        return error, ""
    trials, finals = (
        runs[(runs.purpose == each) & (runs.share == 1)] for each in ("trial", "final")
    )
    if len(trials) and np.isinf(trials.score).all():
        if crashes := list(trials.failure.dropna()):
            return f"Every trial failed. {crashes[0].message}", ""
        if (trials.status == "finished").all():
            return (
                "Its validation score is not a number in any trial. Check the task's metrics().",
                "",
            )
        return "", "trials all diverged"
    # The rungs of one walk differ in nothing but the rate.
    walks = trials[trials.rung.notna() & (trials.status == "finished")].groupby("search").summary
    losses = [[summary.get("val_loss") for summary in walk] for _, walk in walks]
    if losses and all(len(each) > 2 and len(set(each)) == 1 for each in losses):
        return "", NO_EFFECT
    if len(finals) < max(trials.search.nunique(), 1):
        return "", "best rate could not be bracketed"
    return "", runs.objection.iat[0]


def _objection(row: dict[str, Any], who: str, whose: str) -> str:
    if row["error"]:
        return f"{who} has no result"
    return f"{whose} {row['objection']}" if row["objection"] else ""


def _verdict(
    runs: pd.DataFrame, baseline: pd.DataFrame, lead: Interval, p: float, level: float
) -> dict[str, Any]:
    own, other = _diverged(runs), _diverged(baseline)
    ours, theirs = len(own - other), len(other - own)
    reasons = [
        f"{who} diverged on {count} of {len(runs)} seeds"
        for who, count in [("it", ours), ("the baseline", theirs)]
        if count
    ]
    found: dict[str, Any] = {"reason": ", and ".join(reasons)}
    if lead.size < MIN_PAIRS:
        return {"reason": found["reason"] or f"a verdict needs {MIN_PAIRS} seeds"}
    # These conditions only withhold a verdict, so they cannot add to the false ones.
    if lead.mean > 0:
        has_learnt = all(map(run_has_learnt, runs.summary[runs.status == "finished"]))
        verdict, is_earned = "better", not ours and (not theirs or has_learnt)
    else:
        verdict, is_earned = "worse", not theirs
    if p <= LEVEL and is_earned:
        return found | {"verdict": verdict, "p_value": p}
    detectable = stdtrit(lead.size - 1, 1 - level / 2) * _standard_error(lead)
    return found | {"p_value": p, "detectable": float(detectable)}
