"""A block holds many small MLPs, each with its own fold, as the rows of one weight matrix."""

import time
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bsbench.config.schema import CgConfig, Config, Mlp
from bsbench.data.folds import Fold
from bsbench.models.mlp import mlp, nguyen_widrow
from bsbench.seeds import CPU, derive_seed, seed_all
from bsbench.study import kernel
from bsbench.tasks.tables import TableTask, row_order

Floats = NDArray[np.float64]
Rows = NDArray[np.intp]  # indices of networks in a block


class Block:
    """A block pads its networks to one width: a fold that lacks a category has zeros there."""

    def __init__(self, config: Config, folds: Sequence[Fold], shuffles: bool) -> None:
        assert isinstance(config.model, Mlp)
        self.model, self.folds = config.model, folds
        self.tasks = [TableTask(config, CPU, fold.rows) for fold in folds]
        first = self.tasks[0]
        self.own_inputs = [task.input_shape[0] for task in self.tasks]
        self.widths = [max(self.own_inputs), *self.model.hidden, first.outputs]
        # A line search in float32 soon fails because of rounding errors.
        needs_double = first.is_uci or isinstance(config.optimizer, CgConfig)
        self.dtype = np.float64 if needs_double else np.float32
        loss = kernel.SQUARED_LOGISTIC if first.is_uci else kernel.CROSS_ENTROPY
        loss = kernel.SQUARED if first.target is not None else loss
        self.network = kernel.Network(np.array(self.widths), self.model.activation == "relu", loss)
        self.units = np.array([task.target.deviation if task.target else 0 for task in self.tasks])

        splits = list(folds[0].rows)  # train comes first
        self.columns = [f"{split}_{s}" for s in ("loss", first.metric.name) for split in splits]
        scored = splits if not shuffles or config.trainer.error_goal else splits[1:]
        self.packed = {split: self._patterns(split, packs=True) for split in scored}
        self.plain = self._patterns("train", packs=False) if shuffles else None
        self.seconds = 0.0  # spent on gradients

    def first_weights(self) -> Tensor:
        """Return initial weights as [network, weight], the same as each would get if run alone."""
        if self.tasks[0].is_uci:
            return torch.from_numpy(nguyen_widrow(self.widths, [fold.seed for fold in self.folds]))
        weights = torch.zeros(len(self.folds), sum((a + 1) * b for a, b in pairwise(self.widths)))
        for network, (task, fold) in enumerate(zip(self.tasks, self.folds, strict=True)):
            seed_all(derive_seed(fold.seed, "weights"))
            own = nn.utils.parameters_to_vector(task.model(fold.seed).parameters())
            weights[network, self._weight_mask(network, weights.shape[1])] = own.detach()
        return weights.double() if self.dtype is np.float64 else weights

    def state_dict(self, network: int, weights: NDArray) -> dict[str, Tensor]:
        own = torch.tensor(weights)[self._weight_mask(network, len(weights))]
        own = own if self.tasks[0].is_uci else own.float()
        sizes = self.own_inputs[network], self.widths[-1], self.model.hidden
        model = mlp(*sizes, self.model.activation).to(own.dtype)
        nn.utils.vector_to_parameters(own, model.parameters())
        return dict(model.state_dict())

    def evaluate(self, networks: Rows, weights: Tensor) -> tuple[Floats, Tensor]:
        """Return each network's loss and metric on all its training rows, and the gradients."""
        started, gradients = time.thread_time(), torch.empty_like(weights)
        scores = kernel.whole_splits(
            self.network, self.packed["train"], networks, weights.numpy(), gradients.numpy()
        )
        self.seconds += time.thread_time() - started
        return self.with_metric(networks, scores), gradients

    def score(self, split: str, networks: Rows, weights: Tensor) -> Floats:
        values = weights.numpy()
        scores = kernel.whole_splits(self.network, self.packed[split], networks, values, values[:0])
        return self.with_metric(networks, scores)

    def with_metric(self, networks: Rows, scores: Floats) -> Floats:
        """For regression, replace the kernel's second score, the accuracy, by the RMSE."""
        if self.network.loss == kernel.SQUARED:
            scores[:, 1] = np.sqrt(scores[:, 0]) * self.units[networks]
        return scores

    def orders(self, networks: Rows, batch_size: int, epoch: int) -> NDArray:
        """Return each network's shuffled training rows, in the order it would get if run alone."""
        assert self.plain is not None
        orders = np.zeros((len(networks), self.plain.targets.shape[1]), np.int64)
        for order, network in zip(orders, networks, strict=True):
            size, seed = self.plain.counts[network], self.folds[network].seed
            order[:size] = row_order(size, batch_size, derive_seed(seed, "epoch", epoch)).numpy()
        return orders

    def _patterns(self, split: str, packs: bool) -> kernel.Patterns:
        counts, width = np.array([len(fold.rows[split]) for fold in self.folds]), self.widths[0]
        inputs = np.zeros((len(counts), counts.max() * width), self.dtype)
        targets = np.zeros((len(counts), counts.max()), self.dtype)
        for network, task in enumerate(self.tasks):
            rows, targets[network, : counts[network]] = task.encoded(split)
            if rows.shape[1] < width:
                rows = np.pad(rows, [(0, 0), (0, width - rows.shape[1])])
            if packs:
                kernel.pack(rows, np.arange(len(rows)), inputs[network])
            else:
                inputs[network, : rows.size] = rows.ravel()
        return kernel.Patterns(inputs, targets, counts)

    def _weight_mask(self, network: int, size: int) -> Tensor:
        is_own = torch.ones(size, dtype=torch.bool)
        inputs, units = self.widths[:2]
        is_own[: units * inputs].view(units, inputs)[:, self.own_inputs[network] :] = False
        return is_own
