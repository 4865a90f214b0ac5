"""The runs below a folder, each once, as tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from bsbench.config.roles import Settings, deciding_settings, role_of
from bsbench.config.schema import Role
from bsbench.errors import InputError, RunError
from bsbench.runs.folder import Metric, RunFolder, Summary
from bsbench.runs.identity import FACTS
from bsbench.runs.outcome import describe_result
from bsbench.runs.reader import StoredRun, read_runs


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    status: str
    seed: int
    summary: Summary
    settings: Settings  # all that decides its numbers, but the seed
    reading: Settings  # how a user's file was read, and its `dataset.path`
    metric: Metric | None
    metrics: pd.DataFrame  # by epoch or step; empty unless the run has finished
    networks: pd.DataFrame | None  # a finished cross-validation's, by simulation and fold
    folder: RunFolder

    @property
    def probed(self) -> bool:
        return self.folder.range_test.exists()

    @property
    def started(self) -> str:
        return str(self.summary.get("started", ""))


@dataclass(frozen=True)
class Problem:
    run: str
    status: str
    detail: str


def role(key: str) -> Role:
    return FACTS.get(key) or role_of(key)


def provenance(runs: Sequence[Run]) -> str:
    def values(key: str) -> str:
        return (
            ", ".join(sorted({str(r.summary[key]) for r in runs if key in r.summary})) or "unknown"
        )

    return (
        f"The runs used bsbench {values('bsbench_version')} and torch {values('torch_version')}, "
        f"on {values('hardware')}."
    )


def load_runs(root: Path) -> tuple[list[Run], list[Problem]]:
    """Every readable run, and what is wrong with the others."""
    stored = dict(read_runs(root))
    if not stored:
        raise InputError(f"There are no runs in {root}. Name the output_dir of your runs.")
    # Format 1 knew a user's code by its bytes. Later runs tell which version those are.
    versions = {
        run.summary[key]: run.summary[key.replace("_source", "_code")]
        for run in stored.values()
        if isinstance(run, StoredRun)
        for key in ("model_source", "optimizer_source")
        if key in run.summary
    }
    runs, problems = [], []
    for name, found in stored.items():
        try:
            if isinstance(found, RunError):
                raise found
            runs.append(_as_tables(name, found, versions))
        except (RunError, ValueError, TypeError, LookupError) as error:
            cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
            problems.append(Problem(name, "damaged", cause.replace(f"{root / name}/", "")))
    return runs, problems


def without_copies(runs: Sequence[Run]) -> tuple[list[Run], list[Problem]]:
    """Each run once, and why any is in no mean."""
    kept: dict[Any, Run] = {}
    problems = []
    for run in runs:
        if run.status != "finished":
            problems.append(Problem(run.name, run.status, describe_result(run.summary, True)))
        key = run.summary.get("command"), run.seed, frozenset(run.settings.items())
        twin = kept.setdefault(key, run)
        if twin.status != "finished":
            kept[key] = run
        elif twin is not run and run.status == "finished":
            problems.append(Problem(run.name, "duplicate", f"counted once, as {twin.name}"))
    return list(kept.values()), problems


def _as_tables(name: str, run: StoredRun, versions: dict[str, str]) -> Run:
    summary = run.summary
    given = {key: _comparable(value) for key, value in deciding_settings(run.config).items()}
    settings = {key: value for key, value in given.items() if role(key) is not Role.READING}
    reading = {key: value for key, value in given.items() if key not in settings}
    reading["dataset.path"] = Path(str(run.config["dataset"].get("path") or "")).name
    for key in FACTS.keys() & summary.keys():
        if not key.endswith("_revision") or summary[key] > 1:
            settings[key] = versions.get(summary[key], summary[key])
    settings |= {f"{key}.name": str(summary[key]) for key in ("dataset", "model", "optimizer")}
    seed = int(settings.pop("seed"))

    metrics, networks = pd.DataFrame(run.metrics), None
    if run.metrics:
        assert run.metric is not None
        if not {f"val_{run.metric.name}", f"test_{run.metric.name}", "train_loss"} & set(metrics):
            raise ValueError(f"metrics.csv has no {run.metric.name}")
        metrics = metrics.set_index(axis_of(settings), drop=False).rename_axis(None)
    if run.networks:
        networks = pd.DataFrame(run.networks).set_index(["simulation", "fold"])
    return Run(
        name,
        run.status,
        seed,
        summary,
        settings,
        reading,
        run.metric,
        metrics,
        networks,
        run.folder,
    )


def axis_of(settings: Settings) -> str:
    return "step" if settings.get("trainer.steps") else "epoch"


def _comparable(value: Any) -> Any:
    """Hashable, and equal for 1 and 1.0 but not for true."""
    if isinstance(value, list):
        items = (_comparable(item) for item in value)
        return f"[{', '.join(f'{i:.10g}' if isinstance(i, float) else str(i) for i in items)}]"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, dict) else value
