"""The one judge: whether an optimizer is better or worse than a baseline, or that is unclear."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from bsbench.report.scores import DIVERGED, interval, last_values, metric_of
from bsbench.report.statistics import Interval, mean_interval
from bsbench.runs.comparison import tuning_score

LEVEL = 0.05  # the chance of any false verdict in a whole comparison
MIN_PAIRS = 3  # of seeds or networks, for a verdict
DIFFERENCE = ("difference", "difference_low", "difference_high", "pairs")

type Measure = Callable[[pd.DataFrame, str], pd.Series]


def judge(
    runs: pd.DataFrame,
    baseline: str,
    *,
    split: str = "test",
    measure: Measure = last_values,
    margin: float = 0.0,
    corrected: bool = True,
    held_out: bool = True,
) -> pd.DataFrame:
    """Return a row per task and optimizer, with its mean, its difference and its verdict.

    Args:
        runs: Rows of the table of runs. Trials and other budgets are never scored.
        measure: Gives one optimizer's scores in a column, by seed or by network.
        margin: How far an optimizer may trail the baseline and still be `better`.
        corrected: Whether Holm's correction covers all the verdicts.
        held_out: Whether the scores come from a finite split, which limits what they can show.
    """
    rows, rivals = [], []
    for task, of_task in runs.groupby("task", sort=False):
        metric = metric_of(of_task)
        column = metric.column(split)
        results = {
            name: _result(own, column, measure) | {"task": task, "optimizer": name}
            for name, own in of_task.groupby("optimizer", sort=False)
        }
        theirs = results[baseline]
        for row in results.values():
            rows.append(row)
            if row is not theirs:
                difference = interval(row["runs"], column, row["scores"], theirs["scores"])
                if not held_out:
                    difference = mean_interval((row["scores"] - theirs["scores"]).dropna())
                row |= zip(DIFFERENCE, difference, strict=True)
                lead = difference.times(metric.sign).plus(margin)
                objection = _objection(row, "it", "its")
                objection = objection or _objection(theirs, "the baseline", "the baseline's")
                rivals.append((row, theirs, lead, objection))

    p_values = [1.0 if objection else p_value(lead) for _, _, lead, objection in rivals]
    p_values = holm(p_values) if corrected else p_values
    level = LEVEL / max(sum(p > LEVEL for p in p_values), 1) if corrected else LEVEL
    for (row, theirs, lead, objection), p in zip(rivals, p_values, strict=True):
        row |= {"verdict": "unclear", "reason": objection}
        if not objection:
            row |= _verdict(row["runs"], theirs["runs"], lead, p, level)
    return pd.DataFrame(rows)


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
    error = next(filter(None, runs.get("error", [])), "")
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
        "bracketed": bool(runs["bracketed"].any()) if "bracketed" in runs else True,
    }


def _objection(row: dict[str, Any], who: str, whose: str) -> str:
    if row["error"]:
        return f"{who} has no result"
    if row["runs"].empty:
        return f"{who} diverged in every trial"
    return "" if row["bracketed"] else f"{whose} best rate is not bracketed"


def _verdict(
    runs: pd.DataFrame, baseline: pd.DataFrame, lead: Interval, p: float, level: float
) -> dict[str, Any]:
    own, other = (set(each.seed[each.status.isin(DIVERGED)]) for each in (runs, baseline))
    ours, theirs, seeds = len(own - other), len(other - own), len(runs)
    reasons = [
        f"{who} diverged on {count} of {seeds} seeds"
        for who, count in [("it", ours), ("the baseline", theirs)]
        if count
    ]
    found: dict[str, Any] = {"reason": ", and ".join(reasons)}
    # One or two unlucky seeds can befall either of two equal optimizers.
    most = max(MIN_PAIRS, seeds // 2 + 1)
    if ours >= most and not theirs:
        return found | {"verdict": "worse"}
    if theirs >= most and not ours and _has_learnt(runs):
        return found | {"verdict": "better"}
    if lead.size < MIN_PAIRS:
        return {"reason": found["reason"] or f"a verdict needs {MIN_PAIRS} seeds"}
    if p <= LEVEL and not (ours if lead.mean > 0 else theirs):
        return found | {"verdict": "better" if lead.mean > 0 else "worse", "p_value": p}
    detectable = stdtrit(lead.size - 1, 1 - level / 2) * _standard_error(lead)
    return found | {"p_value": p, "detectable": float(detectable)}


def _has_learnt(runs: pd.DataFrame) -> bool:
    finished = runs.summary[runs.status == "finished"]
    return all(tuning_score(s, "loss") < (s.get("start_loss") or -math.inf) for s in finished)
