"""Windows of text, reconstruction and regression."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression
from support import CPU, assert_same_run, config_of, plain_batches, task_of
from torch.nn.functional import binary_cross_entropy, cross_entropy

import bsbench
from bsbench.data.folds import study_folds
from bsbench.tasks.base import Shard
from bsbench.tasks.text import PADDING
from bsbench.tasks.windows import WindowSplit
from bsbench.training.methods import build_method
from bsbench.training.world import World

GPT = "model=transformer model.width=16 dataset.window=8"
TABLE = "dataset=csv dataset.path=t.csv"


@pytest.mark.parametrize("length", [2, 5, 21, 22, 103])
def test_evaluation_counts_every_token_once(length):
    seen = []
    for batch in WindowSplit(torch.arange(length), window=5).batches(3, Shard()):
        [((inputs, targets), _)] = batch.pieces
        real = targets != PADDING
        assert batch.targets == real.sum() and torch.equal(
            inputs.flatten()[real] + 1, targets[real]
        )
        seen += targets[real].tolist()
    assert seen == list(range(1, length))


def test_training_windows_start_anywhere():
    split = WindowSplit(torch.arange(12), window=5)
    batches = [batch for seed in range(30) for batch in plain_batches(split, 4, seed)]
    assert all(torch.equal(inputs.flatten() + 1, targets) for inputs, targets in batches)
    assert {start for inputs, _ in batches for start in inputs[:, 0].tolist()} == set(range(7))


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("skip", [0, 3, 4, 9])
def test_windows_do_not_depend_on_how_many_are_drawn_at_once(monkeypatch, seed, skip):
    monkeypatch.setattr("bsbench.tasks.windows.BATCHES_AT_ONCE", 4)
    batches = WindowSplit(torch.arange(166), window=5).batches(3, Shard(), seed, skip)
    starts = torch.cat([batch.pieces[0].data[0][:, 0] for batch in batches])
    drawn = torch.randint(161, (33,), generator=torch.Generator().manual_seed(3))
    assert torch.equal(starts, (drawn if seed else torch.arange(0, 165, 5))[3 * skip :])


def test_transformer_learns_and_resumes(bench, cut, toy_ptb):
    line = f"{GPT} model.dropout=0.1 optimizer=muon optimizer.lr=0.03 trainer.steps=40"
    whole = bench.train(line)
    assert whole.summary["test_perplexity"] < 1.5 and len(whole.metrics) == 20
    cut(line, 11, "cut", every_step=True)
    assert_same_run(bench.train(line, "cut"), whole)


def test_conjugate_gradient_on_drawn_windows_has_the_true_gradient(toy_ptb):
    task = task_of(f"{GPT} optimizer=pr")
    method = build_method(task, task.config, 0, World(CPU))
    value, objective = method.value(), method.objective
    inputs, targets = map(
        torch.cat, zip(*plain_batches(task.splits["train"], 16, method.seed), strict=True)
    )
    loss = cross_entropy(objective.model(inputs).flatten(0, 1), targets)
    assert value == pytest.approx(loss.item())
    gradients = torch.autograd.grad(loss, objective.weights)
    torch.testing.assert_close([weight.grad for weight in objective.weights], list(gradients))


def test_characters():
    Path("words").mkdir()
    for name, text in {"train": "ab ab c\n\nab", "valid": "b", "test": "az"}.items():
        Path(f"words/{name}.txt").write_text(text)
    source = task_of(f"{GPT} dataset=text dataset.path=words dataset.tokens=char").source
    read = {
        name: "".join(source.names[n] for n in tokens) for name, tokens in source.arrays.items()
    }
    assert read == {"train": "ab ab <unk><eos><eos>ab<eos>", "val": "b<eos>", "test": "a<unk><eos>"}


@pytest.mark.parametrize("optimizer", ["adamw optimizer.lr=0.01", "mpr+ trainer.batch_size=2000"])
def test_autoencoder_beats_the_mean_image(bench, optimizer):
    line = f"dataset=digits model=autoencoder optimizer={optimizer} trainer.steps=150"
    run, source = bench.train(line), task_of(line).source
    train, test = (
        torch.tensor(source.arrays[f"{s}_images"]).permute(0, 3, 1, 2) for s in ("train", "test")
    )
    summary, pixels = run.summary, test / 16
    assert (summary["metric"], summary["higher_is_better"]) == ("loss", False)
    assert (
        summary["test_squared_error"] < 0.7 * ((train / 16).mean(0) - pixels).square().sum() / 360
    )
    loss = binary_cross_entropy(bsbench.load_model(run.path)(test), pixels, reduction="sum") / 360
    assert summary["test_loss"] == pytest.approx(loss.item(), rel=1e-4)


@pytest.fixture
def prices():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(120, 2)), columns=["a", "b"]).round(3)
    frame["price"] = (2e6 + 3e5 * frame.a - 1e5 * frame.b + 1e4 * random.normal(size=120)).round(2)
    frame.to_csv("t.csv", index=False)
    return frame


def test_regression_equals_least_squares_in_the_targets_unit(bench, prices):
    line = f"{TABLE} dataset.target=price model.hidden=[] optimizer=mpr+ trainer.epochs=20"
    run, rows = bench.train(line, "runs"), prices[["a", "b"]]
    for fold in study_folds(config_of(line), prices.price.to_numpy(), range(5)):
        train, test = fold.rows["train"], fold.rows["test"]
        fitted = LinearRegression().fit(rows.iloc[train], prices.price[train])
        expected = np.sqrt(np.mean((fitted.predict(rows.iloc[test]) - prices.price[test]) ** 2))
        assert run.simulations.test_rmse[fold.number] == pytest.approx(expected, rel=1e-3)
    predicted = bsbench.load_model(run.path, fold=4)(rows).detach().numpy()
    np.testing.assert_allclose(predicted, fitted.predict(rows), rtol=1e-4)
    assert run.summary["metric"] == "rmse" and "Test rmse" in bench("report runs").out


def test_a_trained_model_knows_merged_categories_by_any_of_their_spellings():
    Path("t.csv").write_text("hue,label\n" + "red,a\nblue,a\nRed.,b\nblue,b\n" * 5)
    encoder = task_of(f"{TABLE} dataset.merge_categories=true").encoder
    assert encoder(pd.DataFrame({"hue": ["Red.", "green"]})).tolist() == [[1, 0], [0, 0]]


def test_the_target_is_standardised_from_the_training_fold(prices):
    task = task_of(f"{TABLE} dataset.regression=true")
    assert task.target.mean == pytest.approx(prices.price[task.rows["train"]].mean())
    assert task.splits["train"].labels.std(correction=0) == pytest.approx(1, rel=1e-5)


def test_a_continuous_column_that_was_not_named_is_refused_with_both_ways_out(bench, prices):
    advice = bench.refusal(f"train {TABLE}")
    assert "dataset.regression=true" in advice and "dataset.target" in advice
    prices.loc[3, "price"] = None
    prices.to_csv("t.csv", index=False)
    assert "line 5 has no class or value" in bench.refusal(f"train {TABLE} dataset.regression=true")
