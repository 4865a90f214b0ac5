"""Each network's folds and starting weights, which depend on the seed, simulation and fold."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bsbench.config.schema import Config, TableData
from bsbench.data.folds import Fold, stratified_folds
from bsbench.seeds import derive_seed


class Member(NamedTuple):
    """One network of a study."""

    simulation: int
    fold: int
    rows: Fold
    seed: int


def members(config: Config, labels: NDArray, numbers: range) -> Iterator[Member]:
    """Networks are numbered simulation by simulation."""
    assert isinstance(config.dataset, TableData)
    for number in numbers:
        simulation, fold = divmod(number, config.dataset.folds)
        if fold == 0 or number == numbers.start:
            folds = stratified_folds(labels, config.dataset, config.seed, simulation)
        seed = derive_seed(config.seed, "network", simulation, fold)
        yield Member(simulation, fold, folds[fold], seed)


def nguyen_widrow(widths: Sequence[int], seeds: Sequence[int]) -> NDArray[np.float64]:
    """[network, weight], in the order of a torch MLP's parameters: each matrix, then its bias.

    Each unit's weights point in a random direction, at a length of 0.7 · units^(1/inputs), and
    its bias is uniform within that length. That spreads the units' active regions over [−1, 1].
    """
    size = sum((inputs + 1) * units for inputs, units in pairwise(widths))
    weights = np.stack([np.random.default_rng(seed).random(size) for seed in seeds]) * 2 - 1
    start = 0
    for inputs, units in pairwise(widths):
        length, biases_start = 0.7 * units ** (1 / inputs), start + units * inputs
        matrices = weights[:, start:biases_start].reshape(-1, units, inputs)
        matrices = matrices * (length / np.linalg.norm(matrices, axis=2, keepdims=True))
        weights[:, start:biases_start] = matrices.reshape(len(seeds), -1)
        start = biases_start + units
        weights[:, biases_start:start] *= length
    return weights
