"""Read a table's file, in any supported format, into cells of text."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import arff
import numpy as np
import pandas as pd
from numpy.dtypes import StringDType

from bsbench.config.schema import CsvData
from bsbench.data.csv_dialect import QuoteError, delimiters, dialects
from bsbench.data.csv_layout import Layout, find_table
from bsbench.data.user_files import read_bytes, read_text, some_of
from bsbench.errors import InputError, is_out_of_memory

MAX_BYTES = 2 << 30
MAX_CELLS = 500_000_000


def read_layout(config: CsvData) -> Layout:
    suffix = Path(config.path.name.lower().removesuffix(".gz")).suffix
    return READERS.get(suffix, _delimited)(config)


def _delimited(config: CsvData) -> Layout:
    """Read delimited text. If the likeliest delimiter fails, use one that fits every line."""
    text = read_text(config.path, MAX_BYTES, config.encoding)
    first, *others = delimiters(text.content, config.delimiter)
    found = _best_layout(text.content, first, config)
    if not isinstance(found, Layout) or len(found.misfits) > len(found.lines) / 10:
        tried = (_best_layout(text.content, other, config) for other in others)
        found = next((t for t in tried if isinstance(t, Layout) and not _left_over(t)), found)
    if not isinstance(found, Layout):
        raise found
    found.remark = text.remark
    return found


def _best_layout(text: str, delimiter: str, config: CsvData) -> Layout | InputError:
    """Return the layout of the dialect that leaves out fewest lines, or else the first error."""
    best, errors = None, list[InputError]()
    for dialect in dialects(text, delimiter):
        if errors and dialect.quote == "'" and '"' in text:
            continue  # it would hide a stray double quote
        try:
            layout = find_table(dialect.lines(text), config)
        except QuoteError as error:
            errors.append(InputError(f"{config.path}, {error}"))
        except InputError as error:
            errors.append(error)
        else:
            best = min(best or layout, layout, key=_left_over)
            if not _left_over(best):
                break
    return best or errors[0]


def _left_over(layout: Layout) -> int:
    return len(layout.misfits) + len(layout.outside)


def _arff(config: CsvData) -> Layout:
    text = read_text(config.path, MAX_BYTES, config.encoding)
    with _as_a_file_of("ARFF", config):
        content = arff.load(io.StringIO(text.content, newline=None))
    names, kinds = zip(*content["attributes"], strict=True)
    frame = pd.DataFrame(content["data"], columns=names, dtype=object)
    layout = _of_frame(frame, [isinstance(kind, list) for kind in kinds], config)
    layout.remark = text.remark
    return layout


def _parquet(config: CsvData) -> Layout:
    file = io.BytesIO(read_bytes(config.path, MAX_BYTES))
    with _as_a_file_of("Parquet", config):
        from pyarrow.parquet import read_metadata  # noqa: PLC0415 (an optional extra)

        size = read_metadata(file)
        if size.num_rows * size.num_columns > MAX_CELLS:
            raise InputError(f"{config.path} is over the limit of {MAX_CELLS:,} cells.")
        frame = pd.read_parquet(file)
        frame = frame.reset_index(
            [name for name in frame.index.names if name and name not in frame]
        )
    return _of_frame(
        frame, [isinstance(kind, pd.CategoricalDtype) for kind in frame.dtypes], config
    )


def _workbook(config: CsvData) -> Layout:
    file = io.BytesIO(read_bytes(config.path, MAX_BYTES))
    with _as_a_file_of("Excel", config), warnings.catch_warnings(action="ignore"):
        sheets = pd.read_excel(
            file, None, header=None, dtype=object, keep_default_na=False, engine="openpyxl"
        )
    names = [name for name, sheet in sheets.items() if sheet.size] or list(sheets)
    wanted = names[0] if config.sheet is None and len(names) == 1 else config.sheet
    if str(wanted) not in sheets:
        raise InputError(
            f"{config.path} has the sheets {some_of(names)}. Name one as dataset.sheet."
        )
    lines = enumerate(_as_text(sheets[str(wanted)]).tolist(), start=1)
    layout = find_table((line for line in lines if any(line[1])), config)
    layout.unit = "row"
    return layout


def _old_workbook(config: CsvData) -> Layout:
    raise InputError(f"bsbench cannot read {config.path}. Save it as .xlsx or .csv.")


def _of_frame(frame: Any, is_categorical: list[bool], config: CsvData) -> Layout:
    cells, rows = _as_text(frame), np.arange(1, len(frame) + 1)
    kept = (cells != "").any(axis=1) & ~np.isin(rows, config.skip_lines)
    if kept.sum() < 2:
        raise InputError(f"{config.path} holds no table.")
    declared = {index for index, holds in enumerate(is_categorical) if holds}
    names = list(map(str, frame.columns))
    return Layout(names, cells[kept], rows[kept], categorical=declared, unit="row")


def _as_text(frame: Any) -> np.ndarray:
    """Return a DataFrame's cells as stripped text, as `to_csv` would write them."""
    cells = np.empty(frame.shape, StringDType())
    for index, (_, column) in enumerate(frame.items()):
        cells[:, index] = np.where(column.isna(), "", column.astype(str).to_numpy(object))
    return np.strings.strip(cells)


@contextmanager
def _as_a_file_of(kind: str, config: CsvData) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise InputError(f"{kind} files need: pip install openpyxl pyarrow") from None
    except Exception as error:  # each library raises several types for a damaged file
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        cause = type(error).__name__
        with suppress(TypeError, ValueError):  # liac-arff's str() fails if the line has a %
            cause = " ".join(str(error).split())
        raise InputError(f"Cannot read {config.path} as {kind}: {cause}") from None


READERS: dict[str, Callable[[CsvData], Layout]] = {
    ".arff": _arff,
    **dict.fromkeys([".parquet", ".pq"], _parquet),
    **dict.fromkeys([".xlsx", ".xlsm"], _workbook),
    **dict.fromkeys([".xls", ".ods", ".numbers"], _old_workbook),
}
