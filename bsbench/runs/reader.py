"""The one reader of a run's folder. Nothing that a folder names is imported or run."""

import csv
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from bsbench.errors import RunError
from bsbench.runs.folder import FORMAT, RESULT_STATUSES, Columns, RunFolder, Summary, find_runs
from bsbench.runs.migrate import lift_metrics, lift_run

REMEDY = "Run its command again to restore it."
CONFIG_KEYS = ("dataset", "model", "optimizer", "trainer", "seed", "simulations", "force")
NETWORK_COLUMNS = ("simulation", "fold", "evaluations", "status", "cpu_seconds")


class DamagedError(RunError):
    """A file is damaged, and the run's checkpoint can restore it."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{path.name} {problem}. {REMEDY}")
        self.fault = f"{path.name} {problem}"


@dataclass(frozen=True, eq=False)
class StoredRun:
    """A run in today's format, whichever one it was stored in."""

    folder: RunFolder
    status: str  # the summary's, or `died`
    summary: Summary
    config: dict[str, Any]
    metrics: Columns  # empty for a run that is unfinished, and may be writing them
    networks: Columns  # a finished cross-validation's simulations.csv


def read_summary(folder: RunFolder) -> Summary:
    """Return the summary as it is stored, which is empty if the run has not started."""
    try:
        summary = json.loads(folder.summary.read_bytes())
        stored_format, _ = int(summary["format"]), summary["status"]
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise RunError(f"{folder.summary} cannot be read: {error.strerror}.") from error
    except (ValueError, TypeError, KeyError) as error:
        raise DamagedError(folder.summary, "is damaged") from error
    if stored_format > FORMAT:
        raise RunError(f"{folder.path} has format {stored_format}. Upgrade bsbench to read it.")
    return summary


def has_result(folder: RunFolder) -> bool:
    return read_summary(folder).get("status") in RESULT_STATUSES


def read_run(folder: RunFolder) -> StoredRun:
    """Read a run, or raise a RunError that says what is wrong with it and what to do."""
    summary = read_summary(folder)
    if not summary:
        raise DamagedError(folder.summary, "is missing")
    if summary["status"] == "running" and not folder.is_live():
        summary = read_summary(folder)  # it may have just ended
        status = "died" if summary["status"] == "running" else summary["status"]
    else:
        status = summary["status"]
    summary, config = lift_run(summary, _read_config(folder.config))
    metrics: Columns = {}
    networks: Columns = {}
    if status == "finished" and summary.get("command") != "lr-range-test":
        needed = ("epoch", "seconds", "gradient_passes")
        metrics = read_table(folder.metrics, needed, summary.get("metrics_rows"))
        if config["dataset"].get("folds"):
            networks = read_table(folder.simulations, NETWORK_COLUMNS, summary.get("networks"))
    return StoredRun(
        folder, status, summary, config, lift_metrics(metrics, summary, config), networks
    )


def read_runs(root: Path) -> Iterator[tuple[str, StoredRun | RunError]]:
    """Yield every run at or below a folder by its name there, or what is wrong with it."""
    for folder in find_runs(root):
        name = folder.path.name if folder.path == root else folder.path.relative_to(root).as_posix()
        try:
            yield name, read_run(folder)
        except RunError as error:
            yield name, error


def read_log_so_far(folder: RunFolder, summary: Summary, config: dict[str, Any]) -> Columns:
    """Return the whole rows of metrics.csv, also for a run that is unfinished or has diverged."""
    text = folder.metrics.read_text("utf-8-sig", "replace") if folder.metrics.exists() else ""
    return lift_metrics(_parse(folder.metrics, text[: text.rfind("\n") + 1]), summary, config)


def read_table(path: Path, needed: tuple[str, ...], rows: int | None) -> Columns:
    try:
        text = path.read_text("utf-8-sig", "replace")
    except OSError as error:
        raise DamagedError(path, f"cannot be read: {error.strerror}") from None
    table = _parse(path, text) if text.endswith("\n") else {}
    if not table.keys() >= set(needed) or len(table[needed[0]]) != rows:
        raise DamagedError(path, f"does not hold {rows} whole rows")
    return table


def _parse(path: Path, text: str) -> Columns:
    try:
        return {
            name: cells if name == "status" else [float(cell or math.nan) for cell in cells]
            for name, *cells in zip(*filter(None, csv.reader(text.splitlines())), strict=True)
        }
    except ValueError, csv.Error:
        raise DamagedError(path, "is not a table of numbers") from None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except OSError as error:
        raise DamagedError(path, f"cannot be read: {error.strerror}") from None
    except yaml.YAMLError:
        config = None
    is_whole = isinstance(config, dict) and all(config.get(k) is not None for k in CONFIG_KEYS)
    if not is_whole or not all(isinstance(config[key], dict) for key in CONFIG_KEYS[:4]):
        raise DamagedError(path, "is not a whole config")
    return config
