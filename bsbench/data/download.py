"""Verified, atomic downloads, and the checks on files that are already there."""

import gzip
import hashlib
import shutil
import sys
import tarfile
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pooch
from filelock import FileLock

from bsbench.errors import InputError

ROUNDS = 3  # how often every address is tried
PAUSE_SECONDS = 1.0


@dataclass(frozen=True)
class Remote:
    path: str  # where it lands, under the data folder
    urls: Sequence[str]
    checksum: str  # "algorithm:hex digits"
    unpacks_to: Sequence[str] = ()  # for an archive: the files that we take from it


def provide(remote: Remote, data_dir: Path) -> list[Path]:
    """The remote's usable files, fetched and unpacked first if any is missing."""
    target = data_dir / remote.path
    wanted = [data_dir / name for name in remote.unpacks_to or [remote.path]]
    if all(path.exists() for path in wanted):
        return wanted
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock")):
            if not target.exists():
                _download(remote, target)
            verify(target, remote.checksum)
            for path in wanted:
                if not path.exists():
                    _unpack(target, path)
    except OSError as error:
        raise InputError(
            f"Cannot write to {target.parent}: {error.strerror}. Set data_dir to another folder."
        ) from error
    return wanted


def verify(path: Path, checksum: str) -> None:
    algorithm, expected = checksum.split(":")
    with path.open("rb") as file:
        if hashlib.file_digest(file, algorithm).hexdigest() != expected:
            raise damaged(path, "its checksum is wrong")


def damaged(path: Path, evidence: str) -> InputError:
    return InputError(f"{path} is short or damaged ({evidence}). Delete it and run again.")


def _download(remote: Remote, target: Path) -> None:
    pooch.get_logger().setLevel("WARNING")
    on_terminal = sys.stderr.isatty()
    for attempt in range(ROUNDS):
        time.sleep(attempt * PAUSE_SECONDS)
        for url in remote.urls:
            try:
                # pooch checks the sum in a temporary file, and only then renames it.
                pooch.retrieve(
                    url, remote.checksum, target.name, target.parent, progressbar=on_terminal
                )
            except (OSError, ValueError) as error:
                cause = "wrong checksum" if type(error) is ValueError else type(error).__name__
            else:
                print(f"Downloaded {target}", file=sys.stderr)
                return
    raise InputError(
        f"Could not download {remote.urls[0]} ({cause}). Fetch it elsewhere and save it as {target}"
    )


def _unpack(archive: Path, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".unpacking-") as scratch:
        partial = Path(scratch, path.name)
        with partial.open("wb") as file:
            if archive.name.endswith(".tar.gz"):
                with tarfile.open(archive) as tar:
                    member = tar.extractfile(path.relative_to(archive.parent).as_posix())
                    assert member is not None
                    shutil.copyfileobj(member, file)
            else:
                file.write(gzip.decompress(archive.read_bytes()))
        partial.replace(path)
