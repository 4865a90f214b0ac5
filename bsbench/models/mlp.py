"""Build and initialise a fully connected network."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from torch import nn

ACTIVATIONS = {"relu": nn.ReLU, "logistic": nn.Sigmoid}


def mlp(features: int, classes: int, hidden: Sequence[int], activation: str) -> nn.Module:
    widths = [features, *hidden]
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), ACTIVATIONS[activation]()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], classes))


def nguyen_widrow(widths: Sequence[int], seeds: Sequence[int]) -> NDArray[np.float64]:
    """Return Nguyen-Widrow initial weights, a row per seed, in the order of an MLP's parameters.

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
