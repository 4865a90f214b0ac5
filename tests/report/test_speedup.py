import numpy as np
import pandas as pd
import pytest

from bsbench.report.speedup import Speedup, geometric_mean, speedup, usable
from bsbench.report.wording import bracket, factor

SHARES, NOISE = np.array([0.25, 0.5, 1, 2, 4]), np.array([-0.02, 0, 0.02, 0, 0])
LADDER = pd.DataFrame(np.exp(NOISE)[:, None] / SHARES, columns=SHARES)  # the loss is 1 / budget


def speedup_at(loss, cost=1, ladder=LADDER):
    ladder = usable(ladder)
    return speedup(ladder, pd.Series(loss * np.exp(-NOISE)), ladder.columns.to_numpy() / cost)


def test_speedup_worked_by_hand():
    # The logarithms differ by twice the noise, whose t interval is 2.776 * 0.0283 / √5 wide.
    expected = 3 * np.exp([0, -0.0351, 0.0351])
    assert speedup_at(1 / 3)[:3] == pytest.approx(expected, rel=0.004)
    assert speedup_at(1 / 2, cost=2).value == pytest.approx(1, rel=0.004)  # twice the gradients


def test_errors_of_tasks_add_as_squares():
    mean = geometric_mean([Speedup(2, 2 / np.e**0.3, 2), Speedup(8, 8 / np.e**0.4, 8 * np.e)])
    assert mean[:3] == pytest.approx(4 * np.exp([0, -0.25, 0.5]))


def test_outside_the_ladder_there_is_a_bound():
    over, under, edge = map(speedup_at, (0.1, 9, 0.252))
    assert (factor(over) + bracket(over), factor(under)) == ("over 4.0×", "under 0.25×")
    assert bracket(edge).endswith("over 4.0]")
    level = LADDER.copy()
    level[4.0] = level[2.0]
    assert factor(speedup_at(0.1, ladder=level)) == "over 2.0×"


def test_a_diverged_seed_is_counted_and_does_not_erase_the_others():
    theirs = LADDER.copy()
    theirs.loc[3, 2.0] = np.inf
    for found in speedup_at(np.array([*[1 / 1.7] * 4, np.inf])), speedup_at(1 / 1.7, ladder=theirs):
        assert (factor(found), found.left_out) == ("1.7×", 1)


def test_a_baseline_that_does_not_gain_gives_no_speedup():
    assert usable(
        pd.DataFrame(1 + np.outer(NOISE + 0.001, [2, 1, 0, -1, -2]), columns=SHARES)
    ).empty


@pytest.mark.parametrize("seeds", [3, 5])
def test_the_interval_covers_the_truth_nineteen_times_in_twenty(seeds):
    random, covered = np.random.default_rng(0), 0
    for _ in range(400):
        luck = np.exp(random.normal(0, 0.03, (seeds, 6)) + random.normal(0, 0.1, (seeds, 1)))
        losses = luck * (0.3 + np.array([*SHARES, 1.5]) ** -0.5)
        found = speedup(
            pd.DataFrame(losses[:, :5], columns=SHARES), pd.Series(losses[:, 5]), SHARES
        )
        covered += found.low <= 1.5 <= found.high
    assert 0.92 <= covered / 400 <= 0.98
