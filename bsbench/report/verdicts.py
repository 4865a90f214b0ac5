"""Better, worse or unclear: the rule that judges each optimizer against the baseline."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

from bsbench.report.statistics import MIN_PAIRS, Interval

LEVEL = 0.05  # the chance of any false verdict in a whole command


class Pairing(NamedTuple):
    """An optimizer and the baseline on one task."""

    lead: Interval  # positive where it is ahead, on the seeds that both finished
    seeds: int
    diverged: int = 0  # seeds on which it diverged and the baseline did not
    baseline_diverged: int = 0  # and the reverse
    has_learnt: bool = True
    objection: str = ""  # why the two cannot be judged


class Verdict(NamedTuple):
    word: str
    reason: str = ""  # for any that the difference alone does not explain
    p_value: float = math.nan  # with Holm's correction
    detectable: float = math.nan  # the least difference that would have been a verdict


def judge(pairings: Sequence[Pairing]) -> list[Verdict]:
    """All the comparisons of one command."""
    p_values = holm([_p_value(pairing) for pairing in pairings])
    undecided = sum(p_value > LEVEL for p_value in p_values)
    return [
        _verdict(pairing, p_value, LEVEL / max(undecided, 1))
        for pairing, p_value in zip(pairings, p_values, strict=True)
    ]


def holm(p_values: Sequence[float]) -> list[float]:
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    scaled = np.array(p_values)[order] * np.arange(len(order), 0, -1)
    adjusted[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return adjusted.tolist()


def _standard_error(lead: Interval) -> float:
    return (lead.high - lead.mean) / stdtrit(lead.size - 1, 0.975)


def _p_value(pairing: Pairing) -> float:
    lead = pairing.lead
    if pairing.objection or lead.size < MIN_PAIRS or not _standard_error(lead) > 0:
        return 1.0
    return float(2 * stdtr(lead.size - 1, -abs(lead.mean) / _standard_error(lead)))


def _verdict(pairing: Pairing, p_value: float, level: float) -> Verdict:
    lead, ours, theirs = pairing.lead, pairing.diverged, pairing.baseline_diverged
    if pairing.objection:
        return Verdict("unclear", pairing.objection)
    diverged = f"it diverged on {ours} of {pairing.seeds} seeds" if ours else ""
    baseline_diverged = (
        f"the baseline diverged on {theirs} of {pairing.seeds} seeds" if theirs else ""
    )
    # One or two unlucky seeds can befall either of two equal optimizers.
    most = max(MIN_PAIRS, pairing.seeds // 2 + 1)
    if ours >= most and not theirs:
        return Verdict("worse", diverged)
    if theirs >= most and not ours and pairing.has_learnt:
        return Verdict("better", baseline_diverged)
    reason = ", and ".join(filter(None, [diverged, baseline_diverged]))
    if lead.size < MIN_PAIRS:
        return Verdict("unclear", reason or f"a verdict needs {MIN_PAIRS} seeds")
    if p_value <= LEVEL and not (ours if lead.mean > 0 else theirs):
        return Verdict("better" if lead.mean > 0 else "worse", reason, p_value)
    detectable = stdtrit(lead.size - 1, 1 - level / 2) * _standard_error(lead)
    return Verdict("unclear", reason, p_value, float(detectable))
