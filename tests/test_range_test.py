import math
import shlex

import numpy as np
import pytest
from support import assert_same_run, runs_in

from bsbench.optim import NoBoundsError, find_bounds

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
    assert (trained.summary["min_lr"], trained.summary["max_lr"]) == find_bounds(
        curve.lr, curve.loss
    )


def test_three_steps_give_advice_and_keep_the_curve(bench):
    assert "range_test.steps" in bench.refusal("train range_test.steps=3", status=1)
    [run] = runs_in()
    assert len(run.table("range_test.csv")) == 3
    assert run.summary["status"] == "failed" and "max_lr" not in run.summary


@pytest.mark.parametrize("start", ["end_lr=0.01", "start_lr=30", "mode=linear"])
def test_range_is_extended_rather_than_an_end_reported(bench, start):
    run = bench.train(f"range_test.steps=300 range_test.{start} trainer.epochs=1")
    assert 0.1 < run.summary["max_lr"] < 3


@pytest.mark.parametrize("layer", ["batch norm", "dropout"])
def test_probe_leaves_no_trace(bench, toy_ptb, layer, monkeypatch):
    monkeypatch.setattr("bsbench.models.resnet.STAGES", ((4, 1), (8, 1)))
    line = f"{toy_ptb} model.dropout=0.1" if layer == "dropout" else "dataset=digits model=resnet34"
    probed = bench.train(f"{line} trainer.epochs=2 range_test.steps=300")
    bounds = "optimizer.min_lr={min_lr} optimizer.max_lr={max_lr}".format(**probed.summary)
    assert_same_run(probed, bench.train(f"{line} trainer.epochs=2 {bounds}"))
    assert "max_lr: null" in (probed.path / "config.yaml").read_text()


def test_one_bound_may_be_given(bench):
    summary = bench.train("optimizer.min_lr=0.002 range_test.steps=300 trainer.epochs=1").summary
    assert summary["min_lr"] == 0.002 and summary["max_lr"] > 0.1
