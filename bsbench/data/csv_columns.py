"""Guess from its name and cells what each column of a user's table is for."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bsbench.data import csv_numbers

SAMPLE_VALUES = 2000
MIN_ROWS_TO_JUDGE = 20  # with fewer, any pattern may be chance
MAX_CLASSES = 10_000
ID_NAME = re.compile(r"(?i:(.*[ _.-])?(id|index|key|uuid)|(row|no|nr|#)\.?)|.*[a-z]I[dD]")
INDEX_NAME = re.compile(r"(Unnamed: \d+(\.\d+)?)?")  # pandas and R give an index no name
_CLASS = r"class(es|ification)?|labels?|target|outcome|species|diagnosis|y"
CLASS_NAME = re.compile(rf"(?i)({_CLASS})([ _.-]?({_CLASS}|name|value))?")
HAS_CLASS_WORD = re.compile(rf"(?i)(.*[^a-z])?({_CLASS})([^a-z].*)?")


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    codes: NDArray  # for each row, the index of its cell in `values`
    values: NDArray  # distinct, in the order of first appearance, whatever the file's encoding

    @classmethod
    def of(cls, name: str, cells: NDArray) -> Self:
        codes, values = pd.factorize(cells.astype(object))
        if not "".join(values).isascii():
            merged, values = pd.factorize(np.array([normal(value) for value in values], object))
            codes = merged[codes]
        return cls(name, codes, values)

    @cached_property
    def is_numeric(self) -> bool:
        """Return whether most cells are numbers, so a stray word cannot make them categories."""
        votes = sum(
            count if csv_numbers.looks_numeric(value) else -count
            for value, count in zip(
                self.values[:SAMPLE_VALUES], np.bincount(self.codes), strict=False
            )
            if value.lower() not in csv_numbers.MISSING_NUMBERS
        )
        return bool(votes > 0)

    @cached_property
    def decimal_marks(self) -> set[str]:
        return csv_numbers.decimal_marks(self.values[:SAMPLE_VALUES]) if self.is_numeric else set()

    @property
    def could_be_classes(self) -> bool:
        return 2 <= len(self.values) <= (20 if self.is_numeric else most_classes(len(self.codes)))


def most_classes(rows: int) -> float:
    return min(max(rows / 2, 10), MAX_CLASSES)


def is_continuous(numbers: NDArray, rows: int) -> bool:
    known = np.unique(numbers[~np.isnan(numbers)])
    return len(known) > (5 if (known % 1).any() else max(rows / 5, 20))


def likelier_class(last: Column, others: list[Column]) -> tuple[Column, str] | None:
    """Return a column that is a likelier target than the last, and why. `others` has no IDs."""
    if HAS_CLASS_WORD.fullmatch(last.name) and last.could_be_classes:
        return None
    has_x = any(column.name.lower() == "x" for column in others)
    for column in others:
        is_named = CLASS_NAME.fullmatch(column.name) and not (has_x and column.name.lower() == "y")
        if is_named and (column.could_be_classes or column.name.lower() == "target"):
            return column, "by its name"
    texts = [column for column in others if not column.is_numeric]
    if len(texts) != 1 or not (last.is_numeric and texts[0].could_be_classes):
        return None
    # A last column of 0 and 1 is a usual way to write a class, unless the others are like it.
    two_valued = [len(column.values) == 2 for column in others if column.is_numeric]
    if len(last.values) == 2 and not (
        texts[0] is others[0] and 2 * sum(two_valued) > len(two_valued)
    ):
        return None
    return texts[0], "as the only text among numbers"


def is_copy(feature: NDArray, labels: NDArray) -> bool:
    """Return whether a feature is the target with renamed classes, or in another unit."""
    known = ~np.isnan(feature)
    if known.sum() < max(MIN_ROWS_TO_JUDGE, len(labels) / 2):
        return False
    feature, labels = feature[known], labels[known]
    if labels.dtype.kind == "f":
        varies = np.ptp(feature) > 0 and np.ptp(labels) > 0
        return bool(varies and abs(np.corrcoef(feature, labels)[0, 1]) > 1 - 1e-6)
    by_class = np.full(labels.max() + 1, np.nan)
    by_class[labels] = feature
    names = by_class[~np.isnan(by_class)]
    return bool((by_class[labels] == feature).all()) and 1 < len(names) == len(set(names))


def twin_name(name: str) -> str:
    """Return a key that is equal for class names that differ only in case or a final full stop."""
    return unicodedata.normalize("NFKC", name).casefold().removesuffix(".")


def normal(text: str) -> str:
    """Normalise Unicode, since an accent can be typed as one character or as two."""
    return unicodedata.normalize("NFC", text)
