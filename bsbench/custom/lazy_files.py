"""Notice a change to the files that a Dataset opens only when it needs them."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from bsbench.custom.opened_files import Recording

# Up to both of these, files go by their content. More would take too long, and go by their dates.
MAX_READ_FILES, MAX_READ_BYTES = 20_000, 256 << 20
MAX_PATH_LENGTH = 255


def lazy_files_digest(dataset: Any, opened: Recording, has_read_files: bool) -> bytes:
    """Return a digest of the files that a Dataset may read, given those that a sample opened.

    It is empty if there are none. A library in C opens files unseen, so then the paths that the
    Dataset holds are used, and also its folders unless it `has_read_files` as it was built.
    """
    files = set(_like(opened.read - opened.written))
    if not files and not has_read_files:
        for path in _held_paths(dataset, set()):
            if path.is_file():
                files.add(path)
            elif not Path.cwd().is_relative_to(path):  # which would include the runs
                files.update(each for each in path.rglob("[!.]*") if each.is_file())
    found = [(path, path.stat()) for path in sorted(files - opened.written)]
    is_small = len(found) <= MAX_READ_FILES and sum(s.st_size for _, s in found) <= MAX_READ_BYTES
    digest = hashlib.sha256()
    for path, status in found:
        digest.update(f"{path.name} {status.st_size}".encode())
        digest.update(path.read_bytes() if is_small else str(status.st_mtime_ns).encode())
    return digest.digest() if found else b""


def _like(paths: set[Path]) -> Iterator[Path]:
    """Yield all files with the suffix and depth of some of these, below the folder they share."""
    folders = defaultdict(list)
    for path in paths:
        folders[path.suffix, len(path.parts)].append(path.parent)
    for (suffix, depth), parents in folders.items():
        shared = Path(os.path.commonpath(parents))
        pattern = "*/" * (depth - len(shared.parts) - 1) + f"[!.]*{suffix}"
        yield from (path for path in shared.glob(pattern) if path.is_file())


def _held_paths(value: Any, seen: set[int]) -> Iterator[Path]:
    if isinstance(value, str | Path):
        if 0 < len(str(value)) <= MAX_PATH_LENGTH and os.path.exists(value):  # noqa: PTH110
            yield Path(value).absolute()
    elif isinstance(value, list | tuple):
        # A long list is of paths throughout, or not at all.
        if len(value) < 10 or any(_held_paths(value[0], set(seen))):
            for item in value:
                yield from _held_paths(item, seen)
    elif (isinstance(value, Dataset) or not seen) and id(value) not in seen:
        seen.add(id(value))
        for item in getattr(value, "__dict__", {}).values():
            yield from _held_paths(item, seen)
