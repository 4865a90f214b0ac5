"""Download files atomically, and verify both new and existing ones by their checksums."""

import gzip
import hashlib
import shutil
import tarfile
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
lazy import requests

from bsbench.errors import InputError
from bsbench.progress import Progress, note

ROUNDS = 3  # give up after this many passes over the URLs with no progress
PAUSE_SECONDS = 1.0
TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Remote:
    path: str  # where it lands, under the data folder
    urls: Sequence[str]
    checksum: str  # "algorithm:hex digits"
    unpacks_to: Sequence[str] = ()  # for an archive: the files that we take from it


def provide(remote: Remote, data_dir: Path) -> list[Path]:
    """Return the paths of a remote's files, downloading and unpacking any that are missing."""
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
    if not _matches(path, checksum):
        raise damaged(path, "its checksum is wrong")


def damaged(path: Path, evidence: str) -> InputError:
    return InputError(f"{path} is short or damaged ({evidence}). Delete it and run again.")


def _matches(path: Path, checksum: str) -> bool:
    algorithm, expected = checksum.split(":")
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest() == expected


def _download(remote: Remote, target: Path) -> None:
    """Download a file. A partial download is kept, so a retry or a later command resumes it."""
    partial = target.with_name(f".{target.name}.partial")
    failures = furthest = 0
    while failures < ROUNDS:
        time.sleep(failures * PAUSE_SECONDS)
        failures += 1
        for url in remote.urls:
            try:
                _fetch_rest(url, partial, target.name)
            except requests.RequestException as error:
                cause = type(error).__name__
                if partial.exists() and partial.stat().st_size > furthest:
                    failures, furthest = 0, partial.stat().st_size
                continue
            if _matches(partial, remote.checksum):
                partial.replace(target)
                note(f"Downloaded {target}")
                return
            partial.unlink()
            cause = "wrong checksum"
    raise InputError(
        f"Could not download {remote.urls[0]} ({cause}). Fetch it elsewhere and save it as {target}"
    )


def _fetch_rest(url: str, partial: Path, name: str) -> None:
    have = partial.stat().st_size if partial.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as answer:
        if have and answer.status_code == requests.codes.range_not_satisfiable:
            return  # the partial file is already complete
        answer.raise_for_status()
        if answer.status_code != requests.codes.partial_content:
            have = 0  # this server can only start over
        rest = int(answer.headers.get("Content-Length", 0))
        progress = Progress(name, (have + rest) >> 10 if rest else None, have >> 10, unit="kB")
        with progress, partial.open("ab" if have else "wb") as file:
            for chunk in answer.iter_content(1 << 12):
                file.write(chunk)
                progress.advance(len(chunk) >> 10)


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
