"""Loads runs, curves, comparisons and models for a notebook. Only `load_model` needs torch."""

import warnings
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
lazy from torch import nn

from bsbench.config.roles import flatten
from bsbench.config.schema import Config
from bsbench.errors import InputError, suggest
from bsbench.runs.folder import RunFolder
from bsbench.runs.reader import read_log_so_far, read_run
from bsbench.runs.table import read_store
lazy from bsbench.config.validate import default_data_dir
lazy from bsbench.data.folds import study_folds
lazy from bsbench.report.comparison import compared_tasks
lazy from bsbench.report.result import Comparison
lazy from bsbench.report.wording import command_line
lazy from bsbench.seeds import CPU, aside
lazy from bsbench.tasks import make_task
lazy from bsbench.tasks.base import ArrayTask
lazy from bsbench.tasks.tables import TableTask
lazy from bsbench.training.checkpoint import load_state

Location = str | PathLike[str]


def load_runs(folder: Location = "results/runs") -> pd.DataFrame:
    """Return a row per run below a folder, with its settings by dotted key and its summary.

    `role` is `trial`, `final`, `budget` or `untuned` in a comparison, and otherwise empty.
    `latest` is false for older versions of the code, and for runs that no comparison uses any more.
    Runs with the same `task_id` may be compared, and those with the same `group_id` differ only in
    their seed.
    """
    return pd.DataFrame(map(_columns, _runs(folder)))


def load_curves(folder: Location = "results/runs") -> pd.DataFrame:
    """Return `load_runs` with a row per evaluation, whose columns replace the last values."""
    frames = []
    for run in _runs(folder):
        if rows := read_log_so_far(RunFolder(Path(run.folder)), run.summary, run.config):
            shared = {key: [value] * len(rows["epoch"]) for key, value in _columns(run).items()}
            frames.append(pd.DataFrame(shared | rows))
    if not frames:
        return pd.DataFrame()
    curves = pd.concat(frames, ignore_index=True)
    counts = [name for name in ("epoch", "step") if (curves[name] % 1 == 0).all()]
    return curves.astype(dict.fromkeys(counts, int))


def load_comparison(folder: Location = "results/runs", name: str | None = None) -> Comparison:
    """Return the comparison of that name below a folder, or without a name the latest one."""
    store = read_store(Path(folder))
    named = [(where, record) for where, record in store.records if name in (None, record.name)]
    for where, record in named:
        if record.ended:
            return Comparison(record, compared_tasks(record, where, store.runs), where)
    if named:
        record = named[0][1]
        raise InputError(
            f"Comparison {record.name} is unfinished. To go on: {command_line(record)}"
        )
    if not store.records:
        raise InputError(f"There is no comparison in {folder}. Name the output_dir that it had.")
    names = {record.name for _, record in store.records}
    raise InputError(f"There is no comparison {name} in {folder}. {suggest(str(name), names)}")


def load_model(folder: Location, fold: int = 0, *, data: Location | None = None) -> nn.Module:
    """Return a finished run's model on the CPU, in eval mode, behind the data's normalisation.

    It is rebuilt as the run built it, so it needs the run's data, and imports any class of yours
    that the run names. Its `labels` are the names of its outputs, where the data has them.

    Args:
        fold: Which network of a cross-validation. Those of its first simulation are kept.
        data: The run's `dataset.path`, or else its `data_dir`, if that has moved.
    """
    if not Path(folder, "summary.json").exists():
        raise InputError(f"{folder} is not a run's folder. `load_runs` has those as `folder`.")
    run = read_run(RunFolder(Path(folder)))
    saved = load_state(run.folder.checkpoint)
    if run.summary.get("reference"):
        advice = "Add compare.reference=false to its comparison, to train it here."
        raise InputError(f"{folder} came with bsbench, without weights. {advice}")
    if run.status != "finished" or not (saved.get("model") or saved.get("models")):
        raise InputError(f"{folder} has no trained model. Its status is {run.status}.")

    config = Config.model_validate(run.config)
    if data is not None:
        has_path = getattr(config.dataset, "path", None)
        config = config.with_keys({"dataset.path" if has_path else "data_dir": Path(data)})
    elif not config.data_dir.exists():
        config = config.replace(data_dir=default_data_dir())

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


def _runs(root: Location) -> Iterator[Any]:
    store = read_store(Path(root))
    for name, cause in store.damaged.items():
        warnings.warn(f"{name} is left out: {cause}", stacklevel=3)
    return store.runs.itertuples()


def _columns(run: Any) -> dict[str, Any]:
    """Return a row of the table of runs, with its config and its summary spread over columns."""
    own = {name: getattr(run, name) for name in ("run", "folder", "status", "role", "latest")}
    own |= {"task_id": run.task, "group_id": run.group}
    return own | flatten(run.config) | run.summary | own
