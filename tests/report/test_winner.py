"""No verdict that the data does not support."""

import numpy as np
import pytest
from invented import REPORT, invent, invent_study, summary, table, table_of_runs

from bsbench.report.judge import judge

GOOD, BAD = [0.90, 0.91, 0.92], [0.50, 0.52, 0.51]
TUNING = "dataset.val_fraction=0.1"
MINE = "optimizer=mine.Signum"


def verdict(bench):
    out = bench("report runs").out
    assert summary().winner.any() == ("clearly ahead of every" in out)
    return out


@pytest.mark.parametrize("seeds, rows, accuracy", [(3, 360, 0.97), (3, 30, 0.9), (5, 10_000, 0.98)])
def test_identical_optimizers_seldom_give_a_winner(seeds, rows, accuracy):
    scores = np.random.default_rng(0).binomial(rows, accuracy, (1000, 2, seeds)) / rows
    runs = table_of_runs([dict(zip("ab", pair, strict=True)) for pair in scores], test_rows=rows)
    wins = judge(runs, "a", correct_over=None).verdict.isin(["better", "worse"]).sum()
    assert wins <= 50 + 14 * (rows > 1000)  # where no floor helps, the simulation's own noise


def test_seeds_that_agree_by_chance_are_no_evidence(bench):
    invent("optimizer=adam", np.array([352, 350, 351]) / 360, rows=1797, test_rows=360)
    invent("optimizer=sgdm", np.array([350, 348, 349]) / 360, rows=1797, test_rows=360)
    assert "[-0.13, +1.25]" in verdict(bench)  # 2 ± 4.303 / √3 images


def test_a_winner_needs_three_shared_seeds(bench):
    invent("optimizer=adam", GOOD)
    invent("optimizer=sgdm", BAD, seeds=[1, 2, 3])
    assert "needs 3 seeds" in verdict(bench)


def test_a_rivals_divergence_makes_no_winner(bench):
    invent("optimizer=adam", [0.1] * 3)
    invent("optimizer=sgd", [0] * 3, status="diverged")
    assert "does not show that adam did well" in verdict(bench)


def test_versions_and_namesakes_are_different_optimizers(bench):
    invent(f"{MINE} {TUNING}", GOOD, 0.9, optimizer_code="old", started="2020")
    invent(f"{MINE} {TUNING}", BAD, 0.5, optimizer_code="new", started="2021")
    invent(f"optimizer=yours.Signum {TUNING}", BAD, 0.5, optimizer_code="other")
    verdict(bench)
    assert table("digits-mlp").Optimizer.tolist() == [
        "Signum (mine.Signum, code old)",
        "Signum (mine.Signum, code new, latest)",
        "Signum (yours.Signum)",
    ]
    assert summary().latest.tolist() == [False, True, True]


@pytest.mark.parametrize(
    "ours, theirs, shown",
    [
        ("adam", "sgdm trainer.clip_norm=0.01", ["clip_norm=null", "clip_norm=0.01"]),
        ("adam", "sgdm scheduler.warmup_epochs=2", ["warmup_epochs=0", "warmup_epochs=2"]),
        ("bsadam", "sgdm scheduler.warmup_steps=9", ["automatic bounds", "warmup_steps=9"]),
        ("bsadam", "sgdm scheduler=cosine", ["automatic bounds", "scheduler=cosine"]),
        ("adam", "sgdm optimizer.momentum=0.5", ["lr=0.001", "momentum=0.5"]),
        ("adam", "sgdm trainer.accumulate=2", ["accumulate=1", "accumulate=2"]),
        ("mine.S +optimizer.x=null", "mine.S", ["x=null", "x=default"]),
        ("mine.S +optimizer.x=true", "mine.S +optimizer.x=1", ["x=true", "x=1"]),
    ],
)
def test_every_difference_is_shown(bench, ours, theirs, shown):
    invent(f"optimizer={ours}", GOOD)
    invent(f"optimizer={theirs}", BAD)
    assert ("differ in trainer.clip_norm" in verdict(bench)) == ("clip" in theirs)
    for settings, expected in zip(table("digits-mlp").Settings, shown, strict=True):
        assert expected in settings


def test_defaults_are_not_listed(bench):
    names = "bsadam", "adam", "sgdm", "rmsprop", "adagrad", "pr", "mpr+", "mine.S"
    for name in names:
        invent(f"optimizer={name}", GOOD)
    verdict(bench)
    assert set(table("digits-mlp").Settings) == {
        "automatic bounds",
        "",
        "lr=0.001",
        "lr=0.01",
        "lr=0.1",
    }


def test_one_and_one_point_zero_are_one_setting(bench):
    for value in "1 +optimizer.y=[2]", "1.0 +optimizer.y=[2.0]":
        invent(f"{MINE} +optimizer.x={value}", GOOD)
    assert "duplicate" in verdict(bench) and summary().seeds.tolist() == [3]


@pytest.mark.parametrize("trials, named", [(2, True), (3, False)])
def test_no_winner_with_over_twice_the_trials(bench, trials, named):
    for rate in range(1, trials + 1):
        invent(f"optimizer=adam optimizer.lr={rate} {TUNING}", GOOD, 0.5 + rate / 10)
    invent(f"optimizer=sgdm {TUNING}", BAD, 0.5)
    assert ("No winner: adam had 3 tuning trials, and sgdm only 1" in verdict(bench)) != named
    assert table("digits-mlp").Trials.tolist() == [str(trials), "1"]


def test_on_perplexity_lower_wins_and_validation_ranks_no_optimizers(bench):
    for name, test, validation in ("adam", 90, 95), ("sgd", 100, 80), ("sgdm", 110, 85):
        invent(f"dataset=ptb optimizer={name}", [test, test + 1, test + 3], validation)
    assert "adam is clearly ahead" in verdict(bench)
    rows = table("ptb-lstm")
    assert rows.Optimizer.tolist() == ["adam", "sgd", "sgdm"] and rows.Difference[0] == "-10.00"
    assert r"\textbf{91.33}" in (REPORT / "tables/ptb-lstm.tex").read_text()


def test_settings_are_compared_on_the_seeds_that_they_share(bench):
    invent(f"optimizer=adam optimizer.lr=1 {TUNING}", [0.5, 0.5], [0.60, 0.99])
    invent(f"optimizer=adam optimizer.lr=2 {TUNING}", [0.5], [0.61])
    verdict(bench)
    assert summary().query("chosen")["optimizer.lr"].tolist() == [2]


def test_on_a_table_each_fold_chooses_for_itself(bench):
    line = f"dataset=iris dataset.folds=3 optimizer=adam {TUNING} optimizer.lr"
    invent_study(f"{line}=1", val_accuracy=[0.9, 0.9, 0.5], test_accuracy=[0.1, 0.2, 0.3])
    invent_study(f"{line}=2", val_accuracy=[0.8, 0.8, 0.6], test_accuracy=[0.4, 0.5, 0.9])
    assert "chosen per fold: lr=1 (2); lr=2 (1)" in verdict(bench)
    assert summary().query("chosen")["mean"].tolist() == pytest.approx([(0.1 + 0.2 + 0.9) / 3])


def test_a_tuning_sweep_shows_no_test_score(bench):
    sweep = (
        f"train -m optimizer=adam optimizer.lr=0.1,0.01 trainer.epochs=1 {TUNING} output_dir=runs"
    )
    for result in bench(sweep), bench(sweep), bench("runs runs"), bench("report runs"):
        text = (result.out + result.err).lower()
        assert "val" in text and "test accuracy" not in text
