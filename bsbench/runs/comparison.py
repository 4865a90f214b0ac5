"""A comparison's record, which lists the runs that it is made of and holds none of their scores."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import BaseModel, Field

from bsbench.bracket import has_learnt
from bsbench.config.schema import Role
from bsbench.errors import Failure, InputError, RunError
from bsbench.runs.files import write_atomically
from bsbench.runs.folder import RunFolder, Summary
from bsbench.runs.identity import FACTS
from bsbench.runs.migrate import lift_comparison
from bsbench.runs.reader import read_summary

FORMAT = 3
BRACKET = 3  # the best rung of a walk and its two neighbours, which alone count as trials
TRIALS_FOLDER = "trials"  # for every run but the final ones
UNFINISHED = ".unfinished"  # in the name of a record's file, so that an earlier result stays whole

type Purpose = Literal["range test", "trial", "final", "ladder", "untuned"]


class ComparisonRun(BaseModel):
    """One run's part in a comparison."""

    task: str
    optimizer: str
    search: int  # the seed of the final run that it serves
    purpose: Purpose
    seed: int
    point: dict[str, Any] = {}  # the values of the settings that are tuned
    position: list[float] = Field([], exclude=True)  # the same, as the search sees them
    rung: int | None = None  # on the ladder of rates, if it is part of a walk along that
    share: float = 1.0  # of the task's budget
    run: str = ""  # its folder, from where the record is
    failure: Failure | None = None
    summary: Summary | None = Field(None, exclude=True)  # None while it is under way

    @property
    def entry(self) -> tuple[str, str]:
        return self.task, self.optimizer

    def is_of_search(self, other: ComparisonRun) -> bool:
        return (self.entry, self.search) == (other.entry, other.search)

    @property
    def is_fatal(self) -> bool:
        """Return whether it ends its optimizer's runs. A trial's crash is only the worst score."""
        if not self.failure or self.purpose == "untuned":
            return False
        return (self.purpose, self.failure.kind) != ("trial", "crash")


class OptimizerRecord(BaseModel):
    """What was tuned for one optimizer on one task."""

    rate: str | None  # the name of its learning rate
    space: dict[str, str]  # the other settings that were tuned, each with its range in words
    untuned: list[str] = []  # its other numeric settings
    description: str = ""  # for the methods paragraph: how it was treated unlike the others
    objection: str = ""  # why it gets no verdict, beside what its runs show
    is_listed: bool = True  # if not, it is a stored rival that the suite added


class TaskRecord(BaseModel):
    tune_on: Literal["loss", "metric"]
    steps: int
    seeds: list[int]
    optimizers: dict[str, OptimizerRecord]
    # Seconds per epoch of gradients, in each of several rounds that the optimizers took in turns.
    timings: dict[str, list[float]] = {}
    peak_bytes: dict[str, int] = {}  # that tensors took in a step, without the data


class Record(BaseModel):
    format: int
    name: str
    command: list[str]
    baseline: str
    trials: int
    tasks: dict[str, TaskRecord]
    digests: list[str]  # one for each thing that it measures, such as an optimizer on a task
    runs: list[ComparisonRun] = []
    untuned: list[ComparisonRun] = []  # each optimizer as it comes, beside the comparison proper
    before_edit: list[ComparisonRun] = []  # of each edited optimizer's previous version
    tuned_once: str = ""  # if one search served all seeds, how that was done
    started: str = ""
    ended: str = ""

    def covers(self, other: Record) -> bool:
        """Return whether this comparison shows all that the other does, and so may replace it."""
        return (
            self.tasks.keys() == other.tasks.keys()
            and self.trials >= other.trials
            and bool(self.trials) == bool(other.trials)
            and self.tuned_once == other.tuned_once
            and all(set(t.seeds) >= set(other.tasks[name].seeds) for name, t in self.tasks.items())
            and set(self.digests) >= set(other.digests)
        )


def tuning_score(summary: Summary, tune_on: str) -> float:
    """Return the score that a search minimises. A run without a result has the worst."""
    name = "loss" if tune_on == "loss" else summary.get("metric")
    score = summary.get(f"val_{name}") if summary.get("status") == "finished" else None
    if score is None:
        return math.inf
    return -score if name != "loss" and summary["higher_is_better"] else score


def run_has_learnt(summary: Summary) -> bool:
    return has_learnt(tuning_score(summary, "loss"), summary.get("start_loss") or 0.0)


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
        if isinstance(earlier := _read(_path(folder, record.name)), Record):
            record.before_edit = list(_before_edit(folder, earlier, record))
        _write(_path(folder, record.name), record)
        _path(folder, record.name, UNFINISHED).unlink(missing_ok=True)


def read_comparisons(root: Path) -> Iterator[tuple[Path, Record | RunError]]:
    """Yield every record at or below a folder, or what is wrong with it."""
    for path in sorted(root.rglob("comparison-*.json")):
        yield path, _read(path)


def _before_edit(folder: Path, earlier: Record, record: Record) -> Iterator[ComparisonRun]:
    """Yield the runs of the last other version of each optimizer, on a task that is unchanged."""

    def facts(runs: list[ComparisonRun]) -> Summary:
        for run in runs:
            with suppress(RunError):
                if run.purpose == "final" and (found := read_summary(RunFolder(folder / run.run))):
                    return found
        return {}

    for entry in dict.fromkeys(run.entry for run in record.runs):
        now = facts([run for run in record.runs if run.entry == entry])
        for runs in earlier.runs, earlier.before_edit:
            its = [run for run in runs if run.entry == entry and run.share == 1]
            then = facts(its)
            is_comparable = all(then.get(k) == now.get(k) for k in FACTS if FACTS[k] is Role.TASK)
            # A version that failed has no final runs, and the one before it stays the previous.
            if then and (not now or then.get("optimizer_code") != now.get("optimizer_code")):
                yield from its if is_comparable or not now else []
                break


def _may_take(folder: Path, name: str, record: Record) -> bool:
    paths = [_path(folder, name), _path(folder, name, UNFINISHED)]
    stored = [_read(path) for path in paths if path.exists()]
    return all(isinstance(other, Record) and record.covers(other) for other in stored)


def _path(folder: Path, name: str, state: str = "") -> Path:
    return folder / f"comparison-{re.sub(r'[^\w+-]+', '-', name)[:100]}{state}.json"


def _write(path: Path, record: Record) -> None:
    write_atomically(path, record.model_dump_json(indent=1, exclude_defaults=True) + "\n")


def _read(path: Path) -> Record | RunError:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            return RunError(f"It has format {stored['format']}. Upgrade bsbench to read it.")
        return Record.model_validate(lift_comparison(stored, path.parent))
    except OSError, ValueError, LookupError, TypeError:
        return RunError("It cannot be read. Delete it, and run its `bsbench compare` again.")
