import numpy as np
import pytest
from scipy import stats

from bsbench.report.speedup import Costs, further_rungs, geometric_mean, speedups, usable_rungs
from bsbench.report.statistics import mean_interval
from bsbench.report.verdicts import Pairing, holm, judge
from bsbench.report.wording import bracket, factor

AHEAD = [1.0, 1.1, 0.9, 1.2, 0.8]
BEHIND = [-lead for lead in AHEAD]


def pairing(leads, seeds=5, **facts):
    return Pairing(mean_interval(leads), seeds, **facts)


def test_holm_worked_by_hand():
    assert holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])


def test_p_value_and_what_could_have_shown_agree_with_scipy():
    leads = np.array([0.5, 1.4, 0.1, 0.9, 0.8])
    [alone], (among, _, _) = (
        judge([pairing(leads)]),
        judge([pairing(leads), *[pairing([1, -1, 0])] * 2]),
    )
    assert alone.word == "better"
    assert alone.p_value == pytest.approx(stats.ttest_1samp(leads, 0).pvalue)
    assert among.word == "unclear" and among.p_value == pytest.approx(3 * alone.p_value)
    at_the_limit = leads - leads.mean() + among.detectable
    assert stats.ttest_1samp(at_the_limit, 0).pvalue == pytest.approx(0.05 / 3)


@pytest.mark.parametrize("commands, most", [(200, 0.05), (4000, 0.05)])
def test_identical_optimizers_are_seldom_told_apart(commands, most):
    """Three optimizers on two accuracies and a loss, with a seed in fifty diverging."""
    random, false = np.random.default_rng(0), 0
    for _ in range(commands):
        pairings = []
        for resolution in 1 / 360, 1 / 360, 0:
            scores = (
                random.binomial(360, 0.99, (3, 5)) / 360
                if resolution
                else random.normal(size=(3, 5))
            )
            lost = random.random((3, 5)) < 0.02
            for rival in 1, 2:
                leads = (scores[rival] - scores[0])[~(lost[0] | lost[rival])]
                counts = (lost[rival] > lost[0]).sum(), (lost[0] > lost[rival]).sum()
                pairings.append(Pairing(mean_interval(leads, resolution=resolution), 5, *counts))
        false += any(verdict.word != "unclear" for verdict in judge(pairings))
    assert false <= most * commands


@pytest.mark.parametrize(
    "case, word",
    [
        (pairing(AHEAD), "better"),
        (pairing(BEHIND), "worse"),
        (pairing(AHEAD[:2], seeds=2), "unclear"),
        (pairing(BEHIND, objection="not bracketed"), "unclear"),
        (pairing(AHEAD[:4], diverged=1), "unclear"),
        (pairing(BEHIND[:4], diverged=1), "worse"),
        (pairing(BEHIND[:4], baseline_diverged=1), "unclear"),
        (pairing(AHEAD[:2], diverged=3), "worse"),
        (pairing([], seeds=2, diverged=2), "unclear"),
        (pairing([], baseline_diverged=5), "better"),
        (pairing([], baseline_diverged=5, has_learnt=False), "unclear"),
        (pairing([0, 0, 0]), "unclear"),
    ],
)
def test_rules(case, word):
    assert judge([case])[0].word == word


NOISE = np.array([-0.02, 0, 0.02])
LADDER = {share: 5 - np.log2(share) + NOISE for share in (0.25, 0.5, 1, 2, 4)}


def speedup_at(score, passes=10, seconds=1.0, ladder=LADDER):
    costs, baseline = Costs(passes, np.full(3, seconds)), Costs(10, np.ones(3))
    return speedups(ladder, {s: 10 * s for s in ladder}, baseline, score - NOISE, costs)


def test_speedup_worked_by_hand():
    in_steps, in_seconds = speedup_at(3.5, seconds=2)
    assert (in_steps.value, in_seconds.value) == pytest.approx((2**1.5, 2**0.5))
    assert 2.7 < in_steps.interval[0] < in_steps.value < in_steps.interval[1] < 2.95
    assert speedup_at(4, passes=20)[0].value == pytest.approx(1)  # it took twice the gradients
    mean = geometric_mean([speedup_at(4)[0], speedup_at(5.5)[0]])
    assert factor(mean) == "1.2×" and mean.value == pytest.approx(2**0.25)


def test_outside_the_ladder_there_is_a_bound():
    over, under, edge = (speedup_at(score)[0] for score in (1, np.inf, 3.001))
    assert (factor(over) + bracket(over), factor(under)) == ("over 4.0×", "under 0.25×")
    assert bracket(edge).endswith("over 4.0]")
    assert factor(speedup_at(1, ladder=LADDER | {4: LADDER[2]})[0]) == "over 2.0×"


def test_further_rungs_only_where_they_can_tell_something():
    near = {share: LADDER[share] for share in (0.5, 1, 2)}
    assert further_rungs(near, [4.5, np.inf]) == []
    assert further_rungs(near, [3.9, 6.1]) == [0.25, 4]
    flat = near | {2: near[1] + NOISE - 0.001}
    assert usable_rungs(flat) == further_rungs(flat, [3.9]) == []
