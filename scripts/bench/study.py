"""A block of the UCI study against SciPy's conjugate gradient, on one core each."""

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
from bsbench.study.blocks import Blocks
from bsbench.tasks.tables import unit_range

from .timing import Comparison, Work, interleave, job_for

PROBLEMS = ("iris", "diabetes", "sonar", "yeast", "ecoli")
ROUNDS = 3


def study_rows() -> Iterator[Comparison]:
    rows = []
    for problem in PROBLEMS:
        config = job_for(f"dataset={problem}", "optimizer=pr+").config  # SciPy's rule too
        times = interleave([partial(_ours, config), partial(_scipy, config)], ROUNDS, warm_ups=0)
        rows.append(times)
        yield Comparison(f"UCI study, per network: {problem}", "SciPy's CG", *times)
    means = np.exp(np.log(rows).mean(0)).tolist()
    yield Comparison("UCI study, per network: geometric mean", "SciPy's CG", *means)


def _ours(config: Any) -> Work:
    prepare_process()
    torch.set_num_threads(1)

    def work(networks: int = config.dataset.block_size) -> int:
        list(Blocks(config, range(networks), {}).results())
        return networks

    work(1)  # loads the kernel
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
        for fold in study_folds(config, labels, range(config.dataset.block_size)):
            rows = fold.rows["train"]
            scale, shift = unit_range(features[rows])
            minimize(
                error_and_gradient,
                nguyen_widrow(widths, [fold.seed])[0],
                (widths, features[rows] * scale + shift, np.eye(source.classes)[labels[rows]]),
                method="CG",
                jac=True,
                callback=stop_at_goal,
                options=options | {"maxiter": config.trainer.epochs},
            )
        return config.dataset.block_size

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
