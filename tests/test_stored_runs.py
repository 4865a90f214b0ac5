"""Run folders that a release wrote must open in every later one. Never regenerate these."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from support import runs_in

from bsbench.runs.identity import REVISION

TINY = "model.hidden=[2] dataset.limit_train=64 trainer.epochs=5"


@pytest.fixture(autouse=True)
def stored(isolated):
    shutil.copytree(Path(__file__).parent / "stored/format1", "runs")


def test_format_1_is_listed_and_reported(bench):
    assert bench("runs runs").out.splitlines()[-1] == "1 interrupted, 2 finished"
    assert "damaged" not in bench("report runs").out
    means = pd.read_csv("runs/report/summary.csv").set_index("optimizer")["mean"]
    for summary in (run.summary for run in runs_in("runs")[1:]):
        assert means[summary["optimizer"]] == pytest.approx(summary["test_accuracy"])


@pytest.mark.skipif(REVISION > 1, reason="results have changed, so the command is a new run")
def test_format_1_resumes(bench):
    result = bench(f"train {TINY} optimizer.min_lr=0.01 optimizer.max_lr=0.3 output_dir=runs")
    assert "Resuming after epoch 2" in result.err
    assert runs_in("runs")[0].metrics.epoch.tolist() == [1, 2, 3, 4, 5]
