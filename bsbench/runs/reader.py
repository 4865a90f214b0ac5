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
from bsbench.runs.folder import FORMAT, RESULT_STATUSES, Metric, RunFolder, Summary, find_runs

REMEDY = "Run its command again to restore it."
CONFIG_KEYS = ("dataset", "model", "optimizer", "trainer", "seed", "simulations", "force")
NETWORK_COLUMNS = ("simulation", "fold", "evaluations", "status", "cpu_seconds")

Columns = dict[str, list[Any]]


class DamagedError(RunError):
    """A file that the run's checkpoint can restore."""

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

    @property
    def metric(self) -> Metric | None:
        """Unknown until a run has built its model."""
        name = self.summary.get("metric")
        return Metric(name, self.summary["higher_is_better"]) if name else None


def read_summary(folder: RunFolder) -> Summary:
    """As it is stored. Empty if the run has not started."""
    try:
        summary = json.loads(folder.summary.read_bytes())
        stored_format, _ = int(summary["format"]), summary["status"]
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise RunError(
            f"{folder.summary} is damaged. Delete it, and the run resumes from its checkpoint."
        ) from error
    if stored_format > FORMAT:
        raise RunError(f"{folder.path} has format {stored_format}. Upgrade bsbench to read it.")
    return summary


def has_result(folder: RunFolder) -> bool:
    return read_summary(folder).get("status") in RESULT_STATUSES


def read_run(folder: RunFolder) -> StoredRun:
    """Or a RunError that says what is wrong with it, and what to do."""
    summary = read_summary(folder)
    if not summary:
        raise DamagedError(folder.summary, "is missing")
    if summary["status"] == "running" and not folder.is_live():
        summary = read_summary(folder)  # it may have just ended
        status = "died" if summary["status"] == "running" else summary["status"]
    else:
        status = summary["status"]
    config = _read_config(folder.config)
    metrics: Columns = {}
    networks: Columns = {}
    if summary["format"] == 1:
        summary = _summary_of_format_1(summary, config)
    if status == "finished" and summary.get("command") != "lr-range-test":
        needed = ("epoch", "seconds", "gradient_passes")
        metrics = read_table(folder.metrics, needed, summary.get("metrics_rows"))
        if config["dataset"].get("folds"):
            networks = read_table(folder.simulations, NETWORK_COLUMNS, summary.get("networks"))
    if metrics and "step" not in metrics:
        _add_steps(metrics, summary, config)
    return StoredRun(folder, status, summary, config, metrics, networks)


def read_runs(root: Path) -> Iterator[tuple[str, StoredRun | RunError]]:
    """Every run at or below a folder by its name there, or what is wrong with it."""
    for folder in find_runs(root):
        name = folder.path.name if folder.path == root else folder.path.relative_to(root).as_posix()
        try:
            yield name, read_run(folder)
        except RunError as error:
            yield name, error


def read_log_so_far(run: StoredRun) -> Columns:
    """The whole rows of metrics.csv, also for a run that is unfinished or has diverged."""
    if run.metrics or not run.folder.metrics.exists():
        return run.metrics
    text = run.folder.metrics.read_text("utf-8", "replace")
    metrics = _parse(run.folder.metrics, text[: text.rfind("\n") + 1])
    if metrics and "step" not in metrics:
        _add_steps(metrics, run.summary, run.config)
    return metrics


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


def _summary_of_format_1(summary: Summary, config: dict[str, Any]) -> Summary:
    """It knew two metrics, a row per epoch, and one revision of each part."""
    is_text = "window" in config["dataset"]
    added: Summary = {
        "metric": "perplexity" if is_text else "accuracy",
        "higher_is_better": not is_text,
    }
    added |= {"metrics_rows": summary["epoch"]} if "epoch" in summary else {}
    added |= {"range_test_revision": 1} if config.get("range_test") else {}
    is_ours = not any("_target_" in config[group] for group in ("model", "optimizer"))
    added |= {"block_revision": 1} if config["dataset"].get("folds") and is_ours else {}
    return added | summary


def _add_steps(metrics: Columns, summary: Summary, config: dict[str, Any]) -> None:
    """Format 1 did not count them. On minibatches of a table, they differ from fold to fold."""
    batch_size, window = config["trainer"]["batch_size"], config["dataset"].get("window")
    if "c1" in config["optimizer"] or batch_size is None:
        per_epoch = 1.0
    elif "train_rows" not in summary:
        per_epoch = math.nan
    elif window:
        per_epoch = math.ceil(math.ceil((summary["train_rows"] - 1) / batch_size) / window)
    else:
        per_epoch = math.ceil(summary["train_rows"] / batch_size)
    metrics["step"] = [epoch * per_epoch for epoch in metrics["epoch"]]
