import math
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import assert_same_run, config_of, runs_in
from torch import nn

from bsbench.optim import NoBoundsError, bounds_search, find_bounds, range_test
from scripts.regret.tasks import TASKS, write_data

RATES = np.logspace(-5, 1, 900)
# It falls by 2 and rises by 2 per decade from 0.1, so it leaves the floor at 10^−0.9.
VALLEY = np.interp(np.log10(RATES), [-4, -2, -1, 1], [2.3, 0.3, 0.3, 4.3])


@pytest.mark.parametrize("seed", range(5))
def test_finds_the_end_of_a_noisy_floor(seed):
    noisy = VALLEY + np.random.default_rng(seed).normal(0, 0.05, len(RATES))
    min_lr, max_lr = find_bounds(RATES, noisy)
    assert max_lr == pytest.approx(10**-0.9, rel=0.1)
    assert min_lr == pytest.approx(max_lr / 30, rel=0.01)


@pytest.mark.parametrize("tail", [math.nan, math.inf])
def test_a_tail_that_is_not_finite_changes_nothing(tail):
    assert find_bounds([*RATES, 11, 12], [*VALLEY, tail, tail]) == find_bounds(RATES, VALLEY)


@pytest.mark.parametrize(
    "rates, losses, reason",
    [
        (RATES[:3], [3, 2, 1], "too_short"),
        (RATES, np.full(900, 2.3), "flat"),
        (RATES, np.random.default_rng(0).normal(2.3, 0.1, 900), "flat"),
        (RATES, 2.3 + RATES, "too_short"),
        (RATES, 2.3 + RATES * 1e4, "only_rises"),
        (RATES[:3], [2.3, math.nan, math.nan], "only_rises"),
        (RATES[:500], VALLEY[:500], "never_rises"),
    ],
)
def test_curves_without_bounds(rates, losses, reason):
    with pytest.raises(NoBoundsError) as caught:
        find_bounds(rates, losses)
    assert caught.value.reason == reason


def test_command_writes_the_curve_and_prints_a_command_that_runs(bench):
    result = bench("lr-range-test range_test.steps=300 trainer.epochs=2 'output_dir=\"my runs\"'")
    [probe] = runs_in("my runs")
    curve = probe.table("range_test.csv")
    assert list(curve) == ["lr", "loss"] and len(curve) > 12  # digits has 12 batches
    assert (probe.path / "range_test.png").read_bytes().startswith(b"\x89PNG")
    assert "short probe" in result.err
    program, *words = shlex.split(result.out.splitlines()[-1])
    assert program == "bsbench" and bench(shlex.join(words)).status == 0
    trained, _ = runs_in("my runs")
    [tried] = probe.table("range_trials.csv").query("chosen == 1").itertuples()
    assert (trained.summary["min_lr"], trained.summary["max_lr"]) == (tried.min_lr, tried.max_lr)


def test_three_steps_give_advice_and_keep_the_curve(bench):
    assert "range_test.steps" in bench.refusal("train range_test.steps=3", status=1)
    [run] = runs_in()
    assert len(run.table("range_test.csv")) == 3
    assert run.summary["status"] == "failed" and "max_lr" not in run.summary


@pytest.mark.parametrize("start", ["end_lr=0.01", "start_lr=30", "mode=linear"])
def test_trials_look_past_the_ends_of_the_probe(bench, start):
    run = bench.train(f"range_test.steps=300 range_test.{start} trainer.epochs=1")
    assert 0.3 < run.summary["max_lr"] < 10


