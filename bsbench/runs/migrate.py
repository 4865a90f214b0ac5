"""Lifts what earlier releases stored into today's formats. No other file knows of those formats.

Nothing is rewritten on disk. Each function returns today's content unchanged.
"""

import glob
import json
import math
import statistics
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from bsbench.config.roles import deciding_settings
from bsbench.config.schema import CONJUGATE_GRADIENT, Job
from bsbench.runs.folder import Columns, RunFolder, Summary
from bsbench.runs.identity import Facts, name_of, run_name

Stored = dict[str, Any]


def earlier_folder(job: Job, facts: Facts, path: Path) -> Path | None:
    """Return the folder in which an earlier release stored the run that now has this path.

    Format 1 hashed a user's code by its bytes, and how a file was read. Release 0.2.0 hashed whole
    files, where now only what a class can reach counts.
    """
    by_bytes = {k: facts.get(k.replace("_code", "_source"), v) for k, v in facts.items()}
    older = path.with_name(name_of(job, deciding_settings(job.config.plain()), by_bytes))
    if older.exists():
        return older
    codes = [key for key in facts if key.endswith("_code")]
    stem = glob.escape(path.name.rpartition("-")[0])
    for other in path.parent.glob(f"{stem}-*") if codes else ():
        with suppress(OSError, ValueError, LookupError, TypeError):
            summary = json.loads(RunFolder(other).summary.read_bytes())
            is_same = all(
                summary[key.replace("_code", "_source")] == by_bytes[key] for key in codes
            )
            if is_same and run_name(job, facts | {k: summary[k] for k in codes}) == other.name:
                return other
    return None


def same_code(runs: Iterable[tuple[Summary, Stored]]) -> dict[tuple[str, str], str]:
    """Map a class's name and an earlier release's digest to the latest digest of the same bytes."""
    versions = [
        (config[group]["_target_"], summary[f"{group}_source"], summary[f"{group}_code"])
        for summary, config in sorted(runs, key=lambda run: str(run[0].get("started", "")))
        for group in ("task", "model", "optimizer")
        if f"{group}_source" in summary and "_target_" in (config.get(group) or {})
    ]
    latest = {(target, source): code for target, source, code in versions}
    changed = {(t, code): latest[t, source] for t, source, code in versions}
    return latest | {key: code for key, code in changed.items() if key[1] != code}


def naming_order(summary: Summary) -> str:
    """Return a sort key for naming tables. Format 1's reports went by the order of the page."""
    return "" if summary["format"] == 1 else str(summary.get("started", ""))


def lift_run(summary: Summary, config: Stored) -> tuple[Summary, Stored]:
    """Add what format 1 left unsaid: it had two metrics, a row per epoch and first revisions."""
    if summary["format"] > 1:
        return summary, config
    dataset = config["dataset"]
    is_text = "window" in dataset
    added: Summary = {
        "metric": "perplexity" if is_text else "accuracy",
        "higher_is_better": not is_text,
    }
    if "epoch" in summary:
        added["metrics_rows"] = summary["epoch"]
    if config.get("range_test"):
        added["range_test_revision"] = 1
    if dataset.get("folds") and not any("_target_" in config[g] for g in ("model", "optimizer")):
        added["block_revision"] = 1
    if dataset.get("name") == "text":  # it kept every word
        config = config | {"dataset": {"rare_as_unk": False} | dataset}
    return added | summary, config


def lift_metrics(metrics: Columns, summary: Summary, config: Stored) -> Columns:
    """Add the steps, which format 1 did not count."""
    if not metrics or "step" in metrics:
        return metrics
    dataset, size = config["dataset"], config["trainer"]["batch_size"]
    if config["optimizer"].get("name") in CONJUGATE_GRADIENT or size is None:
        per_epoch = 1.0
    elif folds := dataset.get("folds"):  # a row is the mean over folds, which differ in size
        rows = summary.get("rows", 0)
        kept = [rows - len(range(fold, rows, folds)) for fold in range(folds)]
        kept = [min(count, dataset["limit_train"] or count) for count in kept]
        trained = [count - round(count * dataset["val_fraction"]) for count in kept]
        per_epoch = statistics.fmean(math.ceil(count / size) for count in trained)
    elif "train_rows" not in summary:
        per_epoch = math.nan
    elif "window" in dataset:
        per_epoch = math.ceil(math.ceil((summary["train_rows"] - 1) / size) / dataset["window"])
    else:
        per_epoch = math.ceil(summary["train_rows"] / size)
    return metrics | {"step": [epoch * per_epoch for epoch in metrics["epoch"]]}


