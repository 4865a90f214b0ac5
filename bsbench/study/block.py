"""The error and gradient of many small logistic networks, in one pass over the table.

All of them read the same unscaled table. A network's folds are weights on its rows, and its
feature scaling is folded into its first layer, so dropping a network copies no data.

The products are NumPy's, whose BLAS has kernels for small matrices: three times as fast as
torch's at these sizes. The logistic function is torch's, which makes one pass of it.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from bsbench.data.encoding import unit_range
from bsbench.data.folds import Fold
from bsbench.data.sources import Source
from bsbench.optim.line_search import Floats, Rows

CHUNK_ACTIVATIONS = 250_000  # networks go through in chunks that stay in the processor's cache


class Layer:
    """A chunk's [network, unit, pattern] arrays, seen by both NumPy and torch."""

    def __init__(self, activations: Tensor, deltas: Tensor) -> None:
        self.activations, self.deltas = activations.numpy(), deltas.numpy()
        self.squash = activations.sigmoid_
        # deltas *= activations · (1 − activations)
        backward = torch.ops.aten.sigmoid_backward.grad_input
        self.through_slope = partial(backward, deltas, activations, grad_input=deltas)


class Block:
    def __init__(self, source: Source, folds: Sequence[Fold], hidden: Sequence[int]) -> None:
        features, labels = source.arrays["features"], source.arrays["labels"]
        patterns = len(labels)
        self.widths = [features.shape[1], *hidden, source.classes]
        self.shapes = [(units, n) for inputs, units in pairwise(self.widths) for n in (inputs, 1)]
        self.edges = list(pairwise(accumulate((a * b for a, b in self.shapes), initial=0)))
        splits = list(folds[0])  # train comes first
        self.columns = [f"{split}_{score}" for score in ("loss", "accuracy") for split in splits]

        self.inputs = np.ascontiguousarray([*features.T, np.ones(patterns)])  # [feature, pattern]
        self.targets = np.eye(source.classes)[labels].T.copy()  # [class, pattern]
        self.label_places = labels * patterns + np.arange(patterns)
        scalings = np.array([unit_range(features[fold["train"]]) for fold in folds])
        self.scales, self.shifts = scalings[:, 0, None, :], scalings[:, 1, :, None]
        # Each pattern's share in a network's mean over a split.
        self.shares = np.zeros((len(folds), len(splits), patterns))
        for network, fold in enumerate(folds):
            for split, rows in enumerate(fold.values()):
                self.shares[network, split, rows] = 1 / len(rows)
        self.chunk = max(CHUNK_ACTIVATIONS // (patterns * sum(self.widths[1:])), 1)
        self.workspaces: dict[int, list[Layer]] = {}  # by the number of networks in a chunk
        # Every chunk reuses the same memory, which therefore stays in the cache.
        self.memory = [
            torch.empty((2, self.chunk, units, patterns), dtype=torch.float64)
            for units in self.widths[1:]
        ]

    def evaluate(self, networks: Rows, weights: Tensor) -> tuple[Floats, Tensor]:
        """Per network, the scores named in `columns` and the gradient of the first of them."""
        gradients = torch.empty_like(weights)
        scores = np.empty((len(networks), 2, self.shares.shape[1]))
        matrix, bias, *later = self._layers(weights.numpy())
        matrix_gradient, bias_gradient, *later_gradients = self._layers(gradients.numpy())
        scale, shift = self.scales[networks], self.shifts[networks]
        with np.errstate(all="ignore"):  # an overflow shows in the error
            first = np.empty((*matrix.shape[:2], len(self.inputs)))
            np.multiply(matrix, scale, out=first[:, :, :-1])
            np.add(bias, matrix @ shift, out=first[:, :, -1:])
            for start in range(0, len(networks), self.chunk):
                rows = slice(start, start + self.chunk)
                layers, outputs = [a[rows] for a in later], [a[rows] for a in later_gradients]
                scores[rows] = self._pass(networks[rows], first[rows], layers, outputs)
            bias_gradient[:] = first[:, :, -1:]
            np.multiply(first[:, :, :-1], scale, out=matrix_gradient)
            matrix_gradient += bias_gradient * shift.swapaxes(1, 2)
        scores[:, 0] /= self.widths[-1]
        return scores.reshape(len(networks), -1), gradients.mul_(2 / self.widths[-1])

    def _layers(self, flat: Floats) -> list[Floats]:
        """Views of [network, weight]: each layer's [network, unit, input] matrix, then its bias."""
        pieces = zip(self.edges, self.shapes, strict=True)
        return [flat[:, start:stop].reshape(-1, *shape) for (start, stop), shape in pieces]

    def _pass(
        self, networks: Rows, first: Floats, later: list[Floats], gradients: list[Floats]
    ) -> Floats:
        """Forward and backward for one chunk. The first layer is overwritten by its gradient."""
        count, shares = len(networks), self.shares[networks]
        if count not in self.workspaces:
            self.workspaces[count] = [Layer(*memory[:, :count]) for memory in self.memory]
        layers = self.workspaces[count]
        steps = list(zip(layers, layers[1:], later[::2], later[1::2], strict=False))

        np.matmul(first, self.inputs, out=layers[0].activations)
        for below, above, matrix, bias in steps:
            below.squash()
            np.matmul(matrix, below.activations, out=above.activations)
            above.activations += bias

        last, per_pattern = layers[-1], np.empty((count, 2, len(self.label_places)))
        of_label = last.activations.reshape(count, -1).take(self.label_places, axis=1)
        per_pattern[:, 1] = of_label == last.activations.max(1)
        last.squash()
        np.subtract(last.activations, self.targets, out=last.deltas)
        np.einsum("ncp,ncp->np", last.deltas, last.deltas, out=per_pattern[:, 0])

        last.deltas *= shares[:, :1]
        last.through_slope()
        for place, (below, above, matrix, _) in reversed(list(enumerate(steps))):
            np.matmul(above.deltas, below.activations.swapaxes(1, 2), out=gradients[2 * place])
            np.matmul(above.deltas, self.inputs[-1:].T, out=gradients[2 * place + 1])
            np.matmul(matrix.swapaxes(1, 2), above.deltas, out=below.deltas)
            below.through_slope()
        np.matmul(layers[0].deltas, self.inputs.T, out=first)
        return per_pattern @ shares.swapaxes(1, 2)
