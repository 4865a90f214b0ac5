"""Read a table's file, in any supported format, into cells of text."""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from typing import Any

import arff
import clevercsv
import numpy as np
import pandas as pd
from clevercsv.dialect import SimpleDialect
from numpy.dtypes import StringDType

from bsbench.config.schema import CsvData
from bsbench.data.questions import Questions
from bsbench.data.table_columns import Table
from bsbench.data.table_layout import Line, find_table
from bsbench.data.user_files import read_bytes, read_text, reading_as, some_of, suffix_of

MAX_BYTES = 2 << 30
MAX_CELLS = 500_000_000
DELIMITERS = ",;\t| "
OPENING, OPENING_LINES = 100_000, 50  # the characters and lines that the dialect is detected in


def read_table(config: CsvData, questions: Questions[CsvData]) -> Table:
    suffix = suffix_of(config.path)
    if suffix in (".xls", ".ods", ".numbers"):
        raise questions.error("bsbench cannot read this format. Save it as .xlsx or .csv.")
    if suffix in (".xlsx", ".xlsm"):
        return _workbook(config, questions)
    if suffix in (".parquet", ".pq"):
        return _parquet(config, questions)
    text = read_text(config.path, MAX_BYTES, config.encoding)
    if suffix == ".arff":
        table = _arff(text.content, questions)
    else:
        table = find_table(_split(text.content, questions), questions)
    table.remarks.append(text.remark)
    return table


def _split(text: str, questions: Questions[CsvData]) -> Iterator[Line]:
    """Yield each line's number and cells, in the dialect that clevercsv detects."""
    opening = "\n".join([*filter(str.strip, text[:OPENING].splitlines())][:OPENING_LINES])
    given = (questions.config.delimiter or "").replace("tab", "\t").replace("space", " ")
    found = clevercsv.Detector().detect(opening, given or DELIMITERS) or SimpleDialect("", "", "")
    delimiter = given or found.delimiter or " "
    quote: str | None = "'" if found.quotechar == "'" and '"' not in text else '"'
    if delimiter == "\t" and '"' in opening and not found.quotechar:
        quote = None  # between tabs, a quote is often just a character
    escape = "\\" if found.escapechar == "\\" else None
    dialect: Any = {"delimiter": delimiter, "quotechar": quote, "escapechar": escape}

    def read(source: str, is_padded: bool, strict: bool = False) -> Any:
        lines: Iterator[str] = io.StringIO(source, newline=None)
        if is_padded:
            lines = (re.sub(r"\t+", delimiter, line.strip()) + "\n" for line in lines)
        skips = is_padded or delimiter != " "
        return csv.reader(lines, skipinitialspace=skips, strict=strict, **dialect)

    # A run of white space is padding if that makes the rows more even, and else empty cells.
    plain, padded = (len(set(map(len, read(opening, way)))) for way in (False, True))
    is_padded = {" ": padded <= plain, "\t": padded < plain}.get(delimiter, False)
    reader, number = read(text, is_padded, strict=True), 1
    try:
        for cells in reader:
            yield number, list(map(str.strip, cells))
            number = reader.line_num + 1
    except csv.Error as error:
        problem = f"line {number}: {error}. Check its quotes, or set dataset.delimiter."
        raise questions.error(problem) from None


def _workbook(config: CsvData, questions: Questions[CsvData]) -> Table:
    file = io.BytesIO(read_bytes(config.path, MAX_BYTES))
    with reading_as("Excel", config.path), warnings.catch_warnings(action="ignore"):
        sheets = pd.read_excel(
            file, None, header=None, dtype=object, keep_default_na=False, engine="openpyxl"
        )
    names = [name for name, sheet in sheets.items() if sheet.size] or list(sheets)
    wanted = names[0] if config.sheet is None and len(names) == 1 else config.sheet
    if str(wanted) not in sheets:
        problem = f"it has the sheets {some_of(names)}. Name one as dataset.sheet."
        raise questions.error(problem, sheet=max(names, key=lambda name: sheets[name].size))
    return find_table(enumerate(_as_text(sheets[str(wanted)]).tolist(), 1), questions, "row")


def _parquet(config: CsvData, questions: Questions[CsvData]) -> Table:
    file = io.BytesIO(read_bytes(config.path, MAX_BYTES))
    with reading_as("Parquet", config.path):
        from pyarrow.parquet import read_metadata  # noqa: PLC0415 (an optional extra)

        size = read_metadata(file)
        if size.num_rows * size.num_columns > MAX_CELLS:
            raise questions.error(f"it is over the limit of {MAX_CELLS:,} cells.")
        frame = pd.read_parquet(file)
    frame = frame.reset_index([name for name in frame.index.names if name and name not in frame])
    return _of_frame(frame, [kind == "category" for kind in frame.dtypes], questions)


def _arff(text: str, questions: Questions[CsvData]) -> Table:
    with reading_as("ARFF", questions.config.path):
        content = arff.load(io.StringIO(text, newline=None))
    names, kinds = zip(*content["attributes"], strict=True)
    frame = pd.DataFrame(content["data"], columns=names, dtype=object)
    return _of_frame(frame, [isinstance(kind, list) for kind in kinds], questions)


def _of_frame(frame: Any, is_categorical: list[bool], questions: Questions[CsvData]) -> Table:
    cells, rows = _as_text(frame), np.arange(1, len(frame) + 1)
    kept = (cells != "").any(axis=1) & ~np.isin(rows, questions.config.skip_lines)
    if kept.sum() < 2:
        raise questions.error("it holds no table.")
    declared = set(np.flatnonzero(is_categorical).tolist())
    return Table(questions, list(map(str, frame)), cells[kept], rows[kept], "row", declared)


def _as_text(frame: Any) -> np.ndarray:
    """Return a DataFrame's cells as stripped text, as `to_csv` would write them."""
    cells = np.empty(frame.shape, StringDType())
    for index, (_, column) in enumerate(frame.items()):
        cells[:, index] = np.where(column.isna(), "", column.astype(str).to_numpy(object))
    return np.strings.strip(cells)
