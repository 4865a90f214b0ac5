"""Search all settings together, with a model of the trials, once the rate has been bracketed.

Every choice is a function of the trials so far, so a search resumes by being asked again.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from scipy.stats import norm, qmc, rankdata

RUNG = 0.5  # decades between neighbours on the ladder of rates

RATE_SCALE = 0.6  # decades over which scores are taken to be alike; other settings have 1
NOISE = 0.1  # the variance of a trial, where that of all scores is about 1
CANDIDATES = 512
EXPLORATION = 0.5  # deviations; with more, a dozen trials are mostly spent in far corners
CLIFF_MARGIN = 0.2  # decades


def propose(
    positions: Sequence[Sequence[float]], scores: Sequence[float], has_rate: bool, seed: int
) -> list[float]:
    """Return the position to try next: that with the best expected score, less some deviation.

    A position has the rate's logarithm first, if there is a rate, and then coordinates from 0 to 1.
    """
    tried = np.array(positions)
    candidates = qmc.Sobol(tried.shape[1], rng=seed).random(CANDIDATES)
    if has_rate:
        expected, _ = _predict(tried, scores, tried, has_rate)
        centre = tried[_first_lowest(np.where(np.isfinite(scores), expected, np.inf)), 0]
        candidates[:, 0] = centre + RUNG * (2 * candidates[:, 0] - 1)
    mean, deviation = _predict(tried, scores, candidates, has_rate)
    return candidates[_first_lowest(mean - EXPLORATION * deviation)].round(4).tolist()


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
