"""Find the table among a file's lines: its rows and its header."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.dtypes import StringDType
from numpy.typing import NDArray

from bsbench.config.schema import CsvData
from bsbench.data.csv_dialect import Line
from bsbench.data.csv_numbers import MISSING_NUMBERS, looks_numeric
from bsbench.errors import InputError

SAMPLE_ROWS = 300
CHUNK_CELLS = 500_000
MAX_MISFITS = 200  # lines; with more, the file has been split in the wrong way


@dataclass
class Layout:
    header: list[str] | None
    cells: NDArray  # [row, column] of stripped text
    lines: NDArray  # each row's line in the file
    outside: list[int] = field(default_factory=list)  # lines above or below the table
    misfits: list[Line] = field(default_factory=list)  # table lines with the wrong cell count
    is_header_a_guess: bool = False
    categorical: set[int] = field(default_factory=set)  # columns that the file declares as such
    unit: str = "line"  # what messages call an entry of `lines`
    remark: str = ""


def find_table(all_lines: Iterable[Line], config: CsvData) -> Layout:
    skipped = set(config.skip_lines)
    lines = (line for line in all_lines if line[0] not in skipped)
    sample = list(itertools.islice(lines, SAMPLE_ROWS))
    if len(sample) < 2:
        raise InputError(f"{config.path} holds no table.")
    # Spreadsheets pad every row with empty cells, so go by the cells that hold something.
    length = Counter(len(cells) for _, cells in sample[::-1]).most_common(1)[0][0]
    used = {index for _, cells in sample for index, cell in enumerate(cells[:length]) if cell}
    if len(used) < 2:
        raise InputError(f"{config.path} has one column. Set dataset.delimiter if it has more.")

    def is_full(line: Line) -> bool:
        filled = [cell for cell in line[1] if cell]
        has_number = any(map(looks_numeric, filled))
        spans = len(line[1]) >= length or len(filled) >= len(used)
        return len(filled) > 1 and spans and (has_number or 2 * len(filled) > len(used))

    start = next((index for index, line in enumerate(sample) if is_full(line)), 0)
    first = (sample[start][1] + [""] * length)[:length]
    rest = [cells for _, cells in sample[start + 1 :]]
    columns = list(itertools.zip_longest(*rest, fillvalue=""))
    is_header = _looks_like_header(first, columns, config)
    above = sample[start - 1][1] if start else []
    header, is_guess = None, False
    if (
        config.header is not False
        and not is_header
        and _names_all_but_row_names(above, first, rest, config)
    ):
        header, outside = ["", *above], sample[: start - 1]
    elif config.header or (config.header is None and is_header is not False):
        is_guess = config.header is None and is_header is None
        header, outside, start = first, sample[:start], start + 1
    else:
        while start and _is_like_a_row(sample[start - 1][1], columns):
            start -= 1  # the line above is a sparse or short row, not a title
        outside = sample[:start]

    layout = _gather(itertools.chain(sample[start:], lines), length)
    layout.header, layout.is_header_a_guess = header, is_guess
    layout.outside[:0] = [number for number, _ in outside]
    return layout


def _looks_like_header(first: list[str], columns: list[tuple], config: CsvData) -> bool | None:
    """Return whether the first line is a header, or None if it could be either."""
    # For each numeric or categorical column, record whether its first cell is unlike the rest.
    numeric, repeating = [], []
    for cell, column in zip(first, columns, strict=False):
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
    # Headings can be numbers, such as years. Then only the categorical columns can decide.
    is_data = not all(repeating) if repeating else bool(numeric) and not counts_up
    if is_data and not any(numeric):
        return False
    return True if isinstance(config.target, str) and config.target in first else None


def _names_all_but_row_names(
    above: list[str], first: list[str], rest: list[list[str]], config: CsvData
) -> bool:
    """Return whether `above` is a header as R writes it, with no heading for the row names."""
    names = [cells[0] for cells in [first, *rest]]
    are_names = len(set(names)) == len(names) and all(
        n.isdigit() or not looks_numeric(n) for n in names
    )
    is_header = all(above) and (bool(config.header) or not any(map(looks_numeric, above)))
    return len(above) == len(first) - 1 and is_header and are_names


def _is_like_a_row(cells: list[str], columns: list[tuple]) -> bool:
    recurs = any(cell and cell in column for cell, column in zip(cells, columns, strict=False))
    return recurs or any(map(looks_numeric, cells))


def _gather(body: Iterator[Line], length: int) -> Layout:
    chunks: list[NDArray] = []
    rows: list[list[str]] = []
    numbers: list[int] = []
    misfits: list[Line] = []
    notes: list[Line] = []  # one-cell lines after a gap: footnotes, unless a row follows

    def take(number: int, cells: list[str]) -> None:
        if len(cells) < length or any(cells[length:]):
            misfits.append((number, cells))
        else:
            numbers.append(number)
            rows.append(cells[:length])

    for number, cells in body:
        after_gap = notes or (numbers and number > numbers[-1] + 1)
        if after_gap and not any(cells[1:]) and not looks_numeric(cells[0]):
            notes.append((number, cells))
            continue
        while notes:
            take(*notes.pop(0))
        take(number, cells)
        if len(misfits) > MAX_MISFITS:
            break
        if len(rows) * length >= CHUNK_CELLS:  # Python's strings take several times the memory
            chunks.append(np.array(rows, StringDType()))
            rows.clear()
    chunks.append(np.array(rows, StringDType()).reshape(-1, length))
    outside = [number for number, _ in notes]
    return Layout(None, np.concatenate(chunks), np.array(numbers), outside, misfits)