def lift_optimizer(saved: Stored) -> Stored:
    """Give the usual layout to the state of convolutions, whose weights had their channels last."""
    for state in saved.get("state", {}).values():
        for name, value in state.items() if isinstance(state, dict) else ():
            if getattr(value, "ndim", 0) == 4 and not value.is_sparse:
                state[name] = value.contiguous()
    return saved


def lift_checkpoint(saved: Stored, steps_per_epoch: int) -> Stored:
    """Add the position within an epoch. Format 1 saved only between epochs."""
    if "step" in saved:
        return saved
    rows = saved["history"]
    for state in saved.get("optimizer", {}).get("state", {}).values():
        if "settled" in saved:  # conjugate gradient kept each of its fields as a batch of one
            state.update({name: field[0] for name, field in state.items()})
    return saved | {
        "history": [
            {"epoch": row["epoch"], "step": row["epoch"] * steps_per_epoch} | row for row in rows
        ],
        "step": (len(rows) + (saved["stop_reason"] == "diverged")) * steps_per_epoch,
        "start_loss": rows[0]["train_loss"] if rows else 1.0,
        "costs": [0.0, 0.0, 0],
        "widens": False,
        "tallied": [0, 0, 0.0],
        "ranks": [],
    }


def lift_comparison(stored: Stored, folder: Path) -> Stored:
    """Turn format 2's nested lists into one list of runs. It tuned once, for all seeds."""
    if stored["format"] > 2:
        return stored
    baseline = stored["contests"][0]["entries"][stored["baseline"]]["name"]
    tasks, runs = {}, []
    for task in stored["contests"]:
        optimizers, timings = {}, {}
        for entry in task["entries"]:
            name, ladder = entry["name"], task["ladder"] if entry["name"] == baseline else {}
            optimizers[name] = {
                "rate": entry["rate"],
                "space": dict.fromkeys(entry["lists"], ""),
                "description": _description(entry),
                "objection": "" if entry["is_bracketed"] else "best rate is not bracketed",
            }
            if len(seconds := _stored_timings(folder, entry["finals"])) == len(stored["seeds"]):
                timings[name] = seconds
            own = _runs_of(entry, ladder, stored["tuning_seed"], stored["seeds"])
            runs += [run | {"task": task["name"], "optimizer": name} for run in own]
        lifted = {"seeds": stored["seeds"], "optimizers": optimizers, "timings": timings}
        tasks[task["name"]] = task | lifted
    tuned_once = (
        f"On each task, each optimizer had one search of up to {stored['trials']} runs, at seed "
        f"{stored['tuning_seed']}. The learning rate started at the optimizer's default, moved by "
        "half-decades until a worse rate lay on both sides, and was then refined by bisection, in "
        "turn with any other settings. The baseline kept those settings on other budgets, and "
        "seconds are those that the final runs took."
    )
    lifted = {"baseline": baseline, "tasks": tasks, "runs": runs, "tuned_once": tuned_once}
    return stored | lifted | {"format": 3, "digests": []}


def _runs_of(entry: Stored, ladder: Stored, tuning_seed: int, seeds: list[int]) -> list[Stored]:
    runs, tuning = [], {"seed": tuning_seed, "search": tuning_seed}
    if entry["range_test"] is not None:
        runs.append(tuning | {"purpose": "range test", "run": entry["range_test"]})
    for trial in entry["trials"]:
        runs.append(trial | tuning | {"purpose": "trial", "point": trial["settings"]})
        if trial["crashed"]:
            runs[-1]["failure"] = {"kind": "crash", "message": "It crashed at a high rate."}
    for share, names in ({"1": entry["finals"]} | ladder).items():
        shared = {"purpose": "final" if share == "1" else "ladder", "share": float(share)}
        for seed, name in zip(seeds, names, strict=False):
            runs.append(
                shared | {"seed": seed, "search": seed, "point": entry["chosen"], "run": name}
            )
    if entry["error"]:
        runs[-1]["failure"] = {"kind": "error", "message": entry["error"]}
    return runs


def _stored_timings(folder: Path, finals: list[str]) -> list[float]:
    """Return the final runs' own seconds per epoch of gradients, since nothing else was timed."""
    seconds = []
    for name in finals:
        with suppress(OSError, ValueError, LookupError):
            summary = json.loads(RunFolder(folder / name).summary.read_bytes())
            seconds.append(summary["total_seconds"] / summary["gradient_passes"])
    return seconds


def _description(entry: Stored) -> str:
    if entry["range_test"]:
        return (
            f"The rate of {entry['name']} is max_lr, which started from its range test, with "
            "min_lr following; its bounds take the place of a schedule."
        )
    if entry["name"] in CONJUGATE_GRADIENT:
        return (
            f"{entry['name']} had nothing to tune. It ran on the whole training set, without "
            "augmentation or clipping, with its budget counted in the gradients of examples."
        )
    return ""
