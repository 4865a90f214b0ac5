"""Bracket a learning rate by walking along a ladder of rates, for a search or a range test."""

import math
from collections.abc import Mapping
from typing import NamedTuple

LEARNT = 0.02  # a trial has learnt if it lowered the loss by this share
CLEARLY = 0.003  # of the best score: trials that all stall on one plateau differ by less
FAR = 6  # rungs: a side that has brought nothing better over this distance has nothing better
MAX_FAILURES, MAX_RUNGS = 13, 40  # after so many without any score, or in all, a walk gives up


def has_learnt(loss: float, start_loss: float) -> bool:
    return loss < start_loss - LEARNT * abs(start_loss)


class Result(NamedTuple):
    score: float  # lower is better; infinite if it diverged or crashed
    has_learnt: bool = True


class Walk(NamedTuple):
    wanted: list[int]  # the rungs to try next
    best: int | None = None  # once it is bracketed. With neither, the walk has given up.


def walk(
    results: Mapping[int, Result],
    start: int,
    below: int = 1,
    above: int = 1,
    tie: float | None = None,
) -> Walk:
    """Go on until both ends are worse than the best rung, and `below` and `above` rungs from it.

    A score is worse if it exceeds the best by more than `tie`, by default a small share of it.
    """
    if not results:
        return Walk([start - 1, start, start + 1])
    best = min(results, key=lambda rung: (results[rung].score, abs(rung - start), rung))
    score, is_learnt = results[best]
    if math.isinf(score):
        return Walk([min(results) - 1, min(results) - 2] if len(results) < MAX_FAILURES else [])
    wanted, tie = [], CLEARLY * abs(score) if tie is None else tie
    for side, needed in (-1, below), (1, above):
        beyond = {side * (rung - best): each.score for rung, each in results.items()}
        ends_worse = beyond[max(beyond)] > score + tie
        # Among rates that are all too high to learn, chance makes one the best.
        is_closed = ends_worse and (is_learnt or side == 1)
        if max(beyond) < (needed if is_closed else FAR):
            wanted.append(best + side * (max(beyond) + 1))
    if not wanted:
        return Walk([], best)
    return Walk(wanted if len(results) < MAX_RUNGS else [])