@pytest.mark.parametrize("layer", ["batch norm", "dropout"])
def test_probe_leaves_no_trace(bench, toy_ptb, layer, monkeypatch):
    # No narrower: oneDNN corrupts memory on a strided 1×1 convolution of 4 channels.
    monkeypatch.setattr("bsbench.models.resnet.STAGES", ((8, 1), (8, 1)))
    line = f"{toy_ptb} model.dropout=0.1" if layer == "dropout" else "dataset=digits model=resnet34"
    # The text's 12 steps are too few to learn in, so its trials are repeated at full length.
    probed = bench.train(f"{line} trainer.epochs=2 range_test.steps=600")
    bounds = "optimizer.min_lr={min_lr} optimizer.max_lr={max_lr}".format(**probed.summary)
    assert_same_run(probed, bench.train(f"{line} trainer.epochs=2 {bounds}"))
    assert "max_lr: null" in (probed.path / "config.yaml").read_text()


@pytest.mark.parametrize("bound", ["min_lr=0.002", "max_lr=0.06"])
def test_one_bound_settles_the_other_without_a_probe(bench, bound):
    run = bench.train(f"optimizer.{bound} trainer.epochs=1")
    assert (run.summary["min_lr"], run.summary["max_lr"]) == (0.002, 0.06)
    assert not (run.path / "range_test.csv").exists()


@pytest.mark.parametrize(
    "task, seed, least",
    [
        ("MLP, batch 512", 0, 0.945),
        ("Table that can be memorised", 0, 0.98),
        ("Table with noisy classes", 0, 0.69),
        ("ecoli, logistic units, full batch", 0, 0.83),
        ("yeast, two ReLU layers, batch 32", 1, 0.535),  # a steep start kills it
        # Low rates stall on a plateau.
        pytest.param("diabetes, batch 16, weight decay", 2, 0.748, marks=pytest.mark.real_data),
    ],
)
def test_tasks_that_mislead_a_probe(bench, task, seed, least):
    """`least` is two points under the best on a grid."""
    write_data(Path("made-up"))
    run = bench.train(f"{TASKS[task].format(data='made-up')} seed={seed}")
    assert run.summary["val_accuracy"] > least
    trials = run.table("range_trials.csv")
    [chosen] = trials[trials.chosen == 1].itertuples()
    assert chosen.max_lr == run.summary["max_lr"]
    assert not np.isinf(trials[trials.max_lr < 2.9 * chosen.max_lr].train_loss).any()


@pytest.mark.parametrize("epochs", [5, 125])
@pytest.mark.parametrize("reading", [0.613, 1.84, 5.52])
def test_resnet34_gets_about_the_papers_bound_although_its_probe_reads_past_a_cliff(
    reading, epochs
):
    """These trials were measured on CIFAR-10. They favour a seventh of the paper's 0.5."""
    rates = [0.0227, 0.0681, 0.204, 0.613, 1.84, 5.52]
    losses = [1.438, 1.341, 1.355, 1.450, 1.757, 2.303]

    def run_trial(rung):
        max_lr = reading * 3**rung
        loss = float(np.interp(np.log(max_lr), np.log(rates), losses, right=math.inf))
        return bounds_search.Trial(max_lr / 30, max_lr, 200, loss, loss)

    found = bounds_search.RangeTest([], [], start_loss=2.5, steps=0)
    ladder = bounds_search._Ladder(found, run_trial, lengths=epochs * 391 / 200)
    assert ladder.choose(first_may_stand=True).max_lr == pytest.approx(0.613, rel=0.01)


def test_a_table_that_is_learnt_by_heart_does_not_raise_the_bounds(bench):
    """Its held-out loss falls with the rate, up to rates at which other folds diverge."""
    write_data(Path("made-up"))
    pd.read_csv("made-up/traits.csv")[:100].to_csv("few.csv", index=False)
    summary = bench.train("dataset=csv dataset.path=few.csv").summary
    assert summary["max_lr"] < 8 and summary["test_accuracy"] > 0.95


def test_no_bounds_is_a_result(bench):
    line = "model.hidden=[64,64,64,64,64,64,64,64] seed=1"
    result = bench(f"train {line}")
    assert result.status == 0 and "no bounds that were tried made Bsadam learn" in result.out
    assert runs_in()[0].summary["status"] == "no_bounds" and "max_lr" not in runs_in()[0].summary
    assert "Skipped" in bench(f"train {line}").out
    assert "1 with no bounds that learn" in bench("report").out
    assert pd.read_csv("results/runs/report/summary.csv").diverged.tolist() == [1]
    assert "no bounds that were tried" in bench.refusal(f"lr-range-test {line}", status=1)


