"""Runs, curves and models for a notebook. Only `load_model` needs torch."""

import warnings
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
lazy from torch import nn

from bsbench.config.roles import flatten
from bsbench.config.schema import Config
from bsbench.errors import InputError, RunError
from bsbench.runs.folder import RunFolder
from bsbench.runs.reader import StoredRun, read_log_so_far, read_run, read_runs
lazy from bsbench.config.validate import default_data_dir
lazy from bsbench.data.folds import study_folds
lazy from bsbench.seeds import CPU, aside
lazy from bsbench.tasks import make_task
lazy from bsbench.tasks.base import ArrayTask
lazy from bsbench.tasks.tables import TableTask
lazy from bsbench.training.checkpoint import load_state

Location = str | PathLike[str]


def load_runs(folder: Location = "results/runs") -> pd.DataFrame:
    """A row per run below a folder: its name as `run`, its settings by dotted key, its summary."""
    return pd.DataFrame([facts for facts, _ in _runs(folder)])


def load_curves(folder: Location = "results/runs") -> pd.DataFrame:
    """The same with a row per evaluation, whose columns replace the summary's last values."""
    frames = []
    for facts, run in _runs(folder):
        if rows := read_log_so_far(run):
            shared = {key: [value] * len(rows["epoch"]) for key, value in facts.items()}
            frames.append(pd.DataFrame(shared | rows))
    if not frames:
        return pd.DataFrame()
    curves = pd.concat(frames, ignore_index=True)
    counts = [name for name in ("epoch", "step") if (curves[name] % 1 == 0).all()]
    return curves.astype(dict.fromkeys(counts, int))


def load_model(folder: Location, fold: int = 0, *, data: Location | None = None) -> nn.Module:
    """A finished run's model on the CPU, in eval mode, with the data's normalisation in front.

    It is rebuilt as the run built it, so it needs the run's data, and imports any class of yours
    that the run names. Its `labels` are the names of its outputs, where the data has them.

    Args:
        fold: Of a cross-validation, whose first simulation's networks are kept.
        data: The run's `dataset.path`, or else its `data_dir`, if that has moved.
    """
    if not Path(folder, "summary.json").exists():
        raise InputError(f"{folder} is not a run's folder. `load_runs` has those as `folder`.")
    run = read_run(RunFolder(Path(folder)))
    saved = load_state(run.folder.checkpoint)
    if run.status != "finished" or not (saved.get("model") or saved.get("models")):
        raise InputError(f"{folder} has no trained model. Its status is {run.status}.")

    config = Config.model_validate(run.config)
    if data is not None:
        has_path = getattr(config.dataset, "path", None)
        config = config.with_keys({"dataset.path" if has_path else "data_dir": Path(data)})
    elif not config.data_dir.exists():
        config = config.replace(data_dir=default_data_dir())
    if run.summary["format"] == 1 and config.dataset.name == "text":
        config = config.with_keys({"dataset.rare_as_unk": False})  # it kept every word

    task = make_task(config, CPU)
    if not config.task and task.fingerprint != run.summary["data_fingerprint"]:
        raise InputError(f"The data has changed since {folder} was trained. Name the old as data=.")
    states = saved.get("models") or [saved["model"]]
    if not 0 <= fold < len(states):
        raise InputError(f"{folder} has {len(states)} model(s), counted from fold=0.")
    if isinstance(task, TableTask) and config.is_study:
        [numbered] = study_folds(config, task.labels, range(fold, fold + 1))
        task = TableTask(config, CPU, numbered.rows)
    with aside(0):
        model = task.model(config.seed)
    model.load_state_dict(states[fold])
    model = task.for_raw_inputs(model).eval()
    if isinstance(task, ArrayTask) and not hasattr(model, "labels"):
        model.labels = list(task.source.names)  # type: ignore[assignment]
    return model


def _runs(root: Location) -> Iterator[tuple[dict[str, Any], StoredRun]]:
    for name, run in read_runs(Path(root)):
        if isinstance(run, RunError):
            warnings.warn(f"{name} is left out: {run}", stacklevel=3)
        else:
            where = {"run": name, "folder": str(run.folder.path)}
            yield where | flatten(run.config) | run.summary | {"status": run.status} | where, run
