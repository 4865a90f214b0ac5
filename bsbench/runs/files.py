"""Writes that leave the old file or the new one, never half of either."""

import csv
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bsbench.errors import WriteError

Row = Mapping[str, Any]


def write_atomically(path: Path, content: bytes | memoryview | str) -> None:
    # One fixed name is enough: the run's lock keeps other writers out.
    partial = path.with_name(f".{path.name}.partial")
    with _named_on_failure(path):
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                if len(content):  # a crash cannot spoil an empty file
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    write_atomically(path, _csv_text(columns, rows, header=True) if rows else "")


def append_csv(path: Path, columns: Sequence[str], row: Row) -> None:
    """Append a row. This is not atomic, so a resumed run must write the file afresh."""
    with _named_on_failure(path), path.open("a", newline="") as file:
        file.write(_csv_text(columns, [row], header=False))


def _csv_text(columns: Sequence[str], rows: Sequence[Row], header: bool) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    if header:
        writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@contextmanager
def _named_on_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(
            f"Cannot write {path}: {error.strerror}. Fix that, then run the same command to resume."
        ) from error
