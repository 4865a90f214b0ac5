"""What the readers of users' files share."""

from collections.abc import Sequence
from pathlib import Path

import charset_normalizer

from bsbench.errors import InputError


def read_text(path: Path, max_bytes: int) -> str:
    if path.stat().st_size > max_bytes:
        raise InputError(
            f"{path} is over the limit of {max_bytes >> 30} GB; data is held in memory."
        )
    decoded = charset_normalizer.from_path(path).best()
    if decoded is None:
        raise InputError(f"{path} is not a text file. Unpack it, or save it as CSV or plain text.")
    return str(decoded).replace("\0", "")  # fixed-width exports pad with these


def visible(folder: Path) -> list[Path]:
    """A folder's entries, without those that operating systems leave about."""
    entries = (path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    return sorted(entries)


def some_of(items: Sequence[object], limit: int = 12) -> str:
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(str, items[:limit])) + more
