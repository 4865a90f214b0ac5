"""The error and gradient of many small logistic networks, in one pass over the table.

All of them read the same unscaled table. A network's folds are weights on its rows, and its
feature scaling is folded into its first layer, so dropping a network copies no data.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from bsbench.data.encoding import unit_range
from bsbench.data.folds import Fold
from bsbench.data.sources import Source
from bsbench.optim.line_search import Floats, Rows

CHUNK_ACTIVATIONS = 160_000  # networks go through in chunks that stay in a CPU's cache

times_sigmoid_slope = torch.ops.aten.sigmoid_backward.grad_input  # (d, a) to d·a·(1 − a)


class Block:
    def __init__(
        self, source: Source, folds: Sequence[Fold], hidden: Sequence[int], device: torch.device
    ) -> None:
        features, labels = source.arrays["features"], source.arrays["labels"]
        patterns = len(labels)
        self.widths = [features.shape[1], *hidden, source.classes]
        self.splits = list(folds[0])  # train comes first
        self.columns = [f"{s}_{score}" for score in ("loss", "accuracy") for s in self.splits]

        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(array)).to(device)

        self.inputs = tensor(np.vstack([features.T, np.ones(patterns)]))  # [feature + 1, pattern]
        self.targets = tensor(np.eye(source.classes)[labels].T)  # [class, pattern]
        self.label_places = tensor(labels * patterns + np.arange(patterns))
        scalings = tensor(np.array([unit_range(features[fold["train"]]) for fold in folds]))
        self.scalings = scalings[:, :, None]  # [network, scale or shift, 1, feature]
        shares = np.zeros((len(folds), len(self.splits), patterns))
        for network, fold in enumerate(folds):
            for split, rows in enumerate(fold.values()):
                shares[network, split, rows] = 1 / len(rows)
        self.shares = tensor(shares)  # of each pattern in a network's mean over a split
        per_network = patterns * sum(self.widths[1:])
        self.chunk = max(CHUNK_ACTIVATIONS // per_network, 1) if device.type == "cpu" else 4096

    def layers(self, flat: Tensor) -> list[Tensor]:
        """Views of [network, weight]: each layer's [network, unit, input] matrix, then its bias."""
        shapes = [(units, n) for inputs, units in pairwise(self.widths) for n in (inputs, 1)]
        pieces = flat.split([units * n for units, n in shapes], dim=1)
        return [piece.unflatten(1, shape) for piece, shape in zip(pieces, shapes, strict=True)]

    def evaluate(self, networks: Rows, weights: Tensor) -> tuple[Floats, Tensor]:
        """Per network, the scores named in `columns` and the gradient of the first of them."""
        index = torch.from_numpy(networks).to(weights.device)
        scale, shift = self.scalings.index_select(0, index).unbind(1)
        matrix, bias, *later = self.layers(weights)
        first = torch.cat([matrix * scale, bias + (matrix * shift).sum(2, keepdim=True)], dim=2)

        chunks = zip(*(tensor.split(self.chunk) for tensor in (index, first, *later)), strict=True)
        results = [self._pass(*chunk) for chunk in chunks]
        scores, first, *later = results[0] if len(results) == 1 else _joined(results)

        bias = first[:, :, -1:]
        matrix = torch.addcmul(bias * shift, first[:, :, :-1], scale)
        gradients = torch.cat([part.flatten(1) for part in (matrix, bias, *later)], dim=1)
        means = scores.cpu().numpy()
        means[:, 0] /= self.widths[-1]
        return means.reshape(len(networks), -1), gradients.mul_(2 / self.widths[-1])

    def _pass(self, index: Tensor, first: Tensor, *later: Tensor) -> list[Tensor]:
        """Forward and backward for one chunk. Activations are [network, unit, pattern]."""
        matrices, biases = later[::2], later[1::2]
        sums, activations = first @ self.inputs, []
        for matrix, bias in zip(matrices, biases, strict=True):
            activations.append(sums.sigmoid_())
            sums = torch.bmm(matrix, sums).add_(bias)

        per_pattern = sums.new_empty((len(index), 2, sums.shape[2]))
        errors, correct = per_pattern.unbind(1)
        torch.eq(sums.flatten(1).index_select(1, self.label_places), sums.amax(1), out=correct)
        outputs = sums.sigmoid_()
        delta = outputs - self.targets
        torch.sum(delta * delta, 1, out=errors)
        shares = self.shares.index_select(0, index)
        scores = torch.bmm(per_pattern, shares.mT)

        times_sigmoid_slope(delta.mul_(shares[:, :1]), outputs, grad_input=delta)
        gradients: list[Tensor] = []
        for matrix, activation in zip(matrices[::-1], activations[::-1], strict=True):
            gradients[:0] = torch.bmm(delta, activation.mT), delta.sum(2)
            delta = torch.bmm(matrix.mT, delta)
            times_sigmoid_slope(delta, activation, grad_input=delta)
        return [scores, delta @ self.inputs.T, *gradients]


def _joined(results: list[list[Tensor]]) -> list[Tensor]:
    return [torch.cat(parts) for parts in zip(*results, strict=True)]
