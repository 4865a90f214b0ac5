"""This task trains on one fold of a table. Preprocessing is fitted to its training rows alone."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bsbench.config.schema import Config, Mlp, TableData, UciData
from bsbench.data.folds import Rows, given_split, stratified_folds
from bsbench.models.mlp import nguyen_widrow
from bsbench.runs.folder import Metric
from bsbench.tasks.base import (
    ACCURACY,
    ArrayTask,
    Batch,
    Model,
    Shard,
    Split,
    Sums,
    carve_rows,
    classification_sums,
)
lazy from bsbench.data.table_columns import twin_name


@dataclass(frozen=True)
class TableSplit:
    features: Tensor
    labels: Tensor

    @property
    def size(self) -> int:
        return len(self.labels)

    def carve(self, count: int) -> tuple[Split, Split]:
        rest, taken = (
            TableSplit(self.features[rows], self.labels[rows])
            for rows in carve_rows(self.size, count)
        )
        return rest, taken

    def batch_count(self, batch_size: int) -> int:
        return math.ceil(self.size / batch_size)

    def batches(
        self, batch_size: int, shard: Shard, seed: int | None = None, skip: int = 0
    ) -> Iterator[Batch]:
        order = row_order(self.size, batch_size, seed).to(self.labels.device)
        labels = self.labels[order]

        def fetch(span: slice) -> tuple[Tensor, Tensor]:
            return self.features.index_select(0, order[span]), labels[span]

        for start in range(skip * batch_size, self.size, batch_size):
            yield shard.batch(start, min(start + batch_size, self.size), fetch)


def row_order(size: int, batch_size: int, seed: int | None) -> Tensor:
    if seed is None or batch_size >= size:
        return torch.arange(size)
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed))


class TableTask(ArrayTask):
    """A table task gives the five UCI tables their paper's float64, [−1, 1] and squared error."""

    metric, evaluation_batch = ACCURACY, 4096

    def __init__(self, config: Config, device: torch.device, rows: Rows | None = None) -> None:
        """Use `rows`, or else the first fold, which depends on the seed only in a study."""
        super().__init__(config, device)
        assert isinstance(config.dataset, TableData)
        self.features, self.labels = self.source.arrays["features"], self.source.arrays["labels"]
        seed = config.seed if config.is_study else 0
        if "test_labels" in self.source.arrays and not config.is_study:
            self.features, self.labels, rows = given_split(self.source.arrays, config.dataset)
        self.rows = rows or stratified_folds(self.labels, config.dataset, seed, 0)[0]
        self.is_uci = isinstance(config.dataset, UciData)
        self.target: Rescale | None = None  # for regression
        if not self.source.classes:
            self.metric, self.outputs = Metric("rmse", higher_is_better=False), 1
            training = self.labels[self.rows["train"]]
            self.target = Rescale(float(training.mean()), float(training.std()) or 1.0)

    @cached_property
    def encoder(self) -> Encoder:
        training = self.features[self.rows["train"]]
        if self.is_uci:
            return UnitRange(training)
        return Standardise(training, self.source.arrays["is_numeric"], self.source.categories)

    @cached_property
    def input_shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.encoder.encode(self.features[:1]).shape[1:]

    def encoded(self, split: str) -> tuple[NDArray, NDArray]:
        """Return a split's inputs and targets, encoded as the model takes them."""
        features, labels = self.features[self.rows[split]], self.labels[self.rows[split]]
        if self.target is not None:
            labels = ((labels - self.target.mean) / self.target.deviation).astype(np.float32)
        return self.encoder.encode(features), labels

    def make_splits(self) -> dict[str, Split]:
        return {
            name: TableSplit(*(torch.from_numpy(a).to(self.device) for a in self.encoded(name)))
            for name in self.rows
        }

    def model(self, seed: int) -> nn.Module:
        model = super().model(seed)
        if self.is_uci:
            model.double()
            if isinstance(self.config.model, Mlp):
                widths = [*self.input_shape, *self.config.model.hidden, self.outputs]
                [weights] = nguyen_widrow(widths, [seed])
                nn.utils.vector_to_parameters(torch.from_numpy(weights), model.parameters())
        return model

    def measure(self, model: Model, data: Any, carried: None) -> tuple[Sums, None]:
        features, labels = data
        logits, loss = self.checked(model(features), len(labels)), None
        if self.target is not None:
            return {"loss": (logits[:, 0] - labels).square().sum()}, None
        if self.is_uci:  # the squared error, averaged over the logistic outputs
            wanted = nn.functional.one_hot(labels, self.outputs)
            loss = (logits.sigmoid() - wanted).square().mean(1).sum()
        return classification_sums(logits, labels, loss), None

    def scores(self, means: dict[str, float], outputs: list | None = None) -> dict[str, float]:
        if self.target is None:
            return means
        return means | {"rmse": math.sqrt(means["loss"]) * self.target.deviation}

    def for_raw_inputs(self, model: nn.Module) -> nn.Module:
        return nn.Sequential(self.encoder, model, *filter(None, [self.target]))

    def describe(self) -> tuple[str, dict[str, Any]]:
        if not self.config.is_study:
            return super().describe()
        return self.source.description, {
            "classes": self.source.classes or None,
            "rows": len(self.labels),
        }


