"""A run's folder: the names of its files, and its lock. docs/run-folder.md has the format."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bsbench.errors import InputError

FORMAT = 2
RESULT_STATUSES = ("finished", "diverged", "no_bounds")  # a run with one is not run again
RERUN_SUFFIX = ".rerun"
# `is_live` holds a lock for an instant, so a run that starts at that moment has to wait a little.
LOCK_WAIT_SECONDS = 1.0

Summary = dict[str, Any]
Row = dict[str, Any]  # of a CSV file
Columns = dict[str, list[Any]]  # a whole CSV file


@dataclass(frozen=True)
class Metric:
    """A task's headline score. It is stored with the run, so that nobody has to guess it."""

    name: str  # its columns are train_NAME, val_NAME and test_NAME
    higher_is_better: bool

    @property
    def sign(self) -> int:
        """Return the factor that makes a higher value the better one."""
        return 1 if self.higher_is_better else -1

    def column(self, split: str) -> str:
        return f"{split}_{self.name}"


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
    def rerun(self) -> RunFolder:
        """Return the folder where a forced run works until it can replace this one."""
        return RunFolder(self.path.with_name(self.path.name + RERUN_SUFFIX))

    @property
    def range_plot(self) -> Path:
        return self.path / "range_test.png"

    @property
    def events(self) -> list[Path]:
        """Return TensorBoard's event files."""
        return sorted(self.path.glob("events.out.tfevents.*.bsbench"))

    @property
    def own_files(self) -> list[Path]:
        """Return the files that we wrote, the summary last. Anything else here is the user's."""
        range_test = [self.range_test, self.range_trials, self.range_plot]
        logs = [*range_test, *self.events, self.metrics, self.simulations]
        return [
            path for path in [*logs, self.checkpoint, self.config, self.summary] if path.exists()
        ]

    @contextmanager
    def locked(self, wait: float = LOCK_WAIT_SECONDS) -> Iterator[None]:
        """Hold the run's lock, which the system frees however its holder dies."""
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
    """Return every run at or below `root`, hidden folders aside."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Name the output_dir of your runs.")
    found, seen = [], set()
    for folder, subfolders, files in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # a second link to it, or a loop
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if {"summary.json", "metrics.csv"} & set(files):
            found.append(RunFolder(Path(folder)))
    return found
