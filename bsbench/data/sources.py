"""A source is a data set as it is read, before any split or limit."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Source:
    """A source holds a data set as named arrays, which depend on the kind of data:

    - images: `train_images`, `test_images` (uint8 [example, row, column, channel]) and
      `train_labels`, `test_labels`; perhaps `val_images` and `val_labels`
    - text: `train`, `val`, `test` (word numbers)
    - a table: `features` (float64 [row, feature]) and `labels`. A user's table also has
      `is_numeric`; its other features are category numbers, and NaN is a missing value.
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


def image_source(
    train: tuple[NDArray, NDArray], test: tuple[NDArray, NDArray], classes: int
) -> Source:
    arrays = {}
    for split, (images, labels) in {"train": train, "test": test}.items():
        arrays[f"{split}_images"] = np.require(images, np.uint8, ["C", "W"])
        arrays[f"{split}_labels"] = np.array(labels, dtype=np.int64)
    return Source(arrays, classes)
