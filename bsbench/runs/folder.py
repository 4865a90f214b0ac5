"""A run's folder: its files, its summary and its lock. docs/run-folder.md has the format."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bsbench.errors import InputError, RunError
from bsbench.runs.files import write_atomically

FORMAT = 1
RESULT_STATUSES = ("finished", "diverged", "no_bounds")  # a run with one is not run again
RERUN_SUFFIX = ".rerun"
# `is_live` holds a lock for an instant, so a run that starts at that moment has to wait a little.
LOCK_WAIT_SECONDS = 1.0

Summary = dict[str, Any]


class BusyError(Exception):
    """Another process is working on this run."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def simulations(self) -> Path:
        return self.path / "simulations.csv"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.pt"

    @property
    def range_test(self) -> Path:
        return self.path / "range_test.csv"

    @property
    def range_trials(self) -> Path:
        return self.path / "range_trials.csv"

    @property
    def rerun(self) -> "RunFolder":
        """Where a forced run works until it can replace this one."""
        return RunFolder(self.path.with_name(self.path.name + RERUN_SUFFIX))

    def read_summary(self) -> Summary:
        """Empty if the run has not started."""
        try:
            summary = json.loads(self.summary.read_bytes())
            stored_format, _ = int(summary["format"]), summary["status"]
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise RunError(
                f"{self.summary} is damaged. Delete it, and the run resumes from its checkpoint."
            ) from error
        if stored_format > FORMAT:
            raise RunError(f"{self.path} has format {stored_format}. Upgrade bsbench to read it.")
        return summary

    def has_result(self) -> bool:
        return self.read_summary().get("status") in RESULT_STATUSES

    def update_summary(self, **changes: Any) -> None:
        summary = {"format": FORMAT} | self.read_summary() | changes
        strict = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in summary.items()
        }
        write_atomically(self.summary, json.dumps(strict, indent=2, allow_nan=False) + "\n")

    @contextmanager
    def locked(self, wait: float = LOCK_WAIT_SECONDS) -> Iterator[None]:
        """The system frees the lock when its holder dies, however that happens."""
        lock = FileLock(self._lock_path)
        try:
            lock.acquire(timeout=wait)
        except Timeout:
            raise BusyError from None
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path.parent}: {error.strerror}. Set another output_dir."
            ) from error
        try:
            yield
        finally:
            lock.release()

    def is_live(self) -> bool:
        if not self._lock_path.exists():
            return False
        try:
            with self.locked(wait=0):
                return False
        except BusyError:
            return True
        except InputError:  # somebody else's folder: all we can go by is its summary
            return True

    @property
    def _lock_path(self) -> Path:
        # Outside the folder, which a forced run replaces.
        return self.path.parent / ".locks" / f"{self.path.name.removesuffix(RERUN_SUFFIX)}.lock"


def find_runs(root: Path) -> list[RunFolder]:
    """Every run at or below `root`, hidden folders aside."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Name the output_dir of your runs.")
    folders = {
        file.parent
        for name in ("summary.json", "metrics.csv")
        for file in root.rglob(name)
        if not any(part.startswith(".") for part in file.relative_to(root).parts)
    }
    return [RunFolder(folder) for folder in sorted(folders)]
