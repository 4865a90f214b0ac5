import numpy as np
import pytest

from bsbench.report.speedup import Costs, geometric_mean, speedups, usable_shares
from bsbench.report.wording import bracket, factor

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


def test_a_baseline_that_does_not_gain_gives_no_speedup():
    assert usable_shares(LADDER) == [0.25, 0.5, 1, 2, 4]
    assert usable_shares(LADDER | {2: LADDER[1] + NOISE - 0.001}) == []
