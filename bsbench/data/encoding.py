"""One fold of a table as tensors. Everything is fitted on the fold's training rows alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bsbench.config.schema import TableData, UciData
from bsbench.data.batches import Batch, Shard, Split, carve_rows
from bsbench.data.folds import Fold
from bsbench.data.sources import Source
from bsbench.data.splits import Dataset, summed_cross_entropy

EVALUATION_BATCH = 4096


@dataclass(frozen=True)
class TableSplit:
    features: Tensor
    labels: Tensor

    @property
    def targets(self) -> int:
        return len(self.labels)

    def carve(self, count: int) -> tuple[Split, Split]:
        rest, taken = (
            TableSplit(self.features[rows], self.labels[rows])
            for rows in carve_rows(self.targets, count)
        )
        return rest, taken

    def batch_count(self, batch_size: int) -> int:
        return math.ceil(self.targets / batch_size)

    def batches(self, batch_size: int, shard: Shard, seed: int | None = None) -> Iterator[Batch]:
        order = torch.arange(self.targets)
        if seed is not None and batch_size < self.targets:
            order = torch.randperm(self.targets, generator=torch.Generator().manual_seed(seed))
        for rows in order.to(self.labels.device).split(batch_size):
            mine = rows[shard.of(0, len(rows))]
            yield Batch(self.features.index_select(0, mine), self.labels[mine], len(rows))


def summed_squared_error(logits: Tensor, targets: Tensor) -> Tensor:
    """Of logistic outputs against one-hot targets: summed over rows, averaged over outputs."""
    wanted = torch.nn.functional.one_hot(targets, logits.shape[1])
    return (logits.sigmoid() - wanted).square().mean(1).sum()


def unit_range(training_rows: NDArray) -> tuple[NDArray, NDArray]:
    """The scale and shift that map each column to [−1, 1], and a constant one to 0."""
    low, high = training_rows.min(0), training_rows.max(0)
    scale = np.divide(2, high - low, out=np.zeros_like(low), where=high > low)
    return scale, -scale * (low + high) / 2


def standardise(features: NDArray, is_numeric: NDArray, training_rows: NDArray) -> NDArray:
    """Numbers get mean 0 and deviation 1, and categories go one-hot.

    A missing number becomes the mean and a missing category the commonest. A category that no
    training row has is all zeros.
    """
    columns = []
    for values, numeric in zip(features.T, is_numeric, strict=True):
        known = values[training_rows]
        known = known[~np.isnan(known)]
        if not len(known) or (numeric and known.min() == known.max()):
            columns.append(np.zeros((len(values), 1), np.float32))
        elif numeric:
            scaled = np.nan_to_num((values - known.mean()) / known.std())
            columns.append(scaled.astype(np.float32)[:, None])
        else:
            categories, counts = np.unique(known, return_counts=True)
            filled = np.nan_to_num(values, nan=categories[counts.argmax()])
            columns.append(filled[:, None] == categories)
    return np.concatenate(columns, axis=1, dtype=np.float32)


def fold_dataset(source: Source, fold: Fold, config: TableData, device: torch.device) -> Dataset:
    features, labels = source.arrays["features"], source.arrays["labels"]
    if isinstance(config, UciData):
        scale, shift = unit_range(features[fold["train"]])
        encoded = {name: features[rows] * scale + shift for name, rows in fold.items()}
    else:
        whole = standardise(features, source.arrays["is_numeric"], fold["train"])
        encoded = {name: whole[rows] for name, rows in fold.items()}
    splits = {
        name: TableSplit(
            torch.from_numpy(encoded[name]).to(device), torch.from_numpy(labels[rows]).to(device)
        )
        for name, rows in fold.items()
    }
    sizes = {name: len(rows) for name, rows in fold.items()}
    loss = summed_squared_error if isinstance(config, UciData) else summed_cross_entropy
    shape = encoded["train"].shape[1:]
    return Dataset(splits, shape, source.classes, "accuracy", EVALUATION_BATCH, sizes, loss)
