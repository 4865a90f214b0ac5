"""Decide which column of a table is predicted, and whether it holds classes or values."""

import re

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bsbench.data.questions import Questions
from bsbench.data.table_columns import FEW, Column, Table
from bsbench.data.table_numbers import MISSING_NUMBERS

MAX_CLASSES = 10_000
MAX_CODES = 20  # different numbers; with more, a column is likelier to measure something
_CLASS = "class(es|ification)?|labels?|species|diagnosis"
_TARGET = f"{_CLASS}|target|outcome|y"  # the last three may as well be values
TARGET_NAME = re.compile(rf"(?i)({_TARGET})([ _.-]?({_TARGET}|name|value))?")
HAS_TARGET_WORD = re.compile(rf"(?i)(.*[^a-z])?({_TARGET})([^a-z].*)?")
CLASS_NAME = re.compile(rf"(?i)(.*[^a-z])?({_CLASS})([ _.-]?id)?")


def default_target(table: Table, positions: list[int]) -> int:
    """Return the last of these columns if it is plainly the target. Otherwise ask."""
    last = table.column(positions[-1])
    if HAS_TARGET_WORD.fullmatch(last.name) and _could_be_classes(last):
        return last.position
    others = [table.sample[n] for n in positions[:-1] if _could_be_target(table.sample[n])]
    fallback = others[-1] if others and not _could_be_target(last) else None
    if not others or not (rival := _rival(last, others) or fallback):
        return last.position
    table.questions.ask(
        f"the last column is {last.name}, but column {rival.name} could as well be the class. "
        "Name the one to predict as dataset.target.",
        target=table.key(rival),
    )
    return rival.position


def _rival(last: Column, others: list[Column]) -> Column | None:
    """Return another column that could be the target, by its name, its kind or its place."""
    coordinate = "y" if any(column.name.lower() == "x" for column in others) else None
    for column in others:
        is_named = TARGET_NAME.fullmatch(name := column.name.lower()) and name != coordinate
        if is_named and (_could_be_classes(column) or name == "target"):
            return column
    first, texts = others[0], [c for c in others if not c.is_numeric]
    measures = [c for c in others if c.is_numeric and len(c.values) > FEW]
    flags = [c for c in others if c.is_numeric and len(c.values) == 2]
    # Among categories or flags, a class is put first about as often as last.
    if first in texts and (2 * len(flags) >= len(others) if last.is_numeric else not measures):
        return first
    # The only text among numbers is likelier than the last of them, unless that is a flag.
    return texts[0] if len(texts) == 1 and last.is_numeric and len(last.values) > 2 else None


def read_labels(table: Table, position: int, is_categorical: bool) -> tuple[NDArray, list[str]]:
    """Drop the rows that lack the target. Return the labels and, for classes, their names."""
    questions, column = table.questions, table.column(position)
    is_missing = table.parse(column)[1]
    if column.is_numeric:  # among text, NA is a class like any other
        is_missing |= [value.lower() in MISSING_NUMBERS for value in column.values]
    if len(column.values) - is_missing.sum() < 2:
        raise questions.error(f"column {column.name} has one value or none. Set dataset.target.")
    if (unlabelled := is_missing[column.codes]).any():
        if not questions.config.skip_unlabelled:
            questions.ask(
                f"{table.unit} {table.lines[unlabelled][0]} has no class or value in column "
                f"{column.name}. Choose another dataset.target, or leave out the "
                f"{unlabelled.sum():,} such row(s).",
                skip_unlabelled=True,
            )
        table.remarks.append(f"{unlabelled.sum():,} row(s) without a target are left out.")
        table.cells, table.lines = table.cells[~unlabelled], table.lines[~unlabelled]
        column = table.column(position)

    numbers, regression = table.parse(column)[0][column.codes], questions.config.regression
    if regression is None and column.is_numeric and not is_categorical:
        is_chosen = questions.setting("target") is not None
        regression = holds_values(column.name, numbers, questions, is_chosen)
    if regression and not column.is_numeric:
        raise questions.error(f"column {column.name} is text, and regression needs numbers.")
    if regression:
        return table.numbers(column, is_target=True), []
    if len(column.values) > most_classes(len(numbers)):
        raise questions.error(
            f"column {column.name} has {len(column.values):,} different values, too many for "
            "classes. Name the column to predict as dataset.target, or set dataset.regression."
        )
    if np.isnan(numbers).any():
        labels, names = table.categories(column, "merge_classes")
    else:  # 1 and 1.0 are one class
        labels = pd.factorize(numbers)[0]
        names = list(column.values[column.codes[np.unique(labels, return_index=True)[1]]])
    if len(names) < 2:
        raise questions.error(f"column {column.name} has one class. Set dataset.target.")
    return labels.astype(np.int64), names


def holds_values(name: str, numbers: NDArray, questions: Questions, is_chosen: bool) -> bool:
    """Return whether a target's numbers are values to regress on, and ask unless that is plain."""
    known, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    is_whole = not (known % 1).any()
    if len(known) <= 2 or (is_whole and len(known) <= FEW and np.abs(known).max() <= MAX_CODES):
        return False
    is_measured = len(known) > (max(len(numbers) / 5, MAX_CODES) if is_whole else 5)
    # Classes are numbered from 0 or 1, and are mostly of a size, whereas counts thin out.
    is_numbered = is_whole and not is_measured and known[0] in (0, 1) and max(np.diff(known)) == 1
    is_even = bool(is_numbered and 2 * counts.min() >= counts.mean())
    if is_numbered and (HAS_TARGET_WORD if is_even else CLASS_NAME).fullmatch(name):
        return False
    if not (is_chosen and is_measured):
        questions.ask(
            f"the target, {name}, has {len(known):,} different numbers from {known[0]:g} to "
            f"{known[-1]:g}. Set dataset.regression to true if they are values, or to false if "
            "they are classes. Or name another dataset.target.",
            regression=not is_even,
        )
    return not is_even


def most_classes(rows: int) -> float:
    return min(max(rows / 2, FEW), MAX_CLASSES)


def _could_be_target(column: Column) -> bool:
    return len(column.values) > 1 if column.is_numeric else _could_be_classes(column)


def _could_be_classes(column: Column) -> bool:
    most = MAX_CODES if column.is_numeric else most_classes(len(column.codes))
    return 2 <= len(column.values) <= most
