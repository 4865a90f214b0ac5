"""Finding the table in a delimited text file: which lines are its rows, and is there a header."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import clevercsv
import numpy as np
from numpy.dtypes import StringDType
from numpy.typing import NDArray

from bsbench.config.schema import CsvData
from bsbench.data.csv_numbers import MISSING_NUMBERS, looks_numeric
from bsbench.data.user_files import read_text
from bsbench.errors import InputError

MAX_BYTES = 2 << 30
SAMPLE_ROWS = 300
CHUNK_CELLS = 500_000
DELIMITERS = [",", ";", "\t", "|", " "]

Line = tuple[int, list[str]]  # its number in the file, and its cells


@dataclass(frozen=True)
class Layout:
    names: list[str]  # from the header, or else "1", "2", ...
    has_header: bool
    cells: NDArray  # [row, column] of stripped text
    lines: NDArray  # each row's line in the file
    outside: list[int]  # lines above or below the table


def find_table(config: CsvData) -> Layout:
    lines = _lines(read_text(config.path, MAX_BYTES), config)
    sample = list(itertools.islice(lines, SAMPLE_ROWS))
    if len(sample) < 2:
        raise InputError(f"{config.path} holds no table.")
    # Spreadsheets pad every row with empty cells, so go by the cells that hold something.
    length = Counter(len(cells) for _, cells in sample).most_common(1)[0][0]
    used = {place for _, cells in sample for place, cell in enumerate(cells[:length]) if cell}
    if len(used) < 2:
        raise InputError(f"{config.path} has one column. Set dataset.delimiter if it has more.")

    def is_row(line: Line) -> bool:
        filled = [cell for cell in line[1] if cell]
        has_number = any(map(looks_numeric, filled))
        spans = len(line[1]) >= length or len(filled) >= len(used)
        return len(filled) > 1 and spans and (has_number or 2 * len(filled) > len(used))

    start = next((place for place, line in enumerate(sample) if is_row(line)), 0)
    above, sample = sample[:start], sample[start:]
    first = (sample[0][1] + [""] * length)[:length]
    has_header = _has_header(first, [cells for _, cells in sample[1:]], sample[0][0], config)
    if not has_header and above and any(map(looks_numeric, above[-1][1])):
        raise _wrong_length(above[-1], length, config)  # a short first row, not a title

    body = itertools.chain(sample[has_header:], lines)
    cells, numbers, below = _gather(body, length, config)
    names = [name if has_header and name else str(n) for n, name in enumerate(first, start=1)]
    return Layout(names, has_header, cells, numbers, [number for number, _ in above] + below)


def _lines(text: str, config: CsvData) -> Iterator[Line]:
    """Every line that holds something, as stripped cells."""
    delimiter = {"tab": "\t", "space": " "}.get(config.delimiter or "", config.delimiter)
    opening = "\n".join(list(filter(str.strip, text[:200_000].splitlines()))[:50])
    dialect = clevercsv.Detector().detect(opening, [delimiter] if delimiter else DELIMITERS)
    delimiter = delimiter or (dialect and dialect.delimiter) or " "
    quote = "'" if dialect and dialect.quotechar == "'" else '"'
    source: Iterator[str] = io.StringIO(text, newline=None)
    if delimiter == " ":
        source = (line.expandtabs(1).strip() + "\n" for line in source)
    reader = csv.reader(source, delimiter=delimiter, quotechar=quote, skipinitialspace=True)
    skipped, number = set(config.skip_lines), 1
    try:
        for cells in reader:
            cells = list(map(str.strip, cells))
            if any(cells) and number not in skipped:
                if reader.line_num > number and any(
                    _holds_rows(c, delimiter, len(cells)) for c in cells
                ):
                    raise csv.Error("a quote is left open")
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{config.path}, line {number}: {error}. Check its quotes.") from None


def _holds_rows(cell: str, delimiter: str, length: int) -> bool:
    """A stray quote swallows the rows up to the next one, and may leave a row that looks whole."""
    return "\n" in cell and delimiter != " " and cell.count(delimiter) >= max(length - 1, 1)


def _has_header(first: list[str], rest: list[list[str]], line: int, config: CsvData) -> bool:
    if config.header is not None:
        return config.header
    # Per kind of column, whether its first cell is unlike the rest.
    numeric, repeating = [], []
    for cell, column in zip(first, itertools.zip_longest(*rest, fillvalue=""), strict=False):
        values = [value for value in column if value.lower() not in MISSING_NUMBERS]
        if not values or cell.lower() in MISSING_NUMBERS:
            continue
        if 2 * sum(map(looks_numeric, values)) > len(values):
            numeric.append(not looks_numeric(cell))
        elif 2 * len(set(values)) <= len(values):
            repeating.append(cell not in values)
    counts_up = [cell for cell in first if cell] == [str(n) for n in range(sum(map(bool, first)))]
    if numeric and all(numeric) and (len(numeric) > 1 or all(repeating)):
        return True
    if not numeric and repeating and all(repeating):
        return True
    # Numbers can be names too, such as years; then only a label that never recurs tells.
    is_data = not all(repeating) if repeating else bool(numeric) and not counts_up
    if is_data and not any(numeric):
        return False
    if isinstance(config.target, str) and config.target in first:
        return True
    raise InputError(
        f"{config.path}: line {line} could be the header or a row. "
        "Set dataset.header=true or dataset.header=false."
    )


def _gather(
    body: Iterator[Line], length: int, config: CsvData
) -> tuple[NDArray, NDArray, list[int]]:
    """The cells, their lines, and the lines of any notes under the table."""
    chunks, rows = [], []
    numbers: list[int] = []
    notes: list[Line] = []
    for line in body:
        number, cells = line
        after_gap = notes or (numbers and number > numbers[-1] + 1)
        if after_gap and not any(cells[1:]) and not looks_numeric(cells[0]):
            notes.append(line)
            continue
        if notes or len(cells) < length or any(cells[length:]):
            raise _wrong_length(notes[0] if notes else line, length, config)
        numbers.append(number)
        rows.append(cells[:length])
        if len(rows) * length >= CHUNK_CELLS:  # Python's strings take several times the memory
            chunks.append(np.array(rows, StringDType()))
            rows = []
    chunks.append(np.array(rows, StringDType()).reshape(-1, length))
    return np.concatenate(chunks), np.array(numbers), [number for number, _ in notes]


def _wrong_length(line: Line, length: int, config: CsvData) -> InputError:
    number, cells = line
    count = len(cells) if any(cells[1:]) else 1
    return InputError(
        f"{config.path}, line {number}: {count} cell(s) where the table has {length}. "
        f"Fix that line, or leave it out with 'dataset.skip_lines=[{number}]'"
    )
