"""A user's table: which column is what."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bsbench.config.schema import CsvData
from bsbench.data import csv_numbers
from bsbench.data.csv_layout import Layout, find_table
from bsbench.data.sources import Source
from bsbench.data.user_files import some_of
from bsbench.errors import InputError, suggest

MAX_ENCODED_CELLS = 500_000_000
MAX_CLASSES = 10_000
SAMPLE_VALUES = 2000
MAX_LISTED = 200  # lines, in advice to be pasted
MIN_ROWS_TO_JUDGE = 20  # with fewer, any column may hold no value twice
ID_NAME = re.compile(
    r"(?i:(.*[ _.-])?(id|index|key|uuid)|(row|no|nr|#|unnamed: 0)\.?)|.*[a-z]I[dD]"
)


@dataclass(frozen=True)
class Column:
    name: str
    codes: NDArray  # per row, a place in `values`
    values: NDArray  # distinct, in the order of first appearance, whatever the file's encoding

    @cached_property
    def counts(self) -> NDArray:
        return np.bincount(self.codes)

    @cached_property
    def is_numeric(self) -> bool:
        """By most of its cells, so that a stray word cannot turn numbers into categories."""
        votes = sum(
            count if csv_numbers.looks_numeric(value) else -count
            for value, count in zip(self.values[:SAMPLE_VALUES], self.counts, strict=False)
            if value.lower() not in csv_numbers.MISSING_NUMBERS
        )
        return votes > 0

    @cached_property
    def decimal_marks(self) -> set[str]:
        return csv_numbers.decimal_marks(self.values[:SAMPLE_VALUES]) if self.is_numeric else set()


def read_csv_table(config: CsvData) -> Source:
    return _Reader(config, find_table(config)).read()


class _Reader:
    def __init__(self, config: CsvData, layout: Layout) -> None:
        self.config, self.layout, self.rows = config, layout, len(layout.lines)
        self.names = [_normal(" ".join(name.split())) for name in layout.names]
        self.missing = {*csv_numbers.MISSING, *map(str, config.missing)}
        filled = (layout.cells != "").any(axis=0)
        self.places = [place for place in range(len(self.names)) if filled[place]]
        sampled = [_column("", layout.cells[:SAMPLE_VALUES, place]) for place in self.places]
        self.decimal_marks = set().union(*(column.decimal_marks for column in sampled))

    def read(self) -> Source:
        config = self.config
        ignored, categorical, kept = (
            {self._place(name, key) for name in getattr(config, key)}
            for key in ("ignore", "categorical", "keep")
        )
        if config.target is not None:
            target = self._place(config.target, "target")
        else:
            target = max(set(self.places) - ignored, default=0)
        labels, classes = self._labels(self._column(target), target in categorical)

        features: list[NDArray] = []
        kinds, left_out, categories = [], [], {}
        width = 0  # once one-hot encoded
        for place in self.places:
            if place == target:
                continue
            if place in ignored:
                left_out.append(self.names[place])
                continue
            column = self._column(place)
            is_numeric = column.is_numeric and place not in categorical
            values = self._numbers(column) if is_numeric else self._categories(column)
            if place not in kept and self._is_id(column, values, is_numeric, not features):
                left_out.append(f"{column.name} (an ID)")
                continue
            features.append(values)
            kinds.append(is_numeric)
            name = f"{column.name} ({place + 1})" if column.name in categories else column.name
            categories[name] = (
                [v for v in column.values if v not in self.missing] if not is_numeric else []
            )
            width += 1 if is_numeric else len(column.values)
            if width * self.rows > MAX_ENCODED_CELLS:
                raise self._error(
                    f"with column {column.name}, the encoded table passes {MAX_ENCODED_CELLS:,} "
                    "cells. Leave columns out with dataset.ignore."
                )
        if not features:
            raise self._error(f"no feature is left, with {some_of(left_out)} left out.")

        table = np.column_stack(features)
        arrays = {"features": table, "labels": labels, "is_numeric": np.array(kinds)}
        if classes:
            counted = [
                f"{name} ({n:,})" for name, n in zip(classes, np.bincount(labels), strict=True)
            ]
            problem = f"{len(classes)} classes: {some_of(counted)}"
        else:
            problem = f"Regression, on values from {labels.min():g} to {labels.max():g}"
        lines = [
            f"Read {config.path.name}: {self.rows:,} rows, {sum(kinds)} numeric and "
            f"{len(kinds) - sum(kinds)} text features, {np.isnan(table).sum():,} missing values.",
            f"Target: column {self.names[target]}. {problem}.",
        ]
        remarks = {
            "There is no header; columns go by number from 1.": not self.layout.has_header,
            f"Columns left out: {some_of(left_out)}.": left_out,
            f"Lines outside the table: {some_of(self.layout.outside)}.": self.layout.outside,
        }
        lines += [remark for remark, applies in remarks.items() if applies]
        return Source(arrays, len(classes), "\n".join(lines), classes, categories)

    def _column(self, place: int) -> Column:
        return _column(self.names[place], self.layout.cells[:, place])

    def _place(self, name: str | int, key: str) -> int:
        found = [place for place, own in enumerate(self.names) if own == _normal(str(name))]
        if not found and isinstance(name, int) and 1 <= name <= len(self.names):
            return name - 1
        if len(found) > 1:
            raise self._error(f"two columns are called {name}. Give dataset.{key} its number.")
        if not found:
            raise self._error(
                f"dataset.{key} names no column: {name}. {suggest(str(name), self.names)}"
            )
        return found[0]

    def _labels(self, column: Column, is_declared: bool) -> tuple[NDArray, list[str]]:
        """And the classes' names, of which regression has none. NA is a name like any other."""
        config = self.config
        numbers = self._parse(column) if column.is_numeric else np.array([np.nan])
        known = np.unique(numbers[~np.isnan(numbers)])
        is_continuous = len(known) > (5 if (known % 1).any() else max(self.rows / 5, 20))
        is_continuous &= not is_declared and config.regression is None
        if config.regression or (is_continuous and config.target is not None):
            return self._values_to_predict(column), []
        if is_continuous:
            raise self._error(
                f"the last column, {column.name}, looks continuous ({len(known):,} different "
                "values). To predict it, add dataset.regression=true. Otherwise name the column of "
                "classes with dataset.target, or for these classes, add dataset.regression=false."
            )

        self._refuse_gaps(column, np.isin(column.values, csv_numbers.MISSING), "class")
        merged, values = np.arange(len(column.values)), column.values
        if not np.isnan(numbers).any():  # 1 and 1.0 are one class
            merged = pd.factorize(numbers)[0]
            values = values[np.unique(merged, return_index=True)[1]]
        if len(values) > min(max(self.rows / 2, 10), MAX_CLASSES):
            raise self._error(
                f"column {column.name} looks like an ID or free text ({len(values):,} different "
                "values). Name the column to predict with dataset.target."
                + " To regress on this one, add dataset.regression=true."
                * column.is_numeric
            )
        if len(values) < 2:
            raise self._error(f"column {column.name} has one class. Set dataset.target.")
        return merged[column.codes].astype(np.int64), list(values)

    def _values_to_predict(self, column: Column) -> NDArray:
        if not column.is_numeric:
            raise self._error(
                f"column {column.name} is text, and dataset.regression needs numbers."
            )
        values = self._numbers(column)
        self._refuse_gaps(column, np.bincount(column.codes, np.isnan(values)) > 0, "value")
        if values.min() == values.max():
            raise self._error(f"column {column.name} has one value. Set dataset.target.")
        return values

    def _refuse_gaps(self, column: Column, is_missing: NDArray, what: str) -> None:
        if is_missing.any():
            lines = self.layout.lines[is_missing[column.codes]].tolist()
            skipped = ",".join(map(str, sorted([*self.config.skip_lines, *lines[:MAX_LISTED]])))
            more = f", and {len(lines) - 1:,} more have none" * (len(lines) > 1)
            raise self._error(
                f"line {lines[0]} has no {what} in column {column.name}{more}. Choose another "
                f"dataset.target, or leave such lines out with 'dataset.skip_lines=[{skipped}]'"
            )

    def _parse(self, column: Column) -> NDArray:
        """Per distinct value; NaN where it is no number."""
        chosen = {"point": {"."}, "comma": {","}}.get(self.config.decimal or "")
        marks = chosen or column.decimal_marks or self.decimal_marks
        decimal = "," if marks == {","} else "."
        numbers = np.full(len(column.values), np.nan)
        if decimal == ".":
            numbers = csv_numbers.plain_numbers(column.values)
        for place in np.flatnonzero(np.isnan(numbers)):
            value = column.values[place]
            numbers[place] = csv_numbers.written_number(value, decimal)
            if "," in value and len(marks) != 1 and not np.isnan(numbers[place]):
                raise self._error(
                    f"in column {column.name}, {value} could have a decimal comma or a thousands "
                    "separator. Set dataset.decimal=comma or dataset.decimal=point."
                )
        return numbers

    def _numbers(self, column: Column) -> NDArray:
        numbers = self._parse(column)
        stray = np.isnan(numbers)
        for place in np.flatnonzero(stray):
            value = column.values[place]
            stray[place] = (
                value not in self.missing and value.lower() not in csv_numbers.MISSING_NUMBERS
            )
        if stray.any():
            raise self._error(
                f"line {self._line(column, stray)} has {column.values[stray][0]!r} in the numeric "
                f"column {column.name}. Fix it, list it in dataset.missing, or list the column in "
                "dataset.categorical."
            )
        numbers[[value in self.missing for value in column.values]] = np.nan
        return numbers[column.codes]

    def _categories(self, column: Column) -> NDArray:
        present = np.array([value not in self.missing for value in column.values])
        return np.where(present, present.cumsum() - 1, np.nan)[column.codes]

    def _is_id(self, column: Column, values: NDArray, is_numeric: bool, is_first: bool) -> bool:
        distinct = len(column.values) / self.rows
        if distinct <= 0.5 or (is_numeric and np.any(values % 1)):
            return False
        if ID_NAME.fullmatch(column.name):
            return True
        if distinct < 0.9 or self.rows < MIN_ROWS_TO_JUDGE:
            return False
        if not is_numeric or (distinct == 1 and np.ptp(values) == self.rows - 1):
            return True
        if is_first and (column.name.isdigit() or np.all(np.diff(values) > 0)):
            raise self._error(
                f"column {column.name} could be an ID: whole numbers that hardly repeat. "
                "List it in dataset.ignore or in dataset.keep."
            )
        return False

    def _line(self, column: Column, marked: NDArray) -> int:
        return int(self.layout.lines[marked[column.codes].argmax()])

    def _error(self, problem: str) -> InputError:
        return InputError(f"{self.config.path}: {problem}")


def _column(name: str, cells: NDArray) -> Column:
    codes, values = pd.factorize(cells.astype(object))
    if not "".join(values).isascii():
        merged, values = pd.factorize(np.array([_normal(value) for value in values], object))
        codes = merged[codes]
    return Column(name, codes, values)


def _normal(text: str) -> str:
    """An accent can be typed as one character or as two."""
    return unicodedata.normalize("NFC", text)
