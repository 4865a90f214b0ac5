"""A comparison's record: which runs it is made of. Every number stays in those runs' folders."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from bsbench.errors import RunError
from bsbench.runs.files import write_atomically
from bsbench.runs.folder import Summary


class Trial(BaseModel):
    settings: dict[str, Any]
    run: str  # like every run here, a folder beside the record
    crashed: bool = False  # at a rate above the best, so it counts as diverged


class Entry(BaseModel):
    """An optimizer on a task."""

    name: str
    rate: str | None  # the name of its learning rate
    lists: dict[str, list[Any]]  # the other settings that could be tuned
    range_test: str | None = None
    trials: list[Trial] = []
    chosen: dict[str, Any] = {}
    is_bracketed: bool = False
    finals: list[str] = []
    error: str = ""  # why it has no result


class Contest(BaseModel):
    """A task."""

    name: str
    tune_on: Literal["loss", "metric"]
    steps: int
    entries: list[Entry]
    ladder: dict[float, list[str]] = {}  # the baseline's runs, by their share of the budget


class Comparison(BaseModel):
    format: Literal[2] = 2
    name: str
    command: list[str]
    baseline: int  # its place among a task's entries
    trials: int
    tuning_seed: int
    seeds: list[int]
    contests: list[Contest]
    ended: str = ""


def tuning_score(summary: Summary, tune_on: str) -> float:
    """Lower is better, and a run without a result is the worst."""
    name = "loss" if tune_on == "loss" else summary.get("metric")
    score = summary.get(f"val_{name}") if summary.get("status") == "finished" else None
    if score is None:
        return math.inf
    return -score if name != "loss" and summary["higher_is_better"] else score


def write_comparison(folder: Path, comparison: Comparison) -> Path:
    """It replaces an earlier one of the same suite or task."""
    name = re.sub(r"[^\w+-]+", "-", comparison.name)[:100]
    path = folder / f"comparison-{name}.json"
    write_atomically(path, comparison.model_dump_json(indent=1) + "\n")
    return path


def read_comparisons(root: Path) -> Iterator[tuple[Path, Comparison | RunError]]:
    """Every record at or below a folder, or what is wrong with it."""
    for path in sorted(root.rglob("comparison-*.json")):
        try:
            yield path, Comparison.model_validate_json(path.read_bytes())
        except OSError, ValidationError:
            yield path, RunError("It cannot be read. Run its `bsbench compare` again.")
