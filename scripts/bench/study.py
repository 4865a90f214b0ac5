"""A block of the UCI study against SciPy's conjugate gradient, on one core each."""

import statistics
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits

from bsbench.data.catalog import source_for
from bsbench.data.folds import study_folds
from bsbench.launch.devices import prepare_process
from bsbench.models.mlp import nguyen_widrow
from bsbench.study.block_training import train_block
from bsbench.tasks.tables import unit_range

from .timing import Comparison, Work, interleave, job_for

PROBLEMS = ("iris", "diabetes", "sonar", "yeast", "ecoli")


def study_rows() -> Iterator[Comparison]:
    per_network = []
    for problem in PROBLEMS:
        config: Any = job_for(f"dataset={problem}", "optimizer=pr+").config  # SciPy's rule too
        networks = config.dataset.block_size
        ours, theirs = interleave([partial(_ours, config), partial(_scipy, config)], 3, warm_ups=0)
        per_network.append((ours.seconds / networks, theirs.seconds / networks))
        yield Comparison(f"{problem}, per network", "SciPy CG", *per_network[-1], None)
        yield Comparison(
            f"{problem}, per evaluation", "SciPy CG", ours.per_unit, theirs.per_unit, None
        )
    mean, their_mean = map(statistics.geometric_mean, zip(*per_network, strict=True))
    yield Comparison("UCI study, per network (geometric mean)", "SciPy CG", mean, their_mean, 8)


def _ours(config: Any) -> Work:
    prepare_process()
    torch.set_num_threads(1)
    threadpool_limits(1)
    source, numbers = source_for(config), range(config.dataset.block_size)

    def work() -> int:
        trained = train_block(config, source, numbers)
        return sum(row["evaluations"] for row in trained.networks)

    return work


def _scipy(config: Any) -> Work:
    threadpool_limits(1)
    source = source_for(config)
    features, labels = source.arrays["features"], source.arrays["labels"]
    widths = [features.shape[1], *config.model.hidden, source.classes]
    options = {"c1": config.optimizer.c1, "c2": config.optimizer.c2, "gtol": 1e-9}

    def stop_at_goal(intermediate_result: Any) -> None:
        if intermediate_result.fun <= config.trainer.error_goal:
            raise StopIteration

    def work() -> int:
        evaluations = 0
        for fold in study_folds(config, labels, range(config.dataset.block_size)):
            rows = fold.rows["train"]
            scale, shift = unit_range(features[rows])
            evaluations += minimize(
                error_and_gradient,
                nguyen_widrow(widths, [fold.seed])[0],
                (widths, features[rows] * scale + shift, np.eye(source.classes)[labels[rows]]),
                method="CG",
                jac=True,
                callback=stop_at_goal,
                options=options | {"maxiter": config.trainer.epochs},
            ).nfev
        return evaluations

    return work


def error_and_gradient(
    flat: NDArray, widths: list[int], inputs: NDArray, targets: NDArray
) -> tuple[float, NDArray]:
    matrices, activations, start = [], [inputs], 0
    for fan_in, units in pairwise(widths):
        middle = start + units * fan_in
        matrices.append(flat[start:middle].reshape(units, fan_in))
        start = middle + units
        sums = activations[-1] @ matrices[-1].T + flat[middle:start]
        activations.append(1 / (1 + np.exp(-sums)))
    residuals = activations[-1] - targets
    delta = residuals * (2 / residuals.size)
    parts: list[NDArray] = []
    for layer in reversed(range(len(matrices))):
        delta = delta * activations[layer + 1] * (1 - activations[layer + 1])
        parts[:0] = (delta.T @ activations[layer]).ravel(), delta.sum(0)
        if layer:
            delta = delta @ matrices[layer]
    return float(np.mean(residuals * residuals)), np.concatenate(parts)
