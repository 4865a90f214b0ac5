"""Map files of token numbers, as nanoGPT, modded-nanogpt and NumPy write them."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from bsbench.config.schema import OwnTextData
from bsbench.data.questions import Questions
from bsbench.data.user_files import reading_as
from bsbench.errors import InputError
from bsbench.progress import Progress

# modded-nanogpt and llm.c start with 256 int32: a magic number, a version and the token count.
HEADER_BYTES = 1024
TYPE_BY_MAGIC = {20240520: "<u2", 20240801: "<u4"}
SCAN_TOKENS = 1 << 22
WORTH_REMEMBERING = 1 << 22  # tokens; a smaller file is scanned in no time


class TokenFile(NamedTuple):
    path: Path
    dtype: np.dtype
    offset: int  # of the first token, in bytes
    size: int

    def read(self, places: NDArray | slice) -> NDArray:
        """Map the file for this one read, or every page ever touched would count as our memory."""
        return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, (self.size,))[places])


@dataclass(frozen=True)
class MappedTokens:
    """These are a span of the tokens in some files, which are taken to follow one another."""

    files: Sequence[TokenFile]
    span: range

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, part: slice) -> Self:
        return replace(self, span=self.span[part])

    def take(self, places: NDArray) -> NDArray:
        """Return the tokens at these places within the span, as int64."""
        starts = np.cumsum([0, *(file.size for file in self.files)]) - self.span.start
        owners = np.searchsorted(starts, places, side="right") - 1
        tokens = np.empty(places.shape, np.int64)
        for owner in np.unique(owners):
            is_its = owners == owner
            tokens[is_its] = self.files[owner].read(places[is_its] - starts[owner])
        return tokens


class Scan(NamedTuple):
    digest: str
    highest: int


def open_tokens(path: Path, questions: Questions[OwnTextData]) -> TokenFile:
    with path.open("rb") as file:
        opening = file.read(1 << 16)
    if opening.startswith(np.lib.format.MAGIC_PREFIX):
        return _npy(path)
    if opening.startswith((b"PK\3\4", b"\x1f\x8b\x08")) or path.suffix.lower() != ".bin":
        raise InputError(f"{path} is not a plain array. Unpack it, or use NumPy's save().")
    length = path.stat().st_size
    if dtype := TYPE_BY_MAGIC.get(int.from_bytes(opening[:4], "little")):
        size = int.from_bytes(opening[8:12], "little")
        if length != HEADER_BYTES + size * np.dtype(dtype).itemsize:
            raise InputError(f"{path} does not have the {size:,} tokens that its header counts.")
        return TokenFile(path, np.dtype(dtype), HEADER_BYTES, size)

    width = questions.config.token_bytes or 2
    if not questions.config.token_bytes and (other := _other_width(opening)):
        raise questions.error(
            f"{path.name} seems to have {other} byte(s) a token, and not the usual 2.",
            token_bytes=other,
        )
    if length % width:
        raise InputError(
            f"{path} does not hold whole tokens of {width} bytes. Check that it is complete, or "
            "set dataset.token_bytes."
        )
    return TokenFile(path, np.dtype(f"<u{width}"), 0, length // width)


def _npy(path: Path) -> TokenFile:
    with reading_as("a NumPy array", path):
        array = np.lib.format.open_memmap(path, "r")
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise InputError(
            f"{path} must hold whole numbers in C order, to be read as tokens. Its type is "
            f"{array.dtype}, and its shape {array.shape}."
        )
    return TokenFile(path, array.dtype, array.offset, array.size)


def _other_width(opening: bytes) -> int | None:
    """Return how many bytes a token seems to have, unless that is 2."""
    if len(opening) > 4096 and 0 not in opening:  # any token below 256 would have a zero byte
        return 1
    # The upper half of a wide token is all but zero.
    for width in 8, 4:
        halves = np.frombuffer(opening, "<u2", len(opening) // width * width // 2)
        lower, upper = halves[:: width // 2], halves.reshape(-1, width // 2)[:, width // 4 :]
        if len(lower) and upper.max() < min(16, lower.max() / 4):
            return width
    return None


def scan(file: TokenFile, data_dir: Path, progress: Progress) -> Scan:
    """Return a file's digest and highest token. A large file is read once until it changes."""
    if file.size < WORTH_REMEMBERING:
        return _scan(file, progress)
    stat = file.path.stat()
    state = file.path.resolve(), file.dtype.str, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    record = data_dir / "tokens" / f"{hashlib.sha256(repr(state).encode()).hexdigest()}.json"
    with suppress(OSError, ValueError, TypeError):
        found = Scan(*json.loads(record.read_bytes()))
        progress.advance(file.size, took_time=False)
        return found
    found = _scan(file, progress)
    with suppress(OSError):  # a data_dir that is read-only costs only time
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(found), "utf-8")
    return found


def _scan(file: TokenFile, progress: Progress) -> Scan:
    digest, highest = hashlib.sha256(), 0
    for start in range(0, file.size, SCAN_TOKENS):
        tokens = file.read(slice(start, start + SCAN_TOKENS))
        if tokens.dtype.kind == "i" and tokens.min() < 0:
            raise InputError(f"{file.path} has the token {tokens.min()}, which is below 0.")
        highest = max(highest, int(tokens.max()))
        # The same tokens have the same digest, however wide they are in the file.
        digest.update(tokens.astype("<u2" if highest < 1 << 16 else "<u4", copy=False).data)
        progress.advance(len(tokens))
    return Scan(digest.hexdigest(), highest)
