"""Split a table's rows into training, validation and test sets."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bsbench.config.schema import Config, TableData
from bsbench.errors import InputError
from bsbench.seeds import derive_seed

FIXED_FOLDS = 5  # without cross-validation, the first of this many folds is the test set
STRATA = 5

Rows = dict[str, NDArray[np.intp]]  # row numbers by split: train, perhaps val, and test


class Fold(NamedTuple):
    """A fold holds one network's rows and seed, fixed by the run's seed, simulation and number."""

    simulation: int
    number: int
    rows: Rows
    seed: int


def study_folds(config: Config, labels: NDArray, networks: range) -> Iterator[Fold]:
    """Yield the fold of each given network. Networks are numbered simulation by simulation."""
    assert isinstance(config.dataset, TableData) and config.dataset.folds
    for network in networks:
        simulation, number = divmod(network, config.dataset.folds)
        if number == 0 or network == networks.start:
            rows = stratified_folds(labels, config.dataset, config.seed, simulation)
        seed = derive_seed(config.seed, "network", simulation, number)
        yield Fold(simulation, number, rows[number], seed)


def stratified_folds(labels: NDArray, config: TableData, seed: int, simulation: int) -> list[Rows]:
    """Return each fold's rows. Every row is tested once, even if its class is very small."""
    count = config.folds or FIXED_FOLDS
    if count > len(labels):
        raise InputError(f"dataset.folds={count}, but the table has {len(labels)} rows.")
    draws = np.random.default_rng(derive_seed(seed, "folds", simulation)).random(len(labels))
    if labels.dtype.kind == "f":  # for regression, ranges of the target stand in for classes
        labels = np.searchsorted(np.quantile(labels, np.linspace(0, 1, STRATA + 1)[1:-1]), labels)
    # Shuffled within each class, and then dealt out like cards.
    order = np.lexsort((draws, labels))
    dealt_to = np.arange(len(labels)) % count
    return [_rows(order[dealt_to != n], order[dealt_to == n], config) for n in range(count)]


def given_split(arrays: dict[str, NDArray], config: TableData) -> tuple[NDArray, NDArray, Rows]:
    """Return the features, labels and rows of a table whose file has a test split of its own."""
    prefixes = {"train": "", "val": "val_", "test": "test_"}
    labels = {s: arrays[f"{p}labels"] for s, p in prefixes.items() if f"{p}labels" in arrays}
    if "val" in labels and config.val_fraction:
        raise InputError("The file has a validation split, so remove dataset.val_fraction.")
    given, start = {}, 0
    for split, own in labels.items():
        given[split], start = start + np.argsort(own, stable=True), start + len(own)
    features = np.concatenate([arrays[f"{prefixes[split]}features"] for split in labels])
    rows = given | _rows(given["train"], given["test"], config)
    return (
        features,
        np.concatenate(list(labels.values())),
        {s: rows[s] for s in prefixes if s in rows},
    )


def validation_rows(training_rows: int, fraction: float) -> int:
    held_out = round(training_rows * fraction)
    if fraction and not 0 < held_out < training_rows:
        raise InputError(
            f"dataset.val_fraction={fraction} of {training_rows} training examples leaves "
            "a split empty. Change it, or use more examples."
        )
    return held_out


def _rows(train: NDArray, test: NDArray, config: TableData) -> Rows:
    rows = {"train": _spread(train, config.limit_train)}
    if held_out := validation_rows(len(rows["train"]), config.val_fraction):
        rows["val"] = _spread(rows["train"], held_out)
        rows["train"] = np.setdiff1d(rows["train"], rows["val"], assume_unique=True)
    return rows | {"test": _spread(test, config.limit_test)}


def _spread(rows: NDArray, count: int | None) -> NDArray:
    """Pick `count` evenly spaced rows. They are sorted by class, so class shares are kept."""
    if count is None or count >= len(rows):
        return rows
    return rows[(2 * np.arange(count) + 1) * len(rows) // (2 * count)]
