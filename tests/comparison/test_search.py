import math

import numpy as np
import pytest
from scipy.stats import norm, rankdata
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern

from bsbench import bracket
from bsbench.bracket import Result, walk
from bsbench.comparison import search
from bsbench.comparison.search import choose, propose
from bsbench.comparison.space import MOMENTUM, Choices, Range, usual_range, values_at


def walked(score, start=0, margins=(1, 1), learnt=lambda score: True):
    results = {}
    while (step := walk(results, start, *margins)).wanted:
        results |= {rung: Result(score(rung), learnt(score(rung))) for rung in step.wanted}
    return step.best, list(results)


def bowl(best, cliff=3):
    return lambda rung: math.inf if rung > best + cliff else 1 + (rung - best) ** 2


def test_the_walk_worked_by_hand():
    assert walked(bowl(3)) == (3, [-1, 0, 1, 2, 3, 4])
    assert walked(bowl(0), margins=(3, 2)) == (0, [-1, 0, 1, -2, 2, -3])
    assert walked(bowl(-6, cliff=1)) == (-6, [-1, 0, 1, -2, -3, -4, -5, -6, -7])


@pytest.mark.parametrize("start", range(-12, 13, 3))
def test_where_it_starts_does_not_matter(start):
    assert walked(bowl(2), start)[0] == 2


def test_it_gives_up_where_nothing_works_or_nothing_ends():
    best, tried = walked(lambda rung: math.inf)
    assert best is None and len(tried) == bracket.MAX_FAILURES
    best, tried = walked(lambda rung: -rung)
    assert best is None and len(tried) == bracket.MAX_RUNGS


@pytest.mark.parametrize("noise, margins", [(1e-4, (1, 1)), (0.05, (1, 1)), (0.5, (3, 2))])
def test_chance_among_dead_networks_is_no_bracket(noise, margins):
    def score(rung):
        return 2.3 - noise * (rung == 0) if rung >= -2 else bowl(-4)(rung) / 2

    assert walked(score, margins=margins, learnt=lambda score: score < 2.2)[0] == -4


def test_a_rate_that_changes_nothing_is_settled():
    assert walked(lambda rung: 1.0)[0] == 0


def test_the_model_is_scikit_learns_gaussian_process_on_ranks():
    random = np.random.default_rng(0)
    tried, wanted, scores = random.random((9, 3)), random.random((5, 3)), random.random(9)
    kernel = Matern([0.6, 1, 1], nu=2.5)
    model = GaussianProcessRegressor(kernel, alpha=0.1, optimizer=None)
    model.fit(tried, norm.ppf((rankdata(scores) - 0.5) / 9))
    ours = search._predict(tried, scores, wanted, has_rate=True)
    np.testing.assert_allclose(ours, model.predict(wanted, return_std=True))


def searched(score, trials=12, shift=0.0):
    positions = [[shift + rate, 0.5, 0.5] for rate in (-0.5, 0, 0.5)]
    while len(positions) < trials:
        positions.append(propose(positions, list(map(score, positions)), True, len(positions)))
    return positions, positions[choose(positions, list(map(score, positions)), True)]


def valley(position):
    return (position[0] - 0.7) ** 2 + (position[1] - 0.9) ** 2 + (position[2] - 0.2) ** 2 / 9


def test_it_moves_the_rate_and_the_other_settings_to_the_best():
    _, best = searched(valley, 20)
    assert best[:2] == pytest.approx([0.7, 0.9], abs=0.2)


def test_neither_the_unit_of_the_rate_nor_the_scale_of_the_score_matters():
    positions, _ = searched(valley)
    moved, _ = searched(lambda p: 1e-9 * math.exp(valley([p[0] + 3, *p[1:]])), shift=-3)
    np.testing.assert_allclose(np.add(moved, [3, 0, 0]), positions, atol=1e-9)
    assert searched(valley, 16)[0][:12] == positions  # more trials keep the first ones


def test_a_lucky_trial_beside_a_cliff_is_not_chosen():
    rates = [[rate] for rate in (-1, -0.6, -0.5, -0.4, 0, 0.05, 0.1)]
    scores = [2, 1.1, 1.05, 1.1, 1.0, math.inf, math.inf]
    assert -0.6 <= rates[choose(rates, scores, True)][0] <= -0.4


def test_ranges_worked_by_hand():
    space = {
        "betas": usual_range("betas", [0.0, 0.5]),
        "fixed": Choices([7]),
        "kind": Choices("abc"),
        "narrow": Range(0.999, 0.9999, log=False),
        "count": Range(1, 100),
    }
    middle = {"betas": [0.911, 0.99], "fixed": 7, "kind": "b", "narrow": 0.99945, "count": 10}
    assert values_at(space, [0.5] * 5) == middle
    ends = {"betas": [0.6, 0.9], "fixed": 7, "kind": "c", "narrow": 0.9999, "count": 100}
    assert values_at(space, [1] * 5) == ends
    assert usual_range("momentum", 0) is MOMENTUM
    assert not any(usual_range(*each) for each in [("alpha", 0.5), ("beta", 3), ("momentum", True)])


def test_a_short_run_s_search_starts_from_shorter_memories_and_keeps_the_whole_range():
    betas = usual_range("betas", [0.9, 0.999])
    # At 80 steps the useful ranges are 0.1 to 0.4, and 0.025 to 0.1.
    assert betas.value([0.5, 0.5], steps=80) == [0.8, 0.95]
    assert betas.value([0, 0], steps=80) == [0.98, 0.999]
    assert betas.value([1, 1], steps=1) == [0.6, 0.9]
    assert betas.value([0.5, 0.5], steps=2000) == betas.value([0.5, 0.5])
