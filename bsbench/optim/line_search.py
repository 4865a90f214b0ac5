"""Search along a line for a step that meets the strong Wolfe conditions.

It brackets a step and then narrows the bracket by safeguarded cubic interpolation. It sees
numbers only, in float64 whatever the weights are. A NaN or an infinity just means "too far".
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

MAX_TRIALS = 40
MARGIN = 0.1  # a trial keeps this share of the bracket away from its ends
LEAST_GROWTH, MOST_GROWTH = 1.1, 10.0  # of the step, while no bracket is known
BLIND_GROWTH = 4.0  # the growth when the cubic has no minimum ahead


class Point(NamedTuple):
    step: float
    value: float
    slope: float


def strong_wolfe(
    evaluate: Callable, line: Any, start: Point, step: float, c1: float, c2: float
) -> tuple[Point, Any, int]:
    """Search for an acceptable step, starting from `step`.

    `evaluate(line, step)` returns the value, the slope, and any data to keep. This returns the
    last trial (with a NaN step unless it was accepted), its data, and the number of trials.
    """
    # `best` is the lowest trial with sufficient decrease. It and `other` bracket a good step.
    best, other, trials = start, Point(np.inf, np.inf, np.inf), 0
    while True:
        value, slope, kept = evaluate(line, step)
        trial, previous, trials = Point(step, value, slope), best, trials + 1
        decreased = np.isfinite(value + slope) and value <= start.value + c1 * step * start.slope
        if decreased and abs(slope) <= -c2 * start.slope:
            return trial, kept, trials
        if not (decreased and value < best.value):
            other = trial
        else:
            has_turned = slope * (other.step - step) > 0
            best, other = trial, best if has_turned else other
        step = next_step(best, other, previous)
        if trials == MAX_TRIALS or step == best.step or step == other.step:
            return Point(np.nan, value, slope), kept, trials


def next_step(best: Point, other: Point, previous_best: Point) -> float:
    if np.isfinite(other.step):
        width = other.step - best.step
        share = np.divide(cubic_minimum(best, other) - best.step, width)
        # fmax turns the NaN that an overflowed trial gives into the shortest step allowed.
        return best.step + np.fmin(np.fmax(share, MARGIN), 1 - MARGIN) * width
    growth = np.divide(cubic_minimum(best, previous_best), best.step)
    return best.step * (min(max(growth, LEAST_GROWTH), MOST_GROWTH) if growth > 1 else BLIND_GROWTH)


def cubic_minimum(one: Point, two: Point) -> float:
    """Return the step that minimises the cubic fitted to both points, or NaN if there is none."""
    width = two.step - one.step
    bend = one.slope + two.slope - np.divide(3 * (two.value - one.value), width)
    root = np.copysign(np.sqrt(bend * bend - one.slope * two.slope), width)
    return two.step - width * (two.slope + root - bend) / (two.slope - one.slope + 2 * root)
