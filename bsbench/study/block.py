"""The error and gradient of many small logistic networks, in one pass over the table.

All of them read the same unscaled table. A network's folds are weights on its rows, and its
feature scaling is folded into its first layer, so dropping a network copies no data.

The products are NumPy's, whose BLAS has kernels for small matrices: three times as fast as
torch's at these sizes. The logistic function is torch's, which makes one pass of it.
"""

import time
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor, from_numpy

from bsbench.data.folds import Fold
from bsbench.data.sources import Source
from bsbench.optim.line_search import Floats, Rows
from bsbench.tasks.tables import unit_range

CHUNK_ACTIVATIONS = 250_000  # networks go through in chunks that stay in the processor's cache


class Block:
    def __init__(self, source: Source, folds: Sequence[Fold], hidden: Sequence[int]) -> None:
        features, labels = source.arrays["features"], source.arrays["labels"]
        patterns = len(labels)
        self.widths = [features.shape[1], *hidden, source.classes]
        self.shapes = [(units, n) for inputs, units in pairwise(self.widths) for n in (inputs, 1)]
        self.edges = list(pairwise(accumulate((a * b for a, b in self.shapes), initial=0)))
        splits = list(folds[0].rows)  # train comes first
        self.columns = [f"{split}_{score}" for score in ("loss", "accuracy") for split in splits]

        self.inputs = np.ascontiguousarray([*features.T, np.ones(patterns)])  # [feature, pattern]
        self.targets = np.eye(source.classes)[labels].T.copy()  # [class, pattern]
        self.label_places = labels * patterns + np.arange(patterns)
        scalings = np.array([unit_range(features[fold.rows["train"]]) for fold in folds])
        self.scales, self.shifts = scalings[:, 0, None, :], scalings[:, 1, :, None]
        # Each pattern's share in a network's mean over a split.
        self.shares = np.zeros((len(folds), len(splits), patterns))
        for network, fold in enumerate(folds):
            for split, rows in enumerate(fold.rows.values()):
                self.shares[network, split, rows] = 1 / len(rows)
        self.chunk = max(CHUNK_ACTIVATIONS // (patterns * sum(self.widths[1:])), 1)
        self.seconds = 0.0  # spent in `evaluate`

    def evaluate(self, networks: Rows, weights: Tensor) -> tuple[Floats, Tensor]:
        """Per network, the scores named in `columns` and the gradient of the first of them."""
        started, gradients = time.thread_time(), torch.empty_like(weights)
        scores = np.empty((len(networks), 2, self.shares.shape[1]))
        layers, layer_gradients = self._layers(weights.numpy()), self._layers(gradients.numpy())
        with np.errstate(all="ignore"):  # an overflow shows in the error
            for start in range(0, len(networks), self.chunk):
                rows = slice(start, start + self.chunk)
                scores[rows] = self._pass(
                    networks[rows], [a[rows] for a in layers], [a[rows] for a in layer_gradients]
                )
        scores[:, 0] /= self.widths[-1]
        gradients.mul_(2 / self.widths[-1])
        self.seconds += time.thread_time() - started
        return scores.reshape(len(networks), -1), gradients

    def _layers(self, flat: Floats) -> list[Floats]:
        """Views of [network, weight]: each layer's [network, unit, input] matrix, then its bias."""
        pieces = zip(self.edges, self.shapes, strict=True)
        return [flat[:, start:stop].reshape(-1, *shape) for (start, stop), shape in pieces]

    def _pass(self, networks: Rows, layers: list[Floats], gradients: list[Floats]) -> Floats:
        """Forward and backward for one chunk. Activations are [network, unit, pattern]."""
        scale, shift, shares = self.scales[networks], self.shifts[networks], self.shares[networks]
        first = np.concatenate([layers[0] * scale, layers[1] + layers[0] @ shift], axis=2)
        sums, activations = first @ self.inputs, []
        for matrix, bias in zip(layers[2::2], layers[3::2], strict=True):
            activations.append(_squash(sums))
            sums = matrix @ sums
            sums += bias

        per_pattern = np.empty((len(networks), 2, sums.shape[2]))
        of_label = sums.reshape(len(networks), -1).take(self.label_places, axis=1)
        per_pattern[:, 1] = of_label == sums.max(1)
        delta = _squash(sums) - self.targets
        np.einsum("ncp,ncp->np", delta, delta, out=per_pattern[:, 0])

        delta *= shares[:, :1]
        _through_slope(delta, sums)
        for place in range(len(layers) - 2, 0, -2):
            activation = activations.pop()
            np.matmul(delta, activation.swapaxes(1, 2), out=gradients[place])
            np.matmul(delta, self.inputs[-1:].T, out=gradients[place + 1])
            delta = layers[place].swapaxes(1, 2) @ delta
            _through_slope(delta, activation)
        first = delta @ self.inputs.T
        gradients[1][:] = first[:, :, -1:]
        np.add(first[:, :, :-1] * scale, gradients[1] * shift.swapaxes(1, 2), out=gradients[0])
        return per_pattern @ shares.swapaxes(1, 2)


def _squash(sums: Floats) -> Floats:
    from_numpy(sums).sigmoid_()
    return sums


def _through_slope(delta: Floats, activation: Floats) -> None:
    """delta *= activation · (1 − activation)"""
    changed = from_numpy(delta)
    torch.ops.aten.sigmoid_backward.grad_input(changed, from_numpy(activation), grad_input=changed)
