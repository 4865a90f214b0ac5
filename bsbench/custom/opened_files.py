"""Record, with an audit hook, the files that a user's code reads as it is imported and built."""

import hashlib
import os
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from bsbench.caches import per_command

CODE = (".py", ".pyc", ".so", ".pyd")  # code is tracked through its imports instead
SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share", sysconfig.get_path("stdlib"))
BLOCKS, BLOCK_BYTES = 256, 1 << 20  # a larger file is hashed by its size and this many blocks


@dataclass
class Recording:
    read: set[Path] = field(default_factory=set)
    written: set[Path] = field(default_factory=set)


_recordings: list[Recording] = []
_by_importing_module: dict[str, Recording] = defaultdict(Recording)


@contextmanager
def recording() -> Iterator[Recording]:
    _install_hook()
    _recordings.append(Recording())
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def with_files_read[T](build: Callable[[], T]) -> tuple[T, list[str]]:
    """Call `build`, and return its result and the digests of the files that it read."""
    with recording() as opened:
        built = build()
    if opened.written:  # perhaps a download or a cache, which the next command will only read
        with recording() as opened:
            built = build()
    return built, digests(opened)


@per_command  # a module is imported once, whoever asks for it later
def read_on_import(module: str) -> list[str]:
    return digests(_by_importing_module[module])


def digests(opened: Recording) -> list[str]:
    return sorted(_digest(path) for path in opened.read - opened.written if path.is_file())


def is_installed(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(path.parts))


@cache
def is_users_file(name: str) -> bool:
    """Return whether a file of code is neither Python's, an installed package's nor ours."""
    path = Path(name)
    is_ours = path.is_relative_to(Path(__file__).parents[1])
    is_pythons = name.startswith("<frozen") or path.is_relative_to(sysconfig.get_path("stdlib"))
    return not (is_ours or is_pythons or is_installed(path))


@cache  # install it once, since an audit hook cannot be removed
def _install_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _recordings or event != "open" or isinstance(arguments[0], int):
        return
    name, _, flags = arguments
    path = Path(os.fsdecode(name)).absolute()
    if path.suffix in CODE or not _is_local(path):
        return
    recordings, frame = list(_recordings), sys._getframe().f_back
    while frame is not None:
        if frame.f_code.co_name == "<module>":
            module = frame.f_globals.get("__name__", "").partition(".")[0]
            recordings.append(_by_importing_module[module])
        frame = frame.f_back
    is_written = flags & (os.O_WRONLY | os.O_APPEND | os.O_TRUNC | os.O_CREAT)
    for opened in recordings:
        (opened.written if is_written else opened.read).add(path)


def _is_local(path: Path) -> bool:
    """Return whether a file is the user's: not the system's, a package's or in a hidden folder."""
    own_parts = (
        path.relative_to(Path.cwd()).parts if path.is_relative_to(Path.cwd()) else path.parts
    )
    is_hidden = any(part.startswith(".") and part != ".." for part in own_parts[:-1])
    is_hidden |= path.parent == Path.home() and path.name.startswith(".")
    is_systems = any(map(path.is_relative_to, SYSTEM)) or "__pycache__" in own_parts
    return not (is_hidden or is_systems or is_installed(path))


def _digest(path: Path) -> str:
    size = path.stat().st_size
    digest = hashlib.sha256(f"{path.name} {size}".encode())
    with path.open("rb") as file:
        for start in range(0, size, max(size // BLOCKS, BLOCK_BYTES)):
            file.seek(start)
            digest.update(file.read(BLOCK_BYTES))
    return digest.hexdigest()
