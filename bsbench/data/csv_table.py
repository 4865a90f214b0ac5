"""Read a user's table, and decide which columns are the target, features or IDs."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bsbench.config.schema import CsvData
from bsbench.data import csv_numbers
from bsbench.data.csv_columns import (
    ID_NAME,
    INDEX_NAME,
    MIN_ROWS_TO_JUDGE,
    SAMPLE_VALUES,
    Column,
    is_continuous,
    is_copy,
    likelier_class,
    most_classes,
    normal,
    twin_name,
)
from bsbench.data.csv_layout import MAX_MISFITS, Layout
from bsbench.data.sources import Source
from bsbench.data.table_files import read_layout
from bsbench.data.table_problems import TableProblems
from bsbench.data.user_files import some_of
from bsbench.errors import suggest

MAX_ENCODED_CELLS = 500_000_000
MAX_LISTED = 10  # lines or words, in an override to be pasted


def read_csv_table(config: CsvData) -> Source:
    return _Reader(config, read_layout(config)).read()


class _Reader:
    """The reader goes on past an ambiguity with its best guess, to report all of them at once."""

    def __init__(self, config: CsvData, layout: Layout) -> None:
        self.config, self.layout, self.problems = config, layout, TableProblems(config)
        self._check_layout()
        header = [normal(" ".join(name.split())) for name in layout.header or []]
        self.names = [str(n + 1) for n in range(layout.cells.shape[1])]
        self.names[: len(header)] = [name or str(n + 1) for n, name in enumerate(header)]
        self.positions = np.flatnonzero((layout.cells != "").any(axis=0)).tolist()
        self.index_columns = set(
            itertools.takewhile(
                lambda n: header and INDEX_NAME.fullmatch(header[n]), self.positions
            )
        )
        self.ignored, self.categorical, self.kept = (
            {self._find_column(name, key) for name in getattr(config, key)}
            for key in ("ignore", "categorical", "keep")
        )
        self.categorical |= layout.categorical
        self.missing = {*csv_numbers.MISSING, *map(str, config.missing)}
        self.missing_numbers = csv_numbers.plain_numbers(np.array(list(self.missing), object))
        sampled = [
            Column.of("", layout.cells[:SAMPLE_VALUES, position]) for position in self.positions
        ]
        self.decimal_marks = set().union(*(column.decimal_marks for column in sampled))

    def read(self) -> Source:
        target, is_named = self._target()
        self._drop_unlabelled(target)
        labels, classes = self._labels(target, is_named)

        features: list[NDArray] = []
        kinds, left_out, categories = [], [], {}
        width = 0  # once one-hot encoded
        for position in self.positions:
            if position == target:
                continue
            if position in self.ignored or position in self.index_columns - self.kept:
                name = self.names[position]
                left_out.append(name if position in self.ignored else f"{name} (an index)")
                continue
            column = self._column(position)
            is_numeric = column.is_numeric and position not in self.categorical
            present = ~self._is_missing(column)
            values = np.where(present, present.cumsum() - 1, np.nan)[column.codes]
            values = self._numbers(column, position) if is_numeric else values
            if position not in self.kept and self._is_id(
                position, column, values, is_numeric, not features
            ):
                left_out.append(f"{column.name} (an ID)")
                continue
            if position not in self.kept and is_copy(values, labels):
                self.problems.add(
                    f"column {column.name} is the target, {self.names[target]}, in other words. "
                    "List it in dataset.ignore, or in dataset.keep.",
                    ignore=[self._reference(position)],
                )
            features.append(values)
            kinds.append(is_numeric)
            name = f"{column.name} ({position + 1})" if column.name in categories else column.name
            categories[name] = [] if is_numeric else list(column.values[present])
            width += 1 if is_numeric else len(column.values)
            if width * len(labels) > MAX_ENCODED_CELLS:
                raise self.problems.error(
                    f"with column {column.name}, the encoded table passes {MAX_ENCODED_CELLS:,} "
                    "cells. Leave columns out with dataset.ignore."
                )
        if not features:
            raise self.problems.error(f"no feature is left, with {some_of(left_out)} left out.")
        self.problems.check()

        table = np.column_stack(features)
        arrays = {"features": table, "labels": labels, "is_numeric": np.array(kinds)}
        description = self._description(arrays, self.names[target], classes, left_out)
        return Source(arrays, len(classes), description, classes, categories)

    def _description(
        self, arrays: dict[str, NDArray], target: str, classes: list[str], left_out: list[str]
    ) -> str:
        table, labels, kinds = arrays.values()
        layout, problem = (
            self.layout,
            f"Regression, on values from {labels.min():g} to {labels.max():g}",
        )
        if classes:
            counted = [
                f"{name} ({n:,})" for name, n in zip(classes, np.bincount(labels), strict=True)
            ]
            problem = f"{len(classes)} classes: {some_of(counted)}"
        lines = [
            f"Read {self.config.path.name}: {len(labels):,} rows, {kinds.sum()} numeric and "
            f"{len(kinds) - kinds.sum()} text features, {np.isnan(table).sum():,} missing values.",
            f"Target: column {target}. {problem}.",
        ]
        remarks = {
            layout.remark: layout.remark,
            "There is no header; columns go by number from 1.": layout.header is None,
            f"Columns left out: {some_of(left_out)}.": left_out,
            f"Lines outside the table: {some_of(layout.outside)}.": layout.outside,
            f"{self.unlabelled:,} row(s) without a target are left out.": self.unlabelled,
        }
        return "\n".join(lines + [remark for remark, applies in remarks.items() if applies])

    def _check_layout(self) -> None:
        layout = self.layout
        if layout.misfits:
            (number, cells), *others = layout.misfits
            problem = (
                f"line {number}: {len(cells)} cell(s) where the table has {layout.cells.shape[1]}"
            )
            if len(others) >= min(MAX_MISFITS, len(layout.lines) / 2):
                raise self.problems.error(
                    f"{problem}, and many more lines do not fit. Check its quotes, or set "
                    "dataset.delimiter."
                )
            if others:
                problem += f", and {len(others)} more line(s) do not fit"
            self.problems.add(
                f"{problem}. Fix that, or list such lines in dataset.skip_lines.",
                skip_lines=[number for number, _ in layout.misfits],
            )
        if layout.is_header_a_guess:
            self.problems.add(
                f"the first {layout.unit} could be the header or a row. Set dataset.header to "
                "true or false.",
                header=True,
            )
        if not len(layout.lines):
            raise self.problems.error("it holds no table.")

    def _target(self) -> tuple[int, bool]:
        """Return the target's position, and False if it is just the last column by default."""
        if self.config.target is not None:
            return self._find_column(self.config.target, "target"), True
        *others, last = [
            position for position in self.positions if position not in self.ignored
        ] or [0]
        sample = self.layout.cells[:: max(len(self.layout.lines) // (10 * SAMPLE_VALUES), 1)]
        columns = {
            Column.of(self.names[n], sample[:, n]): n for n in others if n not in self.index_columns
        }
        rows = len(sample)
        rest = [c for c in columns if c.is_numeric or len(c.values) < 0.9 * rows]
        found = likelier_class(Column.of(self.names[last], sample[:, last]), rest)
        if found is None or self.config.regression:
            return last, False
        self.problems.add(
            f"the last column is {self.names[last]}, but column {found[0].name} is the likelier "
            f"class, {found[1]}. Name the one to predict as dataset.target.",
            target=self._reference(columns[found[0]]),
        )
        return columns[found[0]], True

    def _drop_unlabelled(self, target: int) -> None:
        """Drop the rows that have no target. In a text column, NA is a class like any other."""
        layout, column = self.layout, self._column(target)
        is_missing = self._is_missing(column)
        if column.is_numeric:
            is_missing |= [value.lower() in csv_numbers.MISSING_NUMBERS for value in column.values]
        is_missing = is_missing[column.codes]
        lines = layout.lines[is_missing].tolist()
        self.unlabelled = len(lines)
        if is_missing.all():
            raise self.problems.error(f"column {column.name} holds nothing. Set dataset.target.")
        if lines and not self.config.skip_unlabelled:
            overrides: Any = (
                {"skip_lines": lines} if len(lines) <= MAX_LISTED else {"skip_unlabelled": True}
            )
            more = f", and {len(lines) - 1:,} more have none" if len(lines) > 1 else ""
            self.problems.add(
                f"{layout.unit} {lines[0]} has no class or value in column {column.name}{more}. "
                f"Choose another dataset.target, or use dataset.{next(iter(overrides))}.",
                **overrides,
            )
        if lines:
            layout.cells, layout.lines = layout.cells[~is_missing], layout.lines[~is_missing]

    def _labels(self, position: int, is_named: bool) -> tuple[NDArray, list[str]]:
        """Return each row's label and the class names. Regression has no class names."""
        column, regression = self._column(position), self.config.regression
        numbers = self._parse(column) if column.is_numeric else np.array([np.nan])
        rows = len(column.codes)
        if regression is None and position not in self.categorical and is_continuous(numbers, rows):
            regression = True
            if not is_named:
                self.problems.add(
                    f"the last column, {column.name}, looks continuous ({len(numbers):,} different "
                    "values). Set dataset.regression to true to predict it, or to false for these "
                    "classes. Or name the column of classes as dataset.target.",
                    regression=True,
                )
        if len(column.values) < 2 or len(set(numbers)) < 2 <= len(numbers):
            raise self.problems.error(f"column {column.name} has one value. Set dataset.target.")
        if regression and not column.is_numeric:
            raise self.problems.error(
                f"column {column.name} is text, and dataset.regression needs numbers."
            )
        if regression:
            return self._numbers(column, position), []

        # 1 and 1.0 are one class.
        merged = pd.factorize(self._class_names(column) if np.isnan(numbers).any() else numbers)[0]
        names = column.values[np.unique(merged, return_index=True)[1]]
        if len(names) > most_classes(rows):
            hint = " To regress on this one, add dataset.regression=true."
            raise self.problems.error(
                f"column {column.name} looks like an ID or free text ({len(names):,} different "
                "values). Name the column to predict with dataset.target."
                + (hint if column.is_numeric else "")
            )
        if len(names) < 2:
            raise self.problems.error(f"column {column.name} has one class. Set dataset.target.")
        return merged[column.codes].astype(np.int64), list(names)

    def _class_names(self, column: Column) -> NDArray:
        plain = pd.Series(list(map(twin_name, column.values)))
        twins = column.values[plain.duplicated(keep=False)]
        if len(twins) and self.config.merge_classes is None and column.could_be_classes:
            self.problems.add(
                f"the classes {some_of([repr(twin) for twin in sorted(twins, key=twin_name)])} "
                "differ only in case or a final full stop. Set dataset.merge_classes to true "
                "or false.",
                merge_classes=True,
            )
        return column.values if self.config.merge_classes is False else plain.to_numpy()

    def _column(self, position: int) -> Column:
        return Column.of(self.names[position], self.layout.cells[:, position])

    def _find_column(self, name: str | int, key: str) -> int:
        found = [position for position, own in enumerate(self.names) if own == normal(str(name))]
        if not found and isinstance(name, int) and 1 <= name <= len(self.names):
            return name - 1
        if len(found) > 1:
            raise self.problems.error(
                f"two columns are called {name}. Give dataset.{key} its number."
            )
        if not found:
            raise self.problems.error(
                f"dataset.{key} names no column: {name}. {suggest(str(name), self.names)}"
            )
        return found[0]

    def _reference(self, position: int) -> str | int:
        """Return the name, or else the number, by which an override can refer to a column."""
        name = self.names[position]
        return position + 1 if self.names.count(name) > 1 or name == str(position + 1) else name

    def _is_missing(self, column: Column) -> NDArray:
        """Return whether each distinct value of a column marks a missing cell."""
        is_missing = np.array([value in self.missing for value in column.values])
        if column.is_numeric and np.isfinite(self.missing_numbers).any():
            is_missing |= np.isin(self._parse(column), self.missing_numbers)
        return is_missing

    def _parse(self, column: Column) -> NDArray:
        """Return each distinct value of a column as a number, or NaN where it is not one."""
        decimal = self.config.decimal or self.problems.settings.get("decimal")
        chosen = {"point": {"."}, "comma": {","}}.get(decimal or "")
        marks = chosen or column.decimal_marks or self.decimal_marks
        mark = "," if marks == {","} else "."
        numbers = np.full(len(column.values), np.nan)
        if mark == ".":
            numbers = csv_numbers.plain_numbers(column.values)
        for position in np.flatnonzero(np.isnan(numbers)):
            value = column.values[position]
            numbers[position] = csv_numbers.written_number(value, mark)
            if "," in value and len(marks) != 1 and not np.isnan(numbers[position]):
                self.problems.add(
                    f"in column {column.name}, {value} could have a decimal comma or a thousands "
                    "separator. Set dataset.decimal to comma or point.",
                    decimal="point",
                )
                return self._parse(column)
        return numbers

    def _numbers(self, column: Column, position: int) -> NDArray:
        numbers, is_missing = self._parse(column), self._is_missing(column)
        stray = np.isnan(numbers) & ~is_missing
        stray[stray] = [
            value.lower() not in csv_numbers.MISSING_NUMBERS for value in column.values[stray]
        ]
        if stray.any():
            words, overrides = column.values[stray].tolist(), dict[str, Any]()
            if len(column.values) <= MAX_LISTED:  # such as 2, 3, 4, 5more
                overrides["categorical"] = [self._reference(position)]
            else:
                is_few = len(words) <= MAX_LISTED
                overrides = (
                    {"missing": words} if is_few else {"ignore": [self._reference(position)]}
                )
            line = self.layout.lines[stray[column.codes].argmax()]
            self.problems.add(
                f"{self.layout.unit} {line} has {words[0]!r} in the numeric column {column.name}. "
                "Fix it, list it in dataset.missing, or list the column in dataset.categorical.",
                **overrides,
            )
        return np.where(is_missing, np.nan, numbers)[column.codes]

    def _is_id(
        self, position: int, column: Column, values: NDArray, is_numeric: bool, is_first: bool
    ) -> bool:
        rows = len(values)
        distinct = len(column.values) / rows
        if distinct <= 0.5 or (is_numeric and np.any(values % 1)):
            return False
        if ID_NAME.fullmatch(column.name):
            return True
        if distinct < 0.9 or rows < MIN_ROWS_TO_JUDGE:
            return False
        if not is_numeric or (distinct == 1 and np.ptp(values) == rows - 1):
            return True
        if is_first and (column.name.isdigit() or np.all(np.diff(values) > 0)):
            self.problems.add(
                f"column {column.name} could be an ID: whole numbers that hardly repeat. "
                "List it in dataset.ignore or in dataset.keep.",
                ignore=[self._reference(position)],
            )
        return False
