"""Every experiment, from its command to its report, on a few invented examples."""

from pathlib import Path

import numpy as np
import pytest
from support import ROOT, runs_in

from bsbench.data.catalog import READERS
from bsbench.data.sources import image_source

IMAGES = "trainer.epochs=1 seed=0"
TEXT = f"{IMAGES} model.units=8 dataset.window=10"
TABLES = "dataset=iris,sonar simulations=1 trainer.epochs=20"
# Each with the runs that it makes. The deep networks take turns, since one run takes a second.
TINY = {
    "bsadam-mnist": (IMAGES, 14),
    "bsadam-cifar10": (f"{IMAGES} model=densenet121 optimizer=bsadam,adagrad", 2),
    "bsadam-cifar100": (f"{IMAGES} model=resnet34 optimizer=sgdm,adam", 2),
    "bsadam-schedules": (IMAGES, 3),
    "bsadam-ptb": (TEXT, 8),
    "bsadam-tuning": (f"{IMAGES} model=mlp range_test.steps=120", 19),
    "bsadam-ablation": (f"{IMAGES} model=mlp", 7),
    "cg-uci": (TABLES, 12),
    "cross-uci": (f"{TABLES} range_test.steps=120", 20),
}


def dark_and_light(shape, classes, count):
    def split(size):
        images = np.random.default_rng(size).integers(0, 100, (size, *shape))
        images[1::2] += 150
        return images, np.arange(size) % 2

    return lambda _: image_source(split(count), split(2), classes)


def test_no_experiment_is_left_out():
    assert TINY.keys() == {path.stem for path in ROOT.glob("conf/experiment/*.yaml")}


@pytest.mark.parametrize("name", TINY)
def test_experiment_runs_and_reports(name, bench, monkeypatch, toy_ptb):
    monkeypatch.setitem(READERS, "mnist", dark_and_light((28, 28, 1), 10, 20))
    monkeypatch.setitem(READERS, "cifar10", dark_and_light((32, 32, 3), 10, 4))
    monkeypatch.setitem(READERS, "cifar100", dark_and_light((32, 32, 3), 100, 4))
    monkeypatch.setattr("bsbench.report.write.MAX_FIGURES", 0)
    overrides, count = TINY[name]
    result = bench(f"train -m experiment={name} {overrides}")
    assert result.status == 0, result.err
    assert len(runs_in()) == count
    assert bench("report").status == 0
    claims = Path("results/runs/report/tables/claims.csv").read_text("utf-8")
    assert "not run at the paper's scale" in claims and "reproduced" not in claims
