"""Take the text out of JSON Lines."""

import io
import json
from collections.abc import Iterator
from pathlib import Path

from bsbench.config.schema import OwnTextData
from bsbench.data.questions import Questions
from bsbench.data.user_files import some_of, suffix_of
from bsbench.errors import InputError

SUFFIXES = (".jsonl", ".ndjson", ".json")


def is_json_lines(path: Path, content: str) -> bool:
    """Go by the file's name or by its first line, since such files are often called .txt."""
    first = next(filter(str.strip, io.StringIO(content[:1_000_000], newline=None)), "")
    return suffix_of(path) in SUFFIXES or _record(first) is not None


def texts_of(path: Path, content: str, questions: Questions[OwnTextData]) -> Iterator[str]:
    """Yield the text of each record."""
    field, has_text = str(questions.setting("field") or "text"), False
    for number, line in enumerate(io.StringIO(content, newline=None), start=1):
        if not line.strip():
            continue
        if (record := _record(line)) is None:
            raise InputError(f"{path}, line {number}: JSON Lines needs one whole object a line.")
        if not isinstance(text := record.get(field), str):
            problem = f"line {number} of {path.name} has no text under the key {field}."
            keys = [key for key, value in record.items() if isinstance(value, str)]
            if has_text or field in record or not keys:
                raise questions.error(f"{problem} Give each record a string there.")
            raise questions.error(
                f"{problem} It has {some_of(keys)}. Name the one to train on as dataset.field.",
                field=max(keys, key=lambda key: len(record[key])),
            )
        has_text = True
        yield text


def _record(line: str) -> dict | None:
    try:
        record = json.loads(line, strict=False)
    except ValueError, RecursionError:
        return None
    return record if isinstance(record, dict) else None
