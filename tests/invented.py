"""Run folders with made-up scores, as the first release wrote them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from support import config_of

REPORT = Path("runs/report")


def invent(line, scores, validation=None, status="finished", seeds=None, **summary):
    """A run per score, which it reaches in its last epoch. Seeds count from 0."""
    config = config_of(line).plain()
    epochs, is_text = config["trainer"]["epochs"], "window" in config["dataset"]
    metric = "perplexity" if is_text else "accuracy"
    validations = np.broadcast_to(validation, len(scores))
    for seed, score, held_out in zip(seeds or range(99), scores, validations, strict=False):
        folder = Path("runs", f"run{len(list(Path().glob('runs/run*')))}")
        folder.mkdir(parents=True)
        (folder / "config.yaml").write_text(yaml.safe_dump(config | {"seed": seed}))
        epoch = np.arange(1, epochs + 1)
        curve = (epoch / epochs) ** (-1 if is_text else 1)
        columns = dict.fromkeys([f"train_{metric}", f"test_{metric}"], score * curve)
        columns |= {f"val_{metric}": held_out * curve} if held_out else {}
        table = pd.DataFrame({"epoch": epoch, **columns, "gradient_passes": epoch, "seconds": 2})
        table.to_csv(folder / "metrics.csv", index=False)
        facts = {key: config[key]["name"] for key in ("dataset", "model", "optimizer")}
        facts |= {"format": 1, "status": status, "epoch": epochs, "error": "no luck"}
        (folder / "summary.json").write_text(json.dumps(facts | summary))
    return folder


def invent_study(line, **columns):
    """One run, with a value per network in each column."""
    count = len(next(iter(columns.values())))
    folder = invent(line, [0.5], 0.5, networks=count, rows=1500)
    folds = config_of(line).dataset.folds
    places = {"simulation": np.arange(count) // folds, "fold": np.arange(count) % folds}
    usual = {"evaluations": 9, "status": "goal_met", "cpu_seconds": 1, "test_accuracy": 0.5}
    pd.DataFrame(places | usual | columns).to_csv(folder / "simulations.csv", index=False)


def summary():
    return pd.read_csv(REPORT / "summary.csv")


def table(name):
    return pd.read_csv(REPORT / f"tables/{name}.csv", dtype=str, keep_default_na=False)


def table_of_runs(tasks, **facts):
    """Rows of the table of runs. A task has each optimizer's scores, with NaN for a divergence."""
    rows = []
    for task, optimizers in enumerate(tasks):
        for name, scores in optimizers.items():
            for seed, score in enumerate(scores):
                status = "diverged" if np.isnan(score) else "finished"
                summary = {"status": status, "metric": "score", "higher_is_better": True, "rows": 1}
                log = None if np.isnan(score) else pd.DataFrame({"test_score": [score]})
                rows.append(
                    {"task": task, "optimizer": name, "seed": seed, "status": status, "role": ""}
                    | {"summary": summary | facts, "settings": {}, "log": log, "folds": None}
                )
    return pd.DataFrame(rows)
