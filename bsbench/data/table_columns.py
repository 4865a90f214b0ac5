"""Hold a user's table as text, and read its columns as numbers or as categories."""

import unicodedata
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bsbench.config.schema import CsvData
from bsbench.data import table_numbers
from bsbench.data.questions import Questions
from bsbench.data.table_numbers import MISSING, MISSING_NUMBERS, looks_numeric, plain_numbers
from bsbench.data.user_files import some_of
from bsbench.errors import suggest

SAMPLE, SAMPLE_CELLS = 2000, 1_000_000  # enough of a column, and of a table, to tell its kind
FEW = 10


class Column:
    """A column has distinct `values`, in order of appearance, and each row's index among them."""

    def __init__(self, position: int, name: str, cells: NDArray) -> None:
        self.position, self.name = position, name
        self.codes, self.values = pd.factorize(cells.astype(object))
        if not "".join(self.values).isascii():
            merged, self.values = pd.factorize(np.array(list(map(normal, self.values)), object))
            self.codes = merged[self.codes]
        self.plain = plain_numbers(self.values)
        # Most cells decide, so that a stray word cannot turn numbers into categories.
        votes = np.bincount(self.codes)[:SAMPLE]
        for index in np.flatnonzero(np.isnan(self.plain[:SAMPLE])):
            if not looks_numeric(value := self.values[index]):
                votes[index] *= 0 if value.lower() in MISSING_NUMBERS else -1
        self.is_numeric = bool(votes.sum() > 0)

    @cached_property
    def decimal_marks(self) -> set[str]:
        return table_numbers.decimal_marks(self.values[:SAMPLE]) if self.is_numeric else set()


@dataclass
class Table:
    questions: Questions[CsvData]
    header: list[str]  # empty if the file has none
    cells: NDArray  # [row, column] of stripped text
    lines: NDArray  # each row's line in the file
    unit: str = "line"  # what messages call an entry of `lines`
    declared: set[int] = field(default_factory=set)  # columns that the file calls categories
    remarks: list[str] = field(default_factory=list)

    @cached_property
    def names(self) -> list[str]:
        header = self.header or [""] * self.cells.shape[1]
        return [normal(" ".join(name.split())) or str(n) for n, name in enumerate(header, 1)]

    @cached_property
    def sample(self) -> list[Column]:
        """Return every column, with only some rows from all over the table."""
        rows = np.random.default_rng(0).permutation(len(self.lines))
        cells = self.cells[rows[: SAMPLE_CELLS // len(self.names) + 1]]
        return [Column(n, name, cells[:, n]) for n, name in enumerate(self.names)]

    def column(self, position: int) -> Column:
        return Column(position, self.names[position], self.cells[:, position])

    def key(self, column: Column) -> str | int:
        """Return the name, or else the number, by which an override can refer to a column."""
        is_named = self.names.count(column.name) == 1 and column.name != str(column.position + 1)
        return column.name if is_named else column.position + 1

    def find(self, key: str | int) -> int:
        """Return the position of the column that an override refers to."""
        if (count := self.names.count(name := normal(str(key)))) == 1:
            return self.names.index(name)
        if isinstance(key, int) and 1 <= key <= len(self.names):
            return key - 1
        advice = "Give its number." if count else suggest(name, self.names)
        raise self.questions.error(f"{count or 'no'} columns are called {name}. {advice}")

    def parse(self, column: Column) -> tuple[NDArray, NDArray]:
        """Return each of a column's values as a number or NaN, and whether it means missing."""
        own = list(map(str, self.questions.config.missing))
        is_missing = np.isin(column.values, [*MISSING, *own])
        if not column.is_numeric:
            return np.full(len(is_missing), np.nan), is_missing
        mark = self._decimal_mark(column)
        numbers = column.plain.copy() if mark == "." else np.full(len(is_missing), np.nan)
        for index in np.flatnonzero(np.isnan(numbers)):
            numbers[index] = table_numbers.written_number(column.values[index], mark)
        if own:
            is_missing |= np.isin(numbers, plain_numbers(np.array(own, object)))
        return np.where(is_missing, np.nan, numbers), is_missing

    def numbers(self, column: Column, is_target: bool = False) -> NDArray:
        """Return each row's number, and ask about any words among them."""
        numbers, is_missing = self.parse(column)
        unread = column.values[np.isnan(numbers) & ~is_missing]
        if words := [word for word in unread if word.lower() not in MISSING_NUMBERS]:
            answer: dict = {"missing": words}
            if is_target:
                answer["skip_unlabelled"] = True
            elif len(column.values) <= FEW or len(words) > FEW:  # such as 2, 3, 4, 5more
                answer = {"categorical" if len(words) <= FEW else "ignore": [self.key(column)]}
            line = self.lines[(column.values == words[0])[column.codes].argmax()]
            self.questions.ask(
                f"{self.unit} {line} has {words[0]!r} in the numeric column {column.name}. "
                "Fix it, list it in dataset.missing, or list the column in dataset.categorical.",
                **answer,
            )
        return numbers[column.codes]

    def categories(self, column: Column, setting: str) -> tuple[NDArray, list[str]]:
        """Return each row's category, or NaN, and their names. `setting` merges near twins."""
        is_missing = self.parse(column)[1]
        values = column.values[~is_missing]
        keys = pd.Index(list(map(twin_name, values)))
        merge = getattr(self.questions.config, setting)
        if merge is None and keys.has_duplicates:
            twins = map(repr, sorted(values[keys.duplicated(keep=False)], key=twin_name))
            self.questions.ask(
                f"in column {column.name}, {some_of(list(twins))} differ only in case or a final "
                f"full stop. Set dataset.{setting} to true or false.",
                **{setting: True},
            )
        codes = np.full(len(is_missing), np.nan)
        codes[~is_missing] = merged = pd.factorize(values if merge is False else keys)[0]
        return codes[column.codes], list(values[np.unique(merged, return_index=True)[1]])

    def _decimal_mark(self, column: Column) -> str:
        """Return the mark that is set, or that the column proves, or else the other columns."""
        if decimal := self.questions.setting("decimal"):
            return "," if decimal == "comma" else "."
        marks = column.decimal_marks or self._decimal_marks
        cell = next((cell for cell in column.values if "," in cell and looks_numeric(cell)), "")
        if cell and len(marks) != 1:
            self.questions.ask(
                f"in column {column.name}, {cell} could have a decimal comma or a thousands "
                "separator. Set dataset.decimal to comma or point.",
                decimal="point",
            )
        return "," if marks == {","} else "."

    @cached_property
    def _decimal_marks(self) -> set[str]:
        return {mark for column in self.sample for mark in column.decimal_marks}


def twin_name(name: str) -> str:
    """Return a key that is equal for names that differ only in case or a final full stop."""
    return unicodedata.normalize("NFKC", name).casefold().removesuffix(".")


def normal(text: str) -> str:
    """Normalise Unicode, since an accent can be typed as one character or as two."""
    return unicodedata.normalize("NFC", text)
