"""Reading run folders as data. Nothing that a folder names is imported or run."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from bsbench.errors import InputError, RunError
from bsbench.runs.folder import RunFolder, Summary, find_runs
from bsbench.runs.identity import deciding_settings
from bsbench.runs.listing import current_status
from bsbench.runs.outcome import describe_result

# The summary has these as they were resolved, and they decide a run's numbers too.
FACTS = (
    "accelerator",
    "world_size",
    "revision",
    "data_fingerprint",
    "model_code",
    "optimizer_code",
)
NETWORK_COLUMNS = ("simulation", "fold", "evaluations", "status", "cpu_seconds", "test_accuracy")

Settings = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    status: str
    seed: int
    summary: Summary
    settings: Settings  # dotted keys: all that decides its numbers, but the seed
    data_name: str  # of the user's file or folder, if any
    metrics: pd.DataFrame  # by epoch; empty unless the run has finished
    networks: pd.DataFrame | None  # a finished cross-validation's, by simulation and fold
    folder: RunFolder

    @property
    def probed(self) -> bool:
        return self.folder.range_test.exists()


@dataclass(frozen=True)
class Problem:
    run: str
    status: str
    detail: str


def load_runs(root: Path) -> tuple[list[Run], list[Problem]]:
    """Every readable run, once, and all that is wrong with any of them."""
    runs: dict[str, Run] = {}
    problems = []
    for folder in find_runs(root):
        name = folder.path.name if folder.path == root else folder.path.relative_to(root).as_posix()
        try:
            run = _read(folder, name)
            if run.status != "finished":
                problems.append(Problem(name, run.status, describe_result(run.summary)))
        except (RunError, OSError, ValueError, TypeError, LookupError, yaml.YAMLError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            cause = cause.replace(f"{folder.path}/", "")
            problems.append(Problem(name, "damaged", " ".join(cause.split())))
            continue
        key = repr((run.summary.get("command"), run.seed, sorted(run.settings.items())))
        twin = runs.setdefault(key, run)
        if twin.status != "finished":
            runs[key] = run
        elif twin is not run and run.status == "finished":
            problems.append(Problem(name, "duplicate", f"counted once, as {twin.name}"))
    if not runs and not problems:
        raise InputError(f"There are no runs in {root}. Name the output_dir of your runs.")
    return list(runs.values()), problems


def _read(folder: RunFolder, name: str) -> Run:
    summary = folder.read_summary()
    if not summary:
        raise KeyError("summary.json")
    config = yaml.load(folder.config.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    if not isinstance(config, dict) or not isinstance(config.get("dataset"), dict):
        raise ValueError("config.yaml is not a run's config")
    settings = {
        key: str(value) if isinstance(value, list) else value
        for key, value in deciding_settings(config).items()
        if value is not None and key not in ("trainer.accelerator", "trainer.devices")
    }
    settings |= {key: summary[key] for key in FACTS if key in summary}
    settings |= {key: n for key, n in summary.items() if key.endswith("_revision") and n > 1}
    settings |= {f"{key}.name": str(summary[key]) for key in ("dataset", "model", "optimizer")}
    seed, _ = int(settings.pop("seed")), int(settings["trainer.epochs"])

    status = current_status(folder, summary)
    metrics, networks = pd.DataFrame(), None
    if status == "finished" and summary.get("command") != "lr-range-test":
        score = "perplexity" if "dataset.window" in settings else "accuracy"
        needed = ["epoch", "seconds", "gradient_passes", f"train_{score}", f"test_{score}"]
        metrics = _read_table(folder.metrics, needed, summary["epoch"]).set_index("epoch")
        if "dataset.folds" in settings:
            networks = _read_table(folder.simulations, NETWORK_COLUMNS, summary["networks"])
            networks = networks.set_index(["simulation", "fold"])
    data_name = Path(str(config["dataset"].get("path") or "")).name
    return Run(name, status, seed, summary, settings, data_name, metrics, networks, folder)


def _read_table(path: Path, needed: Sequence[str], rows: int) -> pd.DataFrame:
    types: dict[str, type] = defaultdict(lambda: float)
    types["status"] = str
    try:
        table = pd.read_csv(path, dtype=types)
    except ValueError as error:
        raise ValueError(f"{path.name} cannot be read: {error}") from error
    if missing := [column for column in needed if column not in table]:
        raise ValueError(f"{path.name} has no column {missing[0]}")
    if len(table) != rows or table.iloc[-1:, -1].isna().any():
        raise ValueError(f"{path.name} does not hold {rows} whole rows")
    return table
