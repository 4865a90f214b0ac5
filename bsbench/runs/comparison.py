"""A comparison's record, which lists the runs that it is made of and holds none of their scores."""

import itertools
import json
import math
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import BaseModel, Field

from bsbench.errors import Failure, InputError, RunError
from bsbench.runs.files import write_atomically
from bsbench.runs.folder import Summary
from bsbench.runs.migrate import lift_comparison

FORMAT = 3
UNFINISHED = ".unfinished"  # in the name of a record's file, so that an earlier result stays whole

type Purpose = Literal["range test", "trial", "final", "ladder"]


class ComparisonRun(BaseModel):
    """One run's part in a comparison."""

    task: str
    optimizer: str
    purpose: Purpose
    seed: int
    point: dict[str, Any] = {}  # the values of the settings that are tuned
    share: float = 1.0  # of the task's budget
    bracketed: bool = False  # whether the trials behind it found a worse rate on both sides
    run: str = ""  # its folder, which is beside the record
    failure: Failure | None = None
    summary: Summary | None = Field(None, exclude=True)  # None while it is under way


class OptimizerRecord(BaseModel):
    """What was tuned for one optimizer on one task."""

    rate: str | None  # the name of its learning rate
    space: dict[str, list[Any]]  # the other settings that could be tuned
    description: str = ""  # for the methods paragraph: how it was treated unlike the others


class TaskRecord(BaseModel):
    tune_on: Literal["loss", "metric"]
    steps: int
    optimizers: dict[str, OptimizerRecord]


class Record(BaseModel):
    format: int = FORMAT
    name: str
    command: list[str]
    baseline: str
    trials: int
    tuning_seed: int
    seeds: list[int]
    tasks: dict[str, TaskRecord]
    digests: list[str]  # one for each thing that it measures, such as an optimizer on a task
    runs: list[ComparisonRun] = []
    started: str = ""
    ended: str = ""

    def errors(self) -> dict[tuple[str, str], str]:
        """Return why any optimizer failed on a task. A search may go on after a trial's crash."""
        last = {(run.task, run.optimizer): run for run in self.runs}
        return {
            (run.task, run.optimizer): run.failure.message
            for run in reversed(self.runs)
            if run.failure and (run.purpose != "trial" or run is last[run.task, run.optimizer])
        }

    def covers(self, other: Record) -> bool:
        """Return whether this comparison shows all that the other does, and so may replace it."""
        return (
            self.tasks.keys() == other.tasks.keys()
            and self.trials >= other.trials
            and set(self.seeds) >= set(other.seeds)
            and {*self.digests, shlex.join(self.command)} >= set(other.digests)
        )


def tuning_score(summary: Summary, tune_on: str) -> float:
    """Return the score that a search minimises. A run without a result has the worst."""
    name = "loss" if tune_on == "loss" else summary.get("metric")
    score = summary.get(f"val_{name}") if summary.get("status") == "finished" else None
    if score is None:
        return math.inf
    return -score if name != "loss" and summary["higher_is_better"] else score


def begin_comparison(folder: Path, record: Record, is_named: bool) -> None:
    """Store a record before its first run. Unless the user named it, it takes a name of its own."""
    try:
        (folder / ".locks").mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".locks" / "comparisons.lock"):
            numbered = (f"{record.name}-{number}" for number in itertools.count(2))
            record.name = next(
                name
                for name in itertools.chain([record.name], numbered)
                if is_named or _may_take(folder, name, record)
            )
            _write(_path(folder, record.name, UNFINISHED), record)
    except OSError as error:
        advice = "Set another output_dir."
        raise InputError(f"Cannot write to {folder}: {error.strerror}. {advice}") from error


def finish_comparison(folder: Path, record: Record) -> None:
    with FileLock(folder / ".locks" / "comparisons.lock"):
        _write(_path(folder, record.name), record)
        _path(folder, record.name, UNFINISHED).unlink(missing_ok=True)


def read_comparisons(root: Path) -> Iterator[tuple[Path, Record | RunError]]:
    """Yield every record at or below a folder, or what is wrong with it."""
    for path in sorted(root.rglob("comparison-*.json")):
        yield path, _read(path)


def _may_take(folder: Path, name: str, record: Record) -> bool:
    paths = [_path(folder, name), _path(folder, name, UNFINISHED)]
    stored = [_read(path) for path in paths if path.exists()]
    return all(isinstance(other, Record) and record.covers(other) for other in stored)


def _path(folder: Path, name: str, state: str = "") -> Path:
    return folder / f"comparison-{re.sub(r'[^\w+-]+', '-', name)[:100]}{state}.json"


def _write(path: Path, record: Record) -> None:
    write_atomically(path, record.model_dump_json(indent=1) + "\n")


def _read(path: Path) -> Record | RunError:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            return RunError(f"It has format {stored['format']}. Upgrade bsbench to read it.")
        return Record.model_validate(lift_comparison(stored))
    except OSError, ValueError, LookupError, TypeError:
        return RunError("It cannot be read. Delete it, and run its `bsbench compare` again.")
