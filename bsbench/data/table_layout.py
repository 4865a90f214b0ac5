"""Find the table among a file's lines: its rows and its header."""

import itertools
import statistics
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.dtypes import StringDType

from bsbench.config.schema import CsvData
from bsbench.data.questions import Questions
from bsbench.data.table_columns import Table
from bsbench.data.table_numbers import MISSING_NUMBERS, looks_numeric
from bsbench.data.user_files import some_of

SAMPLE = 200  # lines, and columns at each end

Line = tuple[int, list[str]]  # its number in the file, and its stripped cells


def find_table(
    all_lines: Iterable[Line], questions: Questions[CsvData], unit: str = "line"
) -> Table:
    skipped = set(questions.config.skip_lines)
    lines = (line for line in all_lines if any(line[1]) and line[0] not in skipped)
    opening = list(itertools.islice(lines, SAMPLE))
    rows = [cells for _, cells in opening]
    width = statistics.mode(map(len, reversed(rows))) if len(rows) > 1 else 0
    # Spreadsheets pad every row with empty cells, so go by the cells that hold something.
    used = len({index for cells in rows for index, cell in enumerate(cells[:width]) if cell})
    if used < 2:
        raise questions.error("it holds no table. If it has columns, set dataset.delimiter.")
    top = start = next((n for n, cells in enumerate(rows) if _is_full(cells, width, used)), 0)
    header, above = [], rows[top - 1] if top else []
    given, is_header = questions.config.header, _looks_like_header(rows[top], rows[top + 1 :])
    if not is_header and given is not False and _lacks_row_names(above, rows[top:], given):
        header, top = ["", *above], top - 1
    elif given or (given is None and is_header is not False):
        header, start = (rows[top] + [""] * width)[:width], top + 1
        if not (given or is_header or questions.config.target in header):
            questions.ask("the first line could be a header (true) or a row (false).", header=True)
    else:  # the lines above may be sparse rows, which must not be lost as titles
        while top and not _is_note(rows[top - 1]) and opening[top - 1][0] + 1 == opening[top][0]:
            top = start = top - 1
    numbers, misfits, notes = list[int](), list[int](), list[int]()

    def cells_of_rows() -> Iterator[str]:
        for number, cells in itertools.chain(opening[start:], lines):
            if (notes or (numbers and number > numbers[-1] + 1)) and _is_note(cells):
                notes.append(number)
            elif len(cells) < width or any(cells[width:]):
                misfits.append(number)
            else:
                misfits.extend(notes)  # they were within the table after all
                notes.clear()
                numbers.append(number)
                yield from cells[:width]

    cells = np.fromiter(cells_of_rows(), StringDType()).reshape(-1, width)
    problem = f"the table has {width} cells a {unit}, unlike {unit} {some_of(misfits)}."
    if len(misfits) > min(SAMPLE, len(numbers) / 2 + 1):
        raise questions.error(f"{problem} Check its quotes, or set dataset.delimiter.")
    if misfits:
        questions.ask(f"{problem} Fix or skip such {unit}s.", skip_lines=misfits)
    if not numbers:
        raise questions.error("it holds no table.")
    outside = [number for number, _ in opening[:top]] + notes
    remarks = [f"Lines outside the table: {some_of(outside)}."] if outside else []
    return Table(questions, header, cells, np.array(numbers), unit, remarks=remarks)


def _lacks_row_names(above: list[str], rows: list[list[str]], is_header: bool | None) -> bool:
    """Return whether `above` is a header as R writes it, with no heading for the row names."""
    names = {cells[0] for cells in rows if cells[0].isdigit() or not looks_numeric(cells[0])}
    are_headings = all(above) and (is_header or not any(map(looks_numeric, above)))
    return are_headings and len(above) == len(rows[0]) - 1 and len(names) == len(rows)


def _is_full(cells: list[str], width: int, used: int) -> bool:
    """Return whether a line spans the table, as a title does not."""
    filled = list(filter(None, cells))
    spans = len(filled) > 1 and (len(cells) >= width or len(filled) >= used)
    return spans and (2 * len(filled) > used or any(map(looks_numeric, filled)))


def _is_note(cells: list[str]) -> bool:
    return not any(cells[1:]) and not looks_numeric(cells[0])


def _looks_like_header(first: list[str], rest: list[list[str]]) -> bool | None:
    """Return whether the first line is unlike the rest, or None if its columns disagree."""
    numeric, repeating = [], []  # for each column of that kind, whether its first cell is unlike it
    columns = list(zip(first, itertools.zip_longest(*rest, fillvalue=""), strict=False))
    for cell, column in columns[:SAMPLE] + columns[SAMPLE:][-SAMPLE:]:
        values = [value for value in column if value.lower() not in MISSING_NUMBERS]
        if not values or cell.lower() in MISSING_NUMBERS:
            continue
        if 2 * sum(map(looks_numeric, values)) > len(values):
            numeric.append(not looks_numeric(cell))
        elif 2 * len(set(values)) <= len(values):
            repeating.append(cell not in values)
    if all(numeric) and (len(numeric) > 1 or ((numeric or repeating) and all(repeating))):
        return True
    # Headings can be numbers, such as years. Then only the columns of categories can decide.
    counts_up = all(cell == str(n) for n, cell in enumerate(filter(None, first)))
    is_row = not all(repeating) if repeating else numeric and not counts_up
    return False if is_row and not any(numeric) else None
