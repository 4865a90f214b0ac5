"""A strong Wolfe line search, for many independent problems at once.

It brackets a step and then narrows the bracket by safeguarded cubic interpolation. It sees
numbers only, and keeps them in float64 on the host whatever the weights are.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_TRIALS = 40
MARGIN = 0.1  # a trial keeps this share of the bracket away from its ends
GROWTH_LIMITS = (1.1, 10.0)  # of the step, while no bracket is known
BLIND_GROWTH = 4.0  # where the cubic has no minimum ahead

Floats = NDArray[np.float64]
Rows = NDArray[np.intp]
# Given problems and a step for each: the objective's values there, and its slopes along the line.
AlongLine = Callable[[Rows, Floats], tuple[Floats, Floats]]


class Search(NamedTuple):
    steps: Floats  # NaN where no step is acceptable
    values: Floats
    evaluations: NDArray[np.int64]


def strong_wolfe(
    evaluate: AlongLine, values: Floats, slopes: Floats, first_steps: Floats, c1: float, c2: float
) -> Search:
    """A problem's accepted step is always the last one that was evaluated for it."""
    count = len(values)
    found = Search(np.full(count, np.nan), values.copy(), np.zeros(count, np.int64))
    rows, steps = np.arange(count), first_steps
    # A point is a column of (step, value, slope). `best` is the lowest with sufficient decrease,
    # and an acceptable step lies between it and `other`.
    best = np.array([np.zeros(count), values, slopes])
    other = np.full_like(best, np.inf)

    for _ in range(MAX_TRIALS):
        value, slope = evaluate(rows, steps)
        found.evaluations[rows] += 1
        with np.errstate(all="ignore"):  # a NaN or an infinity just means "too far"
            decreased = np.isfinite(value + slope) & (value <= values + c1 * steps * slopes)
            accepted = decreased & (np.abs(slope) <= -c2 * slopes)
            found.steps[rows[accepted]] = steps[accepted]
            found.values[rows[accepted]] = value[accepted]
            if accepted.all():
                break
            trial, previous = np.array([steps, value, slope]), best
            improved = decreased & (value < best[1])
            turned = slope * (other[0] - steps) > 0
            other = np.where(improved, np.where(turned, best, other), trial)
            best = np.where(improved, trial, best)
            steps = _next_steps(best, other, previous)

        go_on = ~accepted & (steps != best[0]) & (steps != other[0])
        if not go_on.any():
            break
        rows, steps, values, slopes = rows[go_on], steps[go_on], values[go_on], slopes[go_on]
        best, other = best[:, go_on], other[:, go_on]
    return found


def _next_steps(best: Floats, other: Floats, previous_best: Floats) -> Floats:
    bracketed = np.isfinite(other[0])
    minimum = _cubic_minimum(best, np.where(bracketed, other, previous_best))
    width = other[0] - best[0]
    # fmax turns the NaN that an overflowed trial gives into the shortest step allowed.
    share = np.fmin(np.fmax((minimum - best[0]) / width, MARGIN), 1 - MARGIN)
    growth = minimum / best[0]
    growth = np.where(growth > 1, np.clip(growth, *GROWTH_LIMITS), BLIND_GROWTH)
    return np.where(bracketed, best[0] + share * width, best[0] * growth)


def _cubic_minimum(one: Floats, two: Floats) -> Floats:
    """Of the cubic with both points' values and slopes; NaN if it has none."""
    (step1, value1, slope1), (step2, value2, slope2) = one, two
    width = step2 - step1
    bend = slope1 + slope2 - 3 * (value2 - value1) / width
    root = np.copysign(np.sqrt(bend * bend - slope1 * slope2), width)
    return step2 - width * (slope2 + root - bend) / (slope2 - slope1 + 2 * root)