class Rescale(nn.Module):
    """This layer converts a standardised prediction back to the target's own unit."""

    def __init__(self, mean: float, deviation: float) -> None:
        super().__init__()
        self.mean, self.deviation = mean, deviation

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0].double() * self.deviation + self.mean


class Encoder(nn.Module):
    def encode(self, features: NDArray) -> NDArray:
        raise NotImplementedError

    def forward(self, rows: Any) -> Tensor:
        return torch.from_numpy(self.encode(np.asarray(rows, float)))


class UnitRange(Encoder):
    def __init__(self, training: NDArray) -> None:
        super().__init__()
        self.scale, self.shift = unit_range(training)

    def encode(self, features: NDArray) -> NDArray:
        return features * self.scale + self.shift


class Standardise(Encoder):
    """This encoder gives numbers mean 0 and deviation 1, and one-hot encodes categories.

    A missing number becomes the mean and a missing category the commonest. A category that no
    training row has is all zeros.
    """

    def __init__(
        self, training: NDArray, is_numeric: NDArray, categories: Mapping[str, Sequence[str]]
    ) -> None:
        super().__init__()
        self.categories = categories
        self.fits: list[tuple[str, Any, Any]] = []  # per column
        for values, numeric in zip(training.T, is_numeric, strict=True):
            known = values[~np.isnan(values)]
            if not len(known) or (numeric and known.min() == known.max()):
                self.fits.append(("constant", None, None))
            elif numeric:
                self.fits.append(("number", known.mean(), known.std()))
            else:
                seen, counts = np.unique(known, return_counts=True)
                self.fits.append(("category", seen, seen[counts.argmax()]))

    def encode(self, features: NDArray) -> NDArray:
        columns = []
        for values, fit in zip(features.T, self.fits, strict=True):
            match fit:
                case "number", mean, deviation:
                    scaled = np.nan_to_num((values - mean) / deviation)
                    columns.append(scaled.astype(np.float32)[:, None])
                case "category", seen, commonest:
                    columns.append(np.nan_to_num(values, nan=commonest)[:, None] == seen)
                case _:
                    columns.append(np.zeros((len(values), 1), np.float32))
        return np.concatenate(columns, axis=1, dtype=np.float32)

    def forward(self, rows: Any) -> Tensor:
        """Encode a DataFrame with the file's columns, or an array of the numeric features."""
        if hasattr(rows, "columns") and self.categories:
            rows = np.column_stack([self._numbered(rows, name) for name in self.categories])
        return super().forward(rows)

    def _numbered(self, frame: Any, name: str) -> NDArray:
        column = frame[name].convert_dtypes()  # pandas turns 3 into 3.0 if a column has gaps
        if not self.categories[name]:
            return column.to_numpy(float, na_value=np.nan)
        numbers = {category: number for number, category in enumerate(self.categories[name])}
        twins = {twin_name(category): number for category, number in numbers.items()}
        found = [numbers.get(cell, twins.get(twin_name(cell), -1)) for cell in map(str, column)]
        return np.where(column.isna(), np.nan, found)


def unit_range(training: NDArray) -> tuple[NDArray, NDArray]:
    """Return the scale and shift that map each column to [−1, 1], and a constant one to 0."""
    columns = np.asfortranarray(training)  # reducing over short rows is slow
    low, high = columns.min(0), columns.max(0)
    scale = np.divide(2, high - low, out=np.zeros_like(low), where=high > low)
    return scale, -scale * (low + high) / 2
