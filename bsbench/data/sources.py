"""A source is a data set as it is read, before any split or limit."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bsbench.data.token_files import MappedTokens
from bsbench.data.user_files import some_of


@dataclass(frozen=True)
class Source:
    """A source holds a data set as named arrays, which depend on the kind of data:

    - images: `train_images`, `test_images` (uint8 [example, row, column, channel]) and
      `train_labels`, `test_labels`; perhaps `val_images` and `val_labels`
    - text: `train`, `val`, `test` (word numbers)
    - a table: `features` (float64 [row, feature]) and `labels`. A user's table also has
      `is_numeric`; its other features are category numbers, and NaN is a missing value.
      One with splits of its own has `test_features` and `test_labels`, and perhaps `val_` ones.
    """

    arrays: dict[str, NDArray]
    classes: int  # for text, the vocabulary's size; 0 for regression
    description: str = ""  # tells the user what was read from their files
    names: Sequence[str] = ()  # of the classes or words, by number, where the files have them
    categories: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by table column

    @cached_property
    def fingerprint(self) -> str:
        """Return a digest of the content, which does not depend on the files it came from."""
        digest = hashlib.sha256()
        for name, array in sorted(self.arrays.items()):
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


@dataclass(frozen=True, kw_only=True)
class MappedSource(Source):
    """A mapped source has no arrays, since its tokens stay in their files."""

    tokens: Mapping[str, MappedTokens]  # by split
    digests: Mapping[str, list[str]]  # of the files that each split was given

    @cached_property
    def fingerprint(self) -> str:
        spans = {split: tokens.span for split, tokens in self.tokens.items()}
        return hashlib.sha256(repr([self.digests, spans]).encode()).hexdigest()


def image_source(
    train: tuple[NDArray, NDArray], test: tuple[NDArray, NDArray], classes: int
) -> Source:
    arrays = {}
    for split, (images, labels) in {"train": train, "test": test}.items():
        arrays[f"{split}_images"] = np.require(images, np.uint8, ["C", "W"])
        arrays[f"{split}_labels"] = np.array(labels, dtype=np.int64)
    return Source(arrays, classes)


def describe_target(labels: NDArray, classes: Sequence[str]) -> str:
    if not classes:
        return f"Regression, on values from {labels.min():g} to {labels.max():g}."
    counts = np.bincount(labels, minlength=len(classes))
    counted = [f"{name} ({count:,})" for name, count in zip(classes, counts, strict=True)]
    return f"{len(classes)} classes: {some_of(counted)}."
