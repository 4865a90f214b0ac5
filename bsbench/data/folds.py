"""Stratified k-fold cross-validation: which rows each network trains and is scored on."""

import numpy as np
from numpy.typing import NDArray

from bsbench.config.schema import TableData
from bsbench.data.splits import validation_rows
from bsbench.errors import InputError
from bsbench.seeds import derive_seed

Fold = dict[str, NDArray[np.intp]]  # the rows of train, perhaps val, and test


def stratified_folds(labels: NDArray, config: TableData, seed: int, simulation: int) -> list[Fold]:
    """Every row is tested once, also in a class with fewer rows than there are folds."""
    if config.folds > len(labels):
        raise InputError(f"dataset.folds={config.folds}, but the table has {len(labels)} rows.")
    draws = np.random.default_rng(derive_seed(seed, "folds", simulation)).random(len(labels))
    # Shuffled within each class, and then dealt out like cards.
    order = np.lexsort((draws, labels))
    dealt_to = np.arange(len(labels)) % config.folds
    return [
        _fold(order[dealt_to != number], order[dealt_to == number], config)
        for number in range(config.folds)
    ]


def _fold(train: NDArray, test: NDArray, config: TableData) -> Fold:
    fold = {"train": _spread(train, config.limit_train)}
    if held_out := validation_rows(len(fold["train"]), config.val_fraction):
        fold["val"] = _spread(fold["train"], held_out)
        fold["train"] = np.setdiff1d(fold["train"], fold["val"], assume_unique=True)
    return fold | {"test": _spread(test, config.limit_test)}


def _spread(rows: NDArray, count: int | None) -> NDArray:
    """Evenly spaced picks from rows that are sorted by class, which keeps the classes' shares."""
    if count is None or count >= len(rows):
        return rows
    return rows[(2 * np.arange(count) + 1) * len(rows) // (2 * count)]
