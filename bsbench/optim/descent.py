"""Compute one iteration of nonlinear conjugate gradient.

`ConjugateGradient` runs this code as it is, and a study has Numba compile it. So it keeps to plain
functions and tuples, and `objective(problem, weights)` gives a value and a gradient.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bsbench.optim.beta_rules import RULES, LastStep
from bsbench.optim.line_search import Point, strong_wolfe
from bsbench.optim.vectors import Vector, along, dot, norm

STATIONARY_NORM = 1e-9


class Method(NamedTuple):
    rule: str
    c1: float
    c2: float
    descent_weight: float


class Descent(NamedTuple):
    """A descent holds the current point and the direction of the next line search."""

    weights: Vector
    gradient: Vector
    direction: Vector
    value: float
    slope: float  # gᵀd
    distance: float  # how far the last step moved the weights; the next trial goes as far
    restarted: bool  # the rule pointed uphill, so the direction is −g


class Iteration(NamedTuple):
    descent: Descent
    step: float  # NaN if no step was acceptable, and then the weights have not moved
    evaluations: int
    restarted: bool


def steepest(
    weights: Vector, value: float, gradient: Vector, distance: float = 1.0, restarted: bool = False
) -> Descent:
    slope = -float(dot(gradient, gradient))
    return Descent(weights, gradient, -gradient, value, slope, distance, restarted)


def iterate(objective: Callable, problem: Any, old: Descent, method: Method) -> Iteration:
    first = attempt(objective, problem, old, method)
    if not np.isnan(first.step) or (old.direction == -old.gradient).all():
        return first
    # Rounding can hide a gentle descent, so give up only if the search fails along −g too.
    downhill = steepest(old.weights, old.value, old.gradient, old.distance, True)
    second = attempt(objective, problem, downhill, method)
    return Iteration(second.descent, second.step, first.evaluations + second.evaluations, True)


def attempt(objective: Callable, problem: Any, old: Descent, method: Method) -> Iteration:
    """Search along the direction, and then choose the next one."""
    length, start = norm(old.direction), Point(0.0, old.value, old.slope)
    line, first_step = (objective, problem, old), np.divide(old.distance, length)
    found, kept, trials = strong_wolfe(on_line, line, start, first_step, method.c1, method.c2)
    if np.isnan(found.step):
        return Iteration(old, np.nan, trials, old.restarted)

    (weights, gradient), distance, fall = kept, found.step * length, old.value - found.value
    last = LastStep(gradient, old.gradient, old.direction, found.step, fall, method.descent_weight)
    direction = beta(method.rule, last) * old.direction - gradient
    slope = float(dot(gradient, direction))
    if np.isfinite(slope) and slope < 0:
        new = Descent(weights, gradient, direction, found.value, slope, distance, False)
    else:
        new = steepest(weights, found.value, gradient, distance, True)
    return Iteration(new, found.step, trials, old.restarted)


def on_line(line: tuple[Callable, Any, Descent], step: float) -> tuple[float, float, Any]:
    objective, problem, old = line
    weights = along(old.weights, step, old.direction)
    value, gradient = objective(problem, weights)
    return value, float(dot(gradient, old.direction)), (weights, gradient)


def beta(rule: str, step: LastStep) -> Any:
    return RULES[rule](step)