def test_held_out_splits_play_no_part(bench):
    line = "range_test.steps=120 trainer.epochs=2 dataset.val_fraction=0.1"
    whole, cut = bench.train(line), bench.train(f"{line} dataset.limit_test=3")
    pd.testing.assert_frame_equal(whole.table("range_trials.csv"), cut.table("range_trials.csv"))


def test_cost_is_recorded_scaled_and_reported(bench):
    run = bench.train("range_test.steps=180 trainer.epochs=5", "runs")
    summary, trials = run.summary, run.table("range_trials.csv")
    assert trials.steps.max() == 30
    assert summary["range_test_steps"] == 6 + len(run.table("range_test.csv")) + trials.steps.sum()
    bench("report runs")
    row = pd.read_csv("runs/report/tables/digits-mlp.csv").iloc[0]
    assert row["Range test steps"] == summary["range_test_steps"]
    assert row["Seconds to target"] >= round(summary["range_test_seconds"], 1) - 0.05


def test_progress_shows_the_most_steps_and_time_that_are_left(bench, monkeypatch):
    monkeypatch.setattr("bsbench.progress.SECONDS_BETWEEN_LINES", 0)
    done = bench("train range_test.steps=180 trainer.epochs=5 output_dir=runs")
    line = r"range test: step (\d+)/(\d+), [\d:]+ left, may end early"
    steps, most = map(int, re.findall(line, done.err)[-1])
    assert steps == runs_in("runs")[0].summary["range_test_steps"]
    assert steps <= most == 6 + 180 + 8 * 30


def test_a_search_whose_trials_are_repeated_stays_within_its_most_steps():
    found = range_test(
        lambda: nn.Linear(1, 1),
        lambda model, batch: 1 + 0 * model(batch).sum(),  # nothing can learn this
        torch.ones(50, 1),
        batch_size=10,
        total_steps=20,
        probe_steps=180,
    )
    assert 4 + 180 + 8 * 20 < found.steps <= bounds_search.most_steps(180, 20) == 4 + 180 + 8 * 50


def test_the_longest_search_is_under_6_percent_of_resnets_recipe():
    config = config_of("model=resnet34")
    trial = config.range_test.steps // bounds_search.PROBE_STEPS_PER_TRIAL_STEP
    scoring = bounds_search.MAX_HELD_OUT / 128 / 3  # a forward pass is a third of a step
    steps = trial / 5 + config.range_test.steps + bounds_search.MAX_TRIALS * (trial + scoring)
    assert steps < 0.06 * config.trainer.epochs * 50_000 / 128


def test_library_function_stays_below_the_stability_limit_of_a_quadratic():
    """Momentum that averages, at rate r on curvature h, is stable up to r·h = 2(1 + β)/(1 − β)."""
    curvature, state = 100, torch.get_rng_state()
    found = range_test(
        lambda: nn.Linear(1, 1, bias=False),
        lambda model, batch: curvature / 2 * (model(batch) - 3).square().mean(),
        torch.ones(50, 1),
        batch_size=10,
        total_steps=200,
    )
    assert 0.1 < found.bounds[1] * curvature < 38 and found.chosen in found.trials
    assert torch.equal(state, torch.get_rng_state())


def test_library_function_says_when_nothing_learns():
    found = range_test(
        lambda: nn.Linear(1, 1),
        lambda model, batch: 1 + 0 * model(batch).sum(),
        torch.ones(10, 1),
        batch_size=5,
        total_steps=20,
        probe_steps=50,
    )
    with pytest.raises(NoBoundsError, match="no bounds that were tried"):
        _ = found.bounds
