"""The one writer of a run's folder. Use it under the folder's lock."""

import json
import math
import shutil
from collections.abc import Sequence
from typing import Any, Protocol

import yaml

from bsbench.errors import Failure
from bsbench.runs.files import append_csv, write_atomically, write_csv
from bsbench.runs.folder import FORMAT, Row, RunFolder, Summary
from bsbench.runs.reader import DamagedError, has_result, read_summary


class Logger(Protocol):
    """Somewhere else that the rows of metrics.csv go."""

    def add(self, row: Row) -> None: ...

    def close(self) -> None: ...


class RunWriter:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.summary: Summary = {}  # without the last row of metrics.csv, which `save` adds
        self.loggers: list[Logger] = []
        self.rows: list[Row] = []  # of metrics.csv
        self._columns: dict[str, Any] = {}

    def clear(self) -> None:
        for path in self.folder.own_files:
            path.unlink()

    def begin(self, config: dict[str, Any], **facts: Any) -> None:
        """Write the config and a new summary. The checkpoint has what an earlier start found."""
        self.folder.path.mkdir(exist_ok=True)
        dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
        write_atomically(self.folder.config, yaml.dump(config, Dumper=dumper, sort_keys=False))
        self.save(status="running", error=None, **facts)

    def start_from(self, other: RunFolder) -> None:
        """Copy another run's checkpoint, and the range test that belongs to it."""
        self.folder.path.mkdir(exist_ok=True)
        for path in other.range_test, other.range_trials, other.range_plot, other.checkpoint:
            if path.exists():
                write_atomically(self.folder.path / path.name, path.read_bytes())

    def take_over(self) -> None:
        """Go on from the summary of the process that began the run, or that died in it."""
        self.summary = read_summary(self.folder)

    def record(self, **facts: Any) -> None:
        """Add facts to the summary, which is written when it is next saved."""
        self.summary |= facts

    def log(self, row: Row) -> None:
        if row.keys() <= self._columns.keys():
            self.rows.append(row)
            append_csv(self.folder.metrics, list(self._columns), row)
        else:
            self.replace_log([*self.rows, row])
        for logger in self.loggers:
            logger.add(row)

    def replace_log(self, rows: Sequence[Row]) -> None:
        self.rows = list(rows)
        self._columns = {column: None for row in rows for column in row}
        write_csv(self.folder.metrics, rows)

    def add_logger(self, logger: Logger) -> None:
        self.loggers.append(logger)
        for row in self.rows:
            logger.add(row)

    def write_networks(self, rows: Sequence[Row]) -> None:
        write_csv(self.folder.simulations, rows)

    def write_range_test(self, curve: Sequence[Row], trials: Sequence[Row]) -> None:
        write_csv(self.folder.range_test, curve)
        write_csv(self.folder.range_trials, trials)

    def write_range_plot(self, png: memoryview) -> None:
        write_atomically(self.folder.range_plot, png)

    def save_checkpoint(self, content: memoryview) -> None:
        write_atomically(self.folder.checkpoint, content)

    def drop_checkpoint(self) -> None:
        self.folder.checkpoint.unlink(missing_ok=True)

    def save(self, **facts: Any) -> None:
        """Write the summary."""
        self.summary = {"format": FORMAT} | self.summary | facts | {"format": FORMAT}
        latest = self.rows[-1] | {"metrics_rows": len(self.rows)} if self.rows else {}
        strict = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            # An optimizer's own column must not replace a fact of the same name.
            for key, value in (self.summary | latest | self.summary).items()
        }
        write_atomically(self.folder.summary, json.dumps(strict, indent=2, allow_nan=False) + "\n")

    def close(self) -> None:
        while self.loggers:
            self.loggers.pop().close()


def drop_damaged_summary(folder: RunFolder) -> bool:
    """Delete a summary that is not whole, so that the run is restored from its checkpoint."""
    try:
        read_summary(folder)
    except DamagedError:
        folder.summary.unlink()
        return True
    return False


def mark_unfinished(folder: RunFolder, failure: Failure | None) -> Failure | None:
    """Record that a run has failed or was stopped. Return the failure, or any that came before."""
    writer = RunWriter(folder)
    writer.take_over()
    if failure and writer.summary.get("failure") == "stalled":
        return Failure("stalled", writer.summary["error"])
    if writer.summary.get("status") in ("running", "interrupted"):
        if failure:
            writer.save(status="failed", error=failure.message, failure=failure.kind)
        else:
            writer.save(status="interrupted")
    return failure


def adopt_finished_rerun(folder: RunFolder) -> bool:
    """Put a forced run's files in the place of the old ones. Safe to repeat after any crash."""
    rerun = folder.rerun
    if not has_result(rerun):
        return False
    folder.path.mkdir(exist_ok=True)
    if folder.summary.exists():  # it goes last, so none of these files is the rerun's yet
        for path in folder.own_files:
            path.unlink()
    for path in sorted(rerun.path.iterdir(), key=lambda path: path == rerun.summary):
        shutil.move(path, folder.path / path.name)
    rerun.path.rmdir()
    return True
