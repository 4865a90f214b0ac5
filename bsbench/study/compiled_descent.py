"""Compile the conjugate gradient of `bsbench.optim` together with the kernel."""

import hashlib
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload, register_jitable
from numpy.typing import NDArray

from bsbench.optim import beta_rules, descent, line_search, vectors
from bsbench.optim.descent import Descent, Method
from bsbench.study import kernel

SHARED = (beta_rules, line_search, descent)
compiled = register_jitable(error_model="numpy")
# The columns of `Descents.numbers`.
VALUE, SLOPE, DISTANCE, RESTARTED, STEP, EVALUATIONS, DID_RESTART, NORM, LOSS, ACCURACY = range(10)


class Descents(NamedTuple):
    """Each row holds one network's `Descent` and the outcome of its last iteration."""

    weights: NDArray
    gradients: NDArray
    directions: NDArray
    numbers: NDArray


@overload(vectors.dot, jit_options={"fastmath": {"contract", "reassoc"}})
def _dot(one, other):  # type: ignore[no-untyped-def]
    def implementation(one, other):  # type: ignore[no-untyped-def]
        total = 0.0
        for index in range(len(one)):
            total += one[index] * other[index]
        return total

    return implementation


@overload(vectors.norm)
def _norm(vector):  # type: ignore[no-untyped-def]
    return lambda vector: np.sqrt(vectors.dot(vector, vector))


@overload(vectors.along)
def _along(start, length, direction):  # type: ignore[no-untyped-def]
    return lambda start, length, direction: start + length * direction


@overload(descent.beta)
def _beta(rule, step):  # type: ignore[no-untyped-def]
    def with_rule(others: Callable, name: str) -> Callable:
        own = beta_rules.RULES[name]
        return compiled(lambda rule, step: own(step) if rule == name else others(rule, step))

    choose = reduce(with_rule, beta_rules.RULES, compiled(lambda rule, step: np.nan))
    return lambda rule, step: choose(rule, step)


def _functions_of(module: ModuleType) -> list[Callable]:
    own = [f for f in vars(module).values() if getattr(f, "__module__", "") == module.__name__]
    return [f for f in own if not isinstance(f, type) and f is not descent.beta]


for _module in SHARED:
    for _function in _functions_of(_module):
        compiled(_function)


@compiled
def _objective(problem: Any, weights: NDArray) -> tuple[float, NDArray]:
    network, inputs, targets, scratch, decay, scores = problem
    gradient = np.empty_like(weights)
    loss, hits = kernel.sums(network, inputs, targets, weights, gradient, scratch)
    scores[0], scores[1] = loss / len(targets), hits / len(targets)
    if decay:
        return scores[0] + decay / 2 * vectors.dot(weights, weights), gradient + decay * weights
    return scores[0], gradient


def _cached_for(sources: str) -> Callable:
    """Build `iterate_all` with `sources` in its closure, since Numba's cache ignores callees."""

    @kernel.exact
    def iterate_all(
        network: kernel.Network,
        data: kernel.Patterns,
        which: NDArray,
        state: Descents,
        rule: str,  # Numba is slow to work out the type of a tuple that holds text
        constants: tuple[float, float, float],
        decay: float,
        is_first: bool,
    ) -> str:
        """Run one iteration of each network in place. With `is_first`, only evaluate the start."""
        scratch, scores = kernel.new_scratch(network, state.weights), np.empty(2)
        method = Method(rule, *constants)
        for row, number in enumerate(which):
            targets, own = data.targets[number, : data.counts[number]], state.numbers[row]
            problem = network, data.inputs[number], targets, scratch, decay, scores
            weights, gradient, direction = (
                state.weights[row],
                state.gradients[row],
                state.directions[row],
            )
            if is_first:
                value, start_gradient = _objective(problem, weights)
                new = descent.steepest(weights, value, start_gradient, 1.0, False)
                done = descent.Iteration(new, 0.0, 1, False)
            else:
                old = Descent(weights, gradient, direction, own[0], own[1], own[2], own[3] > 0)
                done = descent.iterate(_objective, problem, old, method)
            new = done.descent
            for index in range(len(weights)):
                weights[index], gradient[index] = new.weights[index], new.gradient[index]
                direction[index] = new.direction[index]
            own[VALUE], own[SLOPE], own[DISTANCE] = new.value, new.slope, new.distance
            own[RESTARTED], own[NORM] = new.restarted, vectors.norm(gradient)
            own[STEP], own[EVALUATIONS], own[DID_RESTART] = (
                done.step,
                done.evaluations,
                done.restarted,
            )
            if not np.isnan(done.step):
                own[LOSS], own[ACCURACY] = scores[0], scores[1]
        return sources

    return iterate_all


_SOURCES = b"".join(Path(str(module.__file__)).read_bytes() for module in (*SHARED, kernel))
iterate_all = _cached_for(hashlib.sha256(_SOURCES).hexdigest())
