"""These helpers are shared by the readers of users' files."""

import codecs
import gzip
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import chardet

from bsbench.errors import InputError, is_out_of_memory


class Text(NamedTuple):
    content: str
    remark: str  # names the encoding; empty for UTF-8


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Return a file's bytes, decompressed if its name ends in .gz."""
    if path.stat().st_size <= max_bytes:
        try:
            with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
                if file.seek(max_bytes) < max_bytes or not file.read(1):
                    file.seek(0)
                    return file.read()
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"Cannot unpack {path}: {error}.") from None
    raise InputError(f"{path} is over the limit of {max_bytes >> 30} GB; data is held in memory.")


def read_text(path: Path, max_bytes: int, encoding: str | None) -> Text:
    raw = read_bytes(path, max_bytes)
    era = chardet.EncodingEra.MODERN_WEB
    encoding = encoding or chardet.detect(raw, encoding_era=era, max_bytes=len(raw) + 1)["encoding"]
    if encoding is None:
        raise InputError(
            f"{path} is not a text file that bsbench knows. Unpack it, or set dataset.encoding."
        )
    try:
        content = raw.decode(encoding)
    except LookupError:
        raise InputError(f"dataset.encoding={encoding} is unknown. Try utf-8 or cp1252.") from None
    except UnicodeError as error:
        raise InputError(f"{path} is not {encoding} ({error}). Set dataset.encoding.") from None
    is_utf8 = codecs.lookup(encoding).name in ("ascii", "utf-8", "utf-8-sig")
    return Text(
        content.removeprefix("\ufeff").replace("\0", ""),  # fixed-width exports pad with these
        "" if is_utf8 else f"{path.name} is read as {encoding}; dataset.encoding changes that.",
    )


def visible(folder: Path) -> list[Path]:
    """Return a folder's sorted entries, without hidden files and macOS's archive metadata."""
    entries = (path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    return sorted(entries)


def some_of(items: Sequence[object], limit: int = 12) -> str:
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(str, items[:limit])) + more


def suffix_of(path: Path) -> str:
    """Return the suffix that tells a file's format, which a .gz may follow."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def reading_as(kind: str, path: Path) -> Iterator[None]:
    """Turn whatever a library raises for a damaged file into one line."""
    try:
        yield
    except ImportError:
        raise InputError(f"{kind} files need: pip install openpyxl pyarrow") from None
    except Exception as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        cause = type(error).__name__
        with suppress(TypeError, ValueError):  # liac-arff's str() fails if the line has a %
            cause = " ".join(str(error).split())
        raise InputError(f"Cannot read {path} as {kind}: {cause}") from None
