import numpy as np
import pandas as pd
import pytest
from invented import table_of_runs
from scipy import stats

from bsbench.report.judge import holm, judge

AHEAD = np.array([1.0, 1.1, 0.9, 1.2, 0.8])
ZERO = np.zeros(5)
LOST = np.nan  # a seed that diverged


def verdicts(*tasks, **facts):
    """Each task is the scores of `ours` and of the baseline."""
    runs = table_of_runs([{"ours": ours, "base": base} for ours, base in tasks], **facts)
    return judge(runs, "base").query("optimizer == 'ours'")


def test_holm_worked_by_hand():
    assert holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])


def test_p_value_and_smallest_detectable_difference_agree_with_scipy():
    leads, level = np.array([0.5, 1.4, 0.1, 0.9, 0.8]), ([1, -1, 0], [0, 0, 0])
    alone, among = verdicts((leads, ZERO)).iloc[0], verdicts((leads, ZERO), level, level).iloc[0]
    assert alone.verdict == "better"
    assert alone.p_value == pytest.approx(stats.ttest_1samp(leads, 0).pvalue)
    assert among.verdict == "unclear" and among.p_value == pytest.approx(3 * alone.p_value)
    at_the_limit = leads - leads.mean() + among.detectable
    assert stats.ttest_1samp(at_the_limit, 0).pvalue == pytest.approx(0.05 / 3)


@pytest.mark.parametrize("seeds, unstable", [(5, 0.02), (5, 0.3), (5, 0.5), (3, 0.5), (9, 0.5)])
def test_equally_unstable_optimizers_are_seldom_told_apart(seeds, unstable):
    random = np.random.default_rng(0)
    scores = random.normal(size=(400, 2, seeds))
    scores[random.random(scores.shape) < unstable] = LOST
    runs = table_of_runs(
        [dict(zip("ab", pair, strict=True)) for pair in scores], val_loss=1, start_loss=2
    )
    false = judge(runs, "a", correct_over=None).verdict.isin(["better", "worse"]).sum()
    assert stats.binomtest(false, 400, 0.05, "greater").pvalue > 0.05


def test_a_rival_changes_nobody_elses_verdict():
    scores = {"ours": [0.5, 1.4, 0.1, 0.9, 0.8], "base": ZERO}
    alone, among = (judge(table_of_runs([each]), "base") for each in (scores, scores | {"x": ZERO}))
    assert alone.p_value[0] == among.p_value[0] and among.verdict[0] == "better"


def test_a_constant_metric_has_no_invented_interval():
    runs = table_of_runs([{"ours": ZERO + 0.5, "base": ZERO + 0.5}], test_rows=64)
    rows = judge(runs, "base")
    assert (rows.ci_high - rows.ci_low).max() < 1e-5 and rows.verdict[0] == "unclear"


@pytest.mark.parametrize(
    "ours, base, verdict",
    [
        (AHEAD, ZERO, "better"),
        (-AHEAD, ZERO, "worse"),
        (AHEAD[:2], ZERO[:2], "unclear"),
        ([*AHEAD[:4], LOST], ZERO, "unclear"),
        ([*-AHEAD[:4], LOST], ZERO, "worse"),
        (-AHEAD, [0, 0, 0, 0, LOST], "unclear"),
        ([*AHEAD[:2], LOST, LOST, LOST], ZERO, "unclear"),
        ([LOST] * 5, AHEAD, "worse"),
        ([LOST] * 2, ZERO[:2], "unclear"),
        (AHEAD, [LOST] * 5, "better"),
        (ZERO, ZERO, "unclear"),
    ],
)
def test_rules(ours, base, verdict):
    assert list(verdicts((ours, base), val_loss=1, start_loss=2).verdict) == [verdict]


def test_outlasting_a_baseline_without_learning_is_no_verdict():
    assert list(verdicts((AHEAD, [LOST] * 5), val_loss=3, start_loss=2).verdict) == ["unclear"]


def test_trials_are_not_scored():
    runs = table_of_runs([{"ours": -AHEAD, "base": ZERO}])
    trials = table_of_runs([{"ours": 9 * AHEAD}]).assign(role="trial", seed=9)
    assert list(judge(pd.concat([runs, trials]), "base")["mean"]) == pytest.approx([-1, 0])


def test_a_margin_moves_the_line():
    runs = table_of_runs([{"ours": -AHEAD, "base": ZERO}])
    found = [judge(runs, "base", margin=margin).verdict[0] for margin in (0.5, 1, 1.5)]
    assert found == ["worse", "unclear", "better"]
