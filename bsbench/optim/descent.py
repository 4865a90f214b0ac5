"""Nonlinear conjugate gradient on a batch of independent problems, an iteration at a time.

`ConjugateGradient` is a batch of one, and a cross-validation study a batch of many networks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.linalg import vecdot as dot

from bsbench.optim.beta_rules import RULES, LastStep
from bsbench.optim.line_search import Floats, Rows, Search, strong_wolfe

STATIONARY_NORM = 1e-9

# Given problems and a row of weights for each: their values and gradients.
Objective = Callable[[Rows, Tensor], tuple[Floats, Tensor]]


class Method(NamedTuple):
    rule: str
    c1: float
    c2: float
    descent_weight: float


class Descent(NamedTuple):
    """Where each problem stands, and where it goes next. Tensors are [problem, weight]."""

    weights: Tensor
    gradients: Tensor
    directions: Tensor
    values: Floats
    slopes: Floats  # gᵀd
    distances: Floats  # how far the last step moved the weights; the next trial goes as far
    restarted: NDArray[np.bool_]  # the rule pointed uphill, so the direction is −g

    def select(self, rows: Rows) -> "Descent":
        index = torch.from_numpy(rows).to(self.weights.device)
        fields: list[Any] = [tensor.index_select(0, index) for tensor in self[:3]]
        return Descent(*fields, *(numbers[rows] for numbers in self[3:]))

    def gradient_norms(self) -> Floats:
        return on_host(torch.linalg.vector_norm(self.gradients, dim=1))


def begin(weights: Tensor, values: Floats, gradients: Tensor) -> Descent:
    slopes, count = -on_host(dot(gradients, gradients)), len(values)
    return Descent(
        weights, gradients, -gradients, values, slopes, np.ones(count), np.zeros(count, bool)
    )


def iterate(
    objective: Objective, old: Descent, method: Method
) -> tuple[Descent, Search, NDArray[np.bool_]]:
    """One iteration, and which problems restarted in it. Where it fails, nothing moves."""
    new, search = _attempt(objective, old, method)
    restarted, failed = old.restarted.copy(), np.flatnonzero(np.isnan(search.steps))
    # A direction can descend too gently for rounding to show it. Only −g has the last word.
    retry = np.array([row for row in failed if not old.directions[row].equal(-old.gradients[row])])
    if len(retry):
        steepest = new.select(retry)._replace(distances=old.distances[retry])
        again, second = _attempt(lambda rows, w: objective(retry[rows], w), steepest, method)
        second.evaluations[:] += search.evaluations[retry]
        fields: list[Any] = [*new, *search]
        for field, part in zip(fields, [*again, *second], strict=True):
            field[retry] = part
        restarted[retry] = True
    return new, search, restarted


def _attempt(objective: Objective, old: Descent, method: Method) -> tuple[Descent, Search]:
    """Search along each direction, then choose the next: −g, where the search has failed."""
    weights, gradients = old.weights, old.gradients

    def along_line(rows: Rows, steps: Floats) -> tuple[Floats, Floats]:
        nonlocal weights, gradients
        if len(rows) == len(old.values):  # the usual case needs no gather and no scatter
            weights = torch.addcmul(old.weights, _like(steps, weights)[:, None], old.directions)
            values, gradients = objective(rows, weights)
            return values, on_host(dot(gradients, old.directions))
        index = torch.from_numpy(rows).to(weights.device)
        directions = old.directions.index_select(0, index)
        trial = old.weights.index_select(0, index)
        trial.addcmul_(_like(steps, trial)[:, None], directions)
        values, trial_gradients = objective(rows, trial)
        weights.index_copy_(0, index, trial)
        gradients.index_copy_(0, index, trial_gradients)
        return values, on_host(dot(trial_gradients, directions))

    lengths = on_host(torch.linalg.vector_norm(old.directions, dim=1))
    search = strong_wolfe(
        along_line, old.values, old.slopes, old.distances / lengths, method.c1, method.c2
    )
    if len(failed := np.flatnonzero(np.isnan(search.steps))):
        weights[failed], gradients[failed] = old.weights[failed], old.gradients[failed]

    steps, fall = _like(search.steps, weights), _like(old.values - search.values, weights)
    last = LastStep(gradients, old.gradients, old.directions, steps, fall, method.descent_weight)
    directions = (RULES[method.rule](last)[:, None] * old.directions).sub_(gradients)
    slopes = on_host(dot(gradients, directions))
    restarted = ~(np.isfinite(slopes) & (slopes < 0))
    if len(uphill := np.flatnonzero(restarted)):
        directions[uphill] = -gradients[uphill]
        slopes[uphill] = -on_host(dot(gradients[uphill], gradients[uphill]))
    distances = search.steps * lengths
    new = Descent(weights, gradients, directions, search.values, slopes, distances, restarted)
    return new, search


def on_host(numbers: Tensor) -> Floats:
    return numbers.cpu().double().numpy()


def _like(numbers: Floats, tensor: Tensor) -> Tensor:
    return torch.from_numpy(numbers).to(tensor.device, tensor.dtype)
