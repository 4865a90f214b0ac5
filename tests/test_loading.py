import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits, load_iris
from sklearn.model_selection import train_test_split
from support import IMAGES, ROOT, config_of, dark_and_light, runs_in
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.functional import cross_entropy
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import bsbench
from bsbench import caches
from bsbench.data.folds import study_folds
from bsbench.errors import InputError


def test_runs_and_curves_without_torch(bench, cut):
    bench("train -m optimizer=adam optimizer.lr=0.1,0.01 trainer.epochs=3 output_dir=out")
    cut("optimizer=sgd trainer.epochs=9", 2, "out")
    runs, curves = bsbench.load_runs("out"), bsbench.load_curves("out")
    assert runs["optimizer.lr"].tolist() == [0.01, 0.1, 0.1]
    assert runs.status.tolist() == ["finished", "finished", "interrupted"]
    assert curves.step.tolist() == [12, 24, 36, 12, 24, 36, 12, 24]
    assert curves.groupby("run").test_loss.last().tolist()[:2] == runs.test_loss.tolist()[:2]
    script = "import sys, bsbench; sys.modules['torch'] = None; bsbench.load_curves('out')"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_format_1_opens_whole(bench):
    shutil.copytree(ROOT / "tests/stored/format1-pairs", ".", dirs_exist_ok=True)
    curves = bsbench.load_curves("whole").groupby("dataset").last()
    assert curves.metric.to_dict() == {
        **dict.fromkeys(["csv", "digits", "iris"], "accuracy"),
        "text": "perplexity",
    }
    steps = (
        bsbench.load_curves("whole").query("dataset == 'digits'").groupby("optimizer").step.max()
    )
    assert steps.to_dict() == {"adam": 5 * 2, "bsadam": 5 * 3, "mpr+": 5}
    assert len(bsbench.load_runs("cut")) == 6
    losses = bsbench.load_curves("whole/table").pivot(
        index="step", columns="run", values="train_loss"
    )
    assert list(losses.index) == [2, 4, 6, 8]  # 15 rows in batches of 8
    for name, data in {
        "images": None,
        "study": None,
        "text": "words",
        "table": "table.csv",
    }.items():
        [run] = runs_in(f"whole/{name}")
        weights = bsbench.load_model(run.path, data=data).parameters()
        assert sum(map(torch.numel, weights)) == run.summary["parameters"]


def test_model_scores_raw_digits(bench):
    run = bench.train("model=cnn optimizer=adam trainer.epochs=1 dataset.val_fraction=0.5")
    digits = load_digits()
    _, images, _, labels = train_test_split(
        digits.images, digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )
    logits = bsbench.load_model(run.path)(torch.tensor(images)[:, None])
    loss = cross_entropy(logits, torch.tensor(labels)).item()
    assert loss == pytest.approx(run.summary["test_loss"], rel=1e-5)


def test_model_scores_what_torchvision_loads(bench):
    for split in "train/", "test/":
        dark_and_light(split, 3)
    run = bench.train(f"{IMAGES} dataset.size=8 optimizer=adam trainer.epochs=1")
    images, labels = zip(
        *ImageFolder("pics/test", lambda i: ToTensor()(i.resize((8, 8)))), strict=True
    )
    model = bsbench.load_model(run.path)
    loss = cross_entropy(model(torch.stack(images)), torch.tensor(labels)).item()
    assert loss == pytest.approx(run.summary["test_loss"], rel=1e-4)
    assert model.labels == ["dark", "light"]
    Path("pics/test/dark/0.png").unlink()
    caches.clear()
    with pytest.raises(InputError, match="data has changed"):
        bsbench.load_model(run.path)


def test_a_folds_model_scores_raw_rows(bench):
    frame = load_iris(as_frame=True).frame
    frame.insert(0, "size", np.where(frame.iloc[:, 0] > 6, "big", "small"))
    frame.iloc[3, 0] = frame.iloc[5, 1] = None
    frame.to_csv("t.csv", index=False)
    tables = {
        "dataset=iris": load_iris().data,
        "dataset=csv dataset.path=t.csv": pd.read_csv("t.csv"),
    }
    for data, rows in tables.items():
        line = f"{data} optimizer=mpr+ trainer.epochs=3 dataset.folds=2"
        run, labels = bench.train(line), frame.target.to_numpy()
        [fold] = study_folds(config_of(line), labels, range(1, 2))
        right = bsbench.load_model(run.path, fold=1)(rows).argmax(1).numpy() == labels
        assert right[fold.rows["test"]].mean() == pytest.approx(run.simulations.test_accuracy[1])


def events(run):
    return [
        (event.step, event.value)
        for event in EventAccumulator(str(run.path)).Reload().Scalars("test_loss")
    ]


def test_tensorboard_has_each_row_once(bench, cut):
    line = "optimizer=adam trainer.epochs=4"
    cut(f"{line} trainer.tensorboard=true", 2, "cut")
    resumed = bench.train(f"{line} trainer.tensorboard=true", "cut")
    expected = resumed.metrics[["step", "test_loss"]].to_numpy()
    np.testing.assert_allclose(events(resumed), expected, rtol=1e-6)
    assert not list(bench.train(line, "plain").path.glob("events*"))
    afterwards = bench.train(f"{line} trainer.tensorboard=true", "plain")
    np.testing.assert_allclose(events(afterwards), expected, rtol=1e-6)
