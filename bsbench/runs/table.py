"""The one table of runs, from which every verdict, table and figure is made.

It has a row per run, and these columns:

    run, folder    Its name below the folder that was read, and its path.
    status, seed   As in its summary. The status may also be `died`.
    task           A digest that is equal for runs that may be compared.
    optimizer      The optimizer's name.
    group          A digest that is equal for runs that differ in nothing but the seed.
    role           In a comparison `trial`, `final`, `budget` or `untuned`, and otherwise empty.
    latest         False if a later run has newer code, or no comparison uses it any more.
    settings       A dict, by dotted key, of all that decides its numbers but the seed.
    summary, config, log, folds
                   Its files. The last two are DataFrames, or None if it has not finished.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bsbench.config.roles import Settings, deciding_settings, role_of
from bsbench.config.schema import Role
from bsbench.errors import RunError
from bsbench.runs.comparison import ComparisonRun, Record, read_comparisons, tuning_score
from bsbench.runs.folder import RESULT_STATUSES, Summary
from bsbench.runs.identity import FACTS
from bsbench.runs.migrate import same_code
from bsbench.runs.reader import StoredRun, read_runs

ROLES = {
    "range test": "trial",
    "trial": "trial",
    "final": "final",
    "ladder": "budget",
    "untuned": "untuned",
}
COLUMNS = [
    *("run", "folder", "status", "seed", "task", "optimizer", "group", "role", "latest"),
    *("settings", "summary", "config", "log", "folds"),
]


@dataclass(frozen=True)
class Store:
    """Everything that is stored below one folder."""

    runs: pd.DataFrame
    records: list[tuple[Path, Record]]  # each with its folder, the latest first
    damaged: dict[str, str]  # what is wrong with the runs and records that cannot be read


def read_store(root: Path) -> Store:
    found = dict(read_runs(root))
    codes = same_code((r.summary, r.config) for r in found.values() if isinstance(r, StoredRun))
    rows, records, damaged = [], [], {}
    for name, run in found.items():
        try:
            if isinstance(run, RunError):
                raise run
            rows.append(_row(name, run, codes))
        except (RunError, ValueError, TypeError, LookupError) as error:
            cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
            damaged[name] = cause.replace(f"{root / name}/", "")
    for path, record in read_comparisons(root):
        if isinstance(record, Record):
            records.append((path.parent, record))
        else:
            damaged[path.relative_to(root).as_posix()] = str(record)
    records.sort(key=lambda pair: pair[1].ended or pair[1].started, reverse=True)
    _mark_latest(rows, records)
    return Store(pd.DataFrame(rows, columns=COLUMNS), records, damaged)


def comparison_runs(record: Record, folder: Path, runs: pd.DataFrame) -> pd.DataFrame:
    """Return a comparison's rows of the table, under its own names for tasks and optimizers.

    They gain the fields of `ComparisonRun`, the `score` that was tuned on, and any `error` that
    leaves their optimizer without a result. A run with no result on disk has the status `missing`.
    """
    stored = {row["folder"]: row for row in runs.to_dict("records")}
    missing: dict[str, Any] = {
        "status": "missing",
        "summary": {},
        "settings": {},
        "log": None,
        "folds": None,
    }
    rows = []
    for run in record.runs:
        row = stored.get(str(folder / run.run), missing)
        row = row if row["status"] in RESULT_STATUSES else missing
        summary, task = row["summary"], record.tasks[run.task]
        own: dict[str, Any] = {
            "role": ROLES[run.purpose],
            "score": tuning_score(summary, task.tune_on),
        }
        own |= {"error": _error(run, summary), "summary": summary}
        rows.append(row | dict(run) | own | {"objection": task.optimizers[run.optimizer].objection})
    return pd.DataFrame(rows)


def _error(run: ComparisonRun, summary: Summary) -> str:
    if run.failure:
        return run.failure.message if run.is_fatal else ""
    if not summary and run.share == 1 and run.purpose in ("trial", "final"):
        return f"Its run {run.run} is missing or unfinished."
    # A summary has null for a number that is not finite. A perplexity can honestly overflow.
    metric, is_final = (
        summary.get("metric"),
        (run.purpose, summary.get("status")) == ("final", "finished"),
    )
    if (
        is_final
        and summary.get(f"test_{metric}", 0) is None
        and metric not in ("loss", "perplexity")
    ):
        return f"Its test {metric} is not a number on seed {run.seed}. Check the task's metrics()."
    return ""


def setting_role(key: str) -> Role:
    return FACTS.get(key) or role_of(key)


def task_settings(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if setting_role(key) is Role.TASK}


def axis_of(settings: Settings) -> str:
    return "step" if settings.get("trainer.steps") else "epoch"


def comparable(value: Any) -> Any:
    """Return a value that is hashable, and equal for 1 and 1.0 but not for true."""
    if isinstance(value, list):
        items = map(comparable, value)
        return f"[{', '.join(f'{i:.10g}' if isinstance(i, float) else str(i) for i in items)}]"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, dict) else value


def _row(name: str, run: StoredRun, codes: dict[tuple, str]) -> dict[str, Any]:
    summary = run.summary
    settings = {
        key: comparable(value)
        for key, value in deciding_settings(run.config).items()
        if role_of(key) is not Role.READING  # the data's fingerprint tells what came of those
    }
    for key in sorted(FACTS.keys() & summary.keys()):
        if not key.endswith("_revision") or summary[key] > 1:
            target = settings.get(key.replace("_code", "._target_"))
            settings[key] = codes.get((target, summary[key]), summary[key])
    settings |= {f"{key}.name": str(summary[key]) for key in ("dataset", "model", "optimizer")}
    seed, log, folds = int(settings.pop("seed")), None, None
    if run.metrics:
        metric = summary["metric"]
        if not {f"val_{metric}", f"test_{metric}", "train_loss"} & run.metrics.keys():
            raise ValueError(f"metrics.csv has no {metric}")
        values = np.transpose(list(run.metrics.values()))  # which is quicker than by column
        log = pd.DataFrame(values, run.metrics[axis_of(settings)], list(run.metrics))
    if run.networks:
        folds = pd.DataFrame(run.networks).set_index(["simulation", "fold"])
    return {
        "run": name,
        "folder": str(run.folder.path),
        "status": run.status,
        "seed": seed,
        "task": _digest(task_settings(settings)),
        "optimizer": settings["optimizer.name"],
        "group": _digest(settings),
        "role": ROLES.get(summary.get("purpose", ""), ""),
        "settings": settings,
        "summary": summary,
        "config": run.config,
        "log": log,
        "folds": folds,
    }


def _digest(settings: Settings) -> str:
    items = [(k, float(v) if isinstance(v, int) else v) for k, v in sorted(settings.items())]
    return hashlib.sha256(repr(items).encode()).hexdigest()[:12]


def _mark_latest(rows: list[dict[str, Any]], records: list[tuple[Path, Record]]) -> None:
    # A comparison that skips a run shows that its code is in use again.
    used = {
        str(at / run.run): each.ended
        for at, each in reversed(records)
        for run in (*each.runs, *each.untuned)
    }

    def last_use(row: dict[str, Any]) -> str:
        return max(str(row["summary"].get("started", "")), used.get(row["folder"], ""))

    newest = {part: code for row in sorted(rows, key=last_use) for part, code in _versions(row)}
    for row in rows:
        is_in_use = not row["role"] or row["folder"] in used
        row["latest"] = is_in_use and all(newest[part] == code for part, code in _versions(row))


def _versions(row: dict[str, Any]) -> Iterator[tuple[tuple[str, str], Any]]:
    """Yield the version of each piece of code that a run used, the user's or ours."""
    for key in FACTS.keys() & row["summary"].keys():
        if key.endswith("_code"):
            yield (
                (key, row["settings"].get(key.replace("_code", "._target_"))),
                row["settings"][key],
            )
        elif key.endswith("revision"):
            yield (key, ""), row["summary"][key]
