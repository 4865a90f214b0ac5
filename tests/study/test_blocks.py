"""The compiled kernel, and networks that train together."""

import time

import numpy as np
import pandas as pd
import pytest
import torch
from support import BOUNDS, CG, CPU, OPTIMIZERS, assert_same_run, config_of, runs_in

from bsbench.config.schema import Config
from bsbench.data.catalog import source_for
from bsbench.data.folds import study_folds
from bsbench.study import blocks, kernel
from bsbench.study.block import Block
from bsbench.study.block_training import BlockTraining
from bsbench.tasks.tables import TableTask

TABLE = "dataset=csv dataset.path=t.csv dataset.folds=3"
CLASSES, NUMBERS = f"{TABLE} dataset.ignore=y", f"{TABLE} dataset.target=y dataset.ignore=kind"
IN_BLOCKS = [name for name in OPTIMIZERS if name != "muon"]


@pytest.fixture(autouse=True)
def table():
    """One fold lacks the rare category, and one has a batch more than the others."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(97, 3)).round(3), columns=list("abc"))
    frame["site"] = ["rare", *random.choice(["north", "south"], 96)]
    frame["y"] = (frame.a * 9 + random.normal(size=97) + 50).round(2)
    frame["kind"] = random.choice(["p", "q", "r"], 97)
    frame.to_csv("t.csv", index=False)


def test_exp_and_logistic_agree_with_the_library():
    places = np.linspace(-690, 690, 5001)
    np.testing.assert_allclose(list(map(kernel.exp, places)), np.exp(places), rtol=5e-16)
    np.testing.assert_allclose(list(map(kernel.logistic, places)), 1 / (1 + np.exp(-places)), 1e-15)
    assert np.isnan(kernel.logistic(np.nan)) and kernel.logistic(np.inf) == 1


@pytest.mark.parametrize(
    "shape",  # the last has layers on both sides of NARROW, and a lone unit
    ["[]", "[5] model.activation=relu", "[4,3] model.activation=logistic", "[19,18,1,7]"],
)
@pytest.mark.parametrize("data", ["dataset=yeast", CLASSES, NUMBERS])
def test_kernel_equals_autograd(data, shape):
    config = config_of(f"{data} model.hidden={shape} dataset.val_fraction=0.1")
    folds = list(study_folds(config, source_for(config).arrays["labels"], range(3)))
    block, chosen = Block(config, folds, shuffles=False), np.array([0, 2])
    weights = block.first_weights()[chosen]
    scores, gradients = block.evaluate(chosen, weights)
    ours = {"train": scores} | {
        split: block.score(split, chosen, weights) for split in ("val", "test")
    }
    close = {"rtol": 0, "atol": 1e-14} if "yeast" in data else {"rtol": 1e-5, "atol": 1e-6}

    for place, network in enumerate(chosen):
        task = TableTask(config, CPU, folds[network].rows)
        model = task.model(0)
        model.load_state_dict(block.state_dict(network, weights[place].numpy()))
        for name, split in task.splits.items():
            sums, _ = task.measure(model, (split.features, split.labels), None)
            theirs = task.scores({key: value.item() / split.size for key, value in sums.items()})
            np.testing.assert_allclose(ours[name][place], list(theirs.values()), **close)
            if name == "train":
                expected = torch.autograd.grad(sums["loss"] / split.size, list(model.parameters()))
        found = block.state_dict(network, gradients[place].numpy())
        torch.testing.assert_close(tuple(found.values()), expected, **close)


def line_for(data, optimizer):
    line = f"{data} optimizer={optimizer} optimizer.weight_decay=1e-4"
    return f"{line} {BOUNDS}" if optimizer == "bsadam" else line


@pytest.mark.parametrize(
    "line",
    [
        *(line_for("dataset=iris dataset.folds=3 trainer.error_goal=0.2", o) for o in IN_BLOCKS),
        *(line_for(CLASSES, name) for name in ("bsadam", "sgdm", "adam", "mpr+")),
        line_for(f"{NUMBERS} dataset.val_fraction=0.2 scheduler=cosine", "adamw"),
        line_for(f"{CLASSES} trainer.batch_size=null trainer.error_goal=1.05", "adam"),
        line_for("dataset=sonar trainer.batch_size=16 trainer.error_goal=0.235", "sgdm"),
    ],
)
def test_a_network_trains_in_a_block_as_it_does_alone(bench, line, monkeypatch):
    line += " trainer.epochs=" + (
        "3" if "csv" in line else "8" if any(n in line for n in CG) else "20"
    )
    together = bench.train(line)
    monkeypatch.setattr(Config, "trains_in_blocks", False)
    alone = bench.train(line)
    assert "block_revision" in together.summary and "block_revision" not in alone.summary
    close = {"rtol": 1e-3, "atol": 1e-5} if "csv" in line else {"rtol": 1e-7, "atol": 1e-9}
    pd.testing.assert_frame_equal(together.simulations, alone.simulations, **close)
    # The rates are pooled over a block.
    columns = [name for name in alone.metrics if not name.startswith(("rate_q", "clipped"))]
    pd.testing.assert_frame_equal(together.metrics[columns], alone.metrics[columns], **close)
    torch.testing.assert_close(together.checkpoint["models"], alone.checkpoint["models"], **close)


@pytest.mark.parametrize(
    "line", ["dataset=iris optimizer=mpr+", "dataset=iris optimizer=adam", f"{CLASSES} {BOUNDS}"]
)
def test_a_block_resumes_from_its_middle(bench, monkeypatch, line):
    line += " trainer.epochs=12 scheduler=cosine"
    whole, epoch, epochs = bench.train(line), BlockTraining.epoch, []

    def counted(training):
        epochs.append(len(training.metrics.epochs))
        if epochs == list(range(6)):
            time.sleep(0.5)  # for the main thread to save
            raise KeyboardInterrupt
        epoch(training)

    monkeypatch.setattr(BlockTraining, "epoch", counted)
    monkeypatch.setattr(blocks, "SECONDS_BETWEEN_STATES", 0)
    monkeypatch.setattr("bsbench.study.run.CheckpointClock.is_due", lambda _: True)
    with pytest.raises(KeyboardInterrupt):
        bench(f"train {line} output_dir=cut")
    before = len(epochs)
    assert_same_run(bench.train(line, "cut"), whole)
    assert epochs[before] == 5


@pytest.mark.parametrize(
    "line",
    ["dataset=iris optimizer=pr", "dataset=iris optimizer=sgdm", f"{CLASSES} range_test.steps=300"],
)
def test_more_simulations_keep_the_networks_that_are_done(bench, line):
    line += " trainer.epochs=9"
    for count in 1, 2, 3:
        said = bench(f"train {line} simulations={count}").err
    short, _, long = sorted(runs_in(), key=lambda run: run.summary["networks"])
    assert (
        f"Resuming after network {2 * short.summary['networks']}." in said
        and "Range test" not in said
    )
    assert (
        (long.path / "simulations.csv")
        .read_text()
        .startswith((short.path / "simulations.csv").read_text())
    )
    afresh = bench.train(f"{line} simulations=3")
    pd.testing.assert_frame_equal(long.simulations, afresh.simulations, rtol=1e-12)
    pd.testing.assert_frame_equal(long.metrics, afresh.metrics, rtol=1e-12)
    assert "Resuming" not in bench(f"train {line} simulations=4 force=true").err
