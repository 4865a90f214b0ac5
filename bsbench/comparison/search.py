"""The two stages of a search: a walk along a ladder of rates, and then a model of all settings.

Both are functions of the trials so far, so a search resumes by being asked again.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from scipy.stats import norm, qmc, rankdata

RUNG = 0.5  # decades between neighbours on the ladder of rates
CLEARLY = 0.003  # of the best score: trials that all stall on one plateau differ by less
FAR = 6  # rungs: a side that has brought nothing better over this distance has nothing better
MAX_FAILURES, MAX_RUNGS = 13, 40  # after so many without any score, or in all, a walk gives up

RATE_SCALE = 0.6  # decades over which scores are taken to be alike; other settings have 1
NOISE = 0.1  # the variance of a trial, where that of all scores is about 1
CANDIDATES = 512
CLIFF_MARGIN = 0.2  # decades


class Result(NamedTuple):
    score: float  # lower is better; infinite if it diverged or crashed
    has_learnt: bool = True


class Walk(NamedTuple):
    wanted: list[int]  # the rungs to try next
    best: int | None = None  # once it is bracketed. With neither, the walk has given up.


def walk(results: Mapping[int, Result], start: int, below: int = 1, above: int = 1) -> Walk:
    """Go on until the best rung has worse ones on both sides, at least `below` and `above`."""
    if not results:
        return Walk([start - 1, start, start + 1])
    best = min(results, key=lambda rung: (results[rung].score, abs(rung - start), rung))
    score, has_learnt = results[best]
    if math.isinf(score):
        return Walk([min(results) - 1, min(results) - 2] if len(results) < MAX_FAILURES else [])
    wanted = []
    for side, needed in (-1, below), (1, above):
        beyond = {side * (rung - best): each.score for rung, each in results.items()}
        has_worse = any(s > score + CLEARLY * abs(score) for at, s in beyond.items() if at > 0)
        # Among rates that are all too high to learn, chance makes one the best.
        is_closed = has_worse and (has_learnt or side == 1)
        if max(beyond) < (needed if is_closed else FAR):
            wanted.append(best + side * (max(beyond) + 1))
    if not wanted:
        return Walk([], best)
    return Walk(wanted if len(results) < MAX_RUNGS else [])


def propose(
    positions: Sequence[Sequence[float]], scores: Sequence[float], has_rate: bool, seed: int
) -> list[float]:
    """Return the position to try next: that with the best expected score, less one deviation.

    A position has the rate's logarithm first, if there is a rate, and then coordinates from 0 to 1.
    """
    tried = np.array(positions)
    candidates = qmc.Sobol(tried.shape[1], rng=seed).random(CANDIDATES)
    if has_rate:
        expected, _ = _predict(tried, scores, tried, has_rate)
        centre = tried[_first_lowest(np.where(np.isfinite(scores), expected, np.inf)), 0]
        candidates[:, 0] = centre + RUNG * (2 * candidates[:, 0] - 1)
    mean, deviation = _predict(tried, scores, candidates, has_rate)
    return candidates[_first_lowest(mean - deviation)].round(4).tolist()


def choose(positions: Sequence[Sequence[float]], scores: Sequence[float], has_rate: bool) -> int:
    """Return the trial that the model expects to be best, which is not always the luckiest.

    A cliff lies at another rate for each seed, so a trial is also judged by a slightly higher one.
    """
    tried = np.array(positions)
    higher = tried + np.eye(tried.shape[1])[0] * (CLIFF_MARGIN if has_rate else 0)
    means = [_predict(tried, scores, each, has_rate)[0] for each in (tried, higher)]
    return _first_lowest(np.where(np.isfinite(scores), np.mean(means, 0), np.inf))


def _predict(
    tried: NDArray, scores: Sequence[float], wanted: NDArray, has_rate: bool
) -> tuple[NDArray, NDArray]:
    """Return a Gaussian process's mean and deviation, with a fixed Matérn 5/2 kernel.

    It is fitted to the normal scores of the ranks, so the metric's scale cannot matter, and a
    divergence is only the worst result.
    """
    scales = np.ones(tried.shape[1])
    scales[0] = RATE_SCALE if has_rate else 1

    def kernel(one: NDArray, other: NDArray) -> NDArray:
        distance = math.sqrt(5) * cdist(one / scales, other / scales)
        return (1 + distance + distance**2 / 3) * np.exp(-distance)

    targets = norm.ppf((rankdata(scores) - 0.5) / len(scores))
    between = kernel(tried, wanted)
    weights = np.linalg.solve(kernel(tried, tried) + NOISE * np.eye(len(tried)), between)
    return targets @ weights, np.sqrt(1 - (between * weights).sum(0))


def _first_lowest(values: NDArray) -> int:
    """Round first, so that another processor's last bits do not send a resumed search elsewhere."""
    return int(np.argmin(values.round(7)))
