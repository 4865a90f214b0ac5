import math

import pytest

from bsbench.comparison.search import Result, Search


def run(score, start=1e-3, trials=8, lists=None, learnt=lambda score: True, **others):
    tried = []
    while True:
        search = Search({"lr": start, **others}, "lr", lists or {})
        point = search.next_trial([Result(score(**p), learnt(score(**p))) for p in tried])
        if point is None or len(tried) == trials:
            return search, tried
        tried.append(point)


def bowl(best, cliff=30):
    return lambda lr: math.inf if lr > cliff * best else 1 + math.log10(lr / best) ** 2


def test_the_walk_worked_by_hand():
    _, tried = run(bowl(0.012))
    rates = [0.001, 0.00316, 0.0316, 1.0, 0.1, 0.01, 0.0178, 0.00562]
    assert [point["lr"] for point in tried] == rates


@pytest.mark.parametrize("best", [0.001, 0.002, 0.005, 0.01, 0.02, 0.04])
@pytest.mark.parametrize("start", [1e-5, 1e-3, 0.1])
def test_a_default_that_is_far_off(start, best):
    search, tried = run(bowl(best), start)
    assert search.is_bracketed and 0.5 < search.best["lr"] / best < 2
    assert len({point["lr"] for point in tried}) == 8


def test_more_trials_repeat_the_first_ones_and_end_at_last():
    (_, short), (search, long) = run(bowl(0.02)), run(bowl(0.02), trials=99)
    assert long[:8] == short and 15 < len(long) < 30
    assert search.best["lr"] == pytest.approx(0.02, rel=0.01)


def test_too_few_trials_do_not_bracket():
    assert not run(bowl(10), trials=4)[0].is_bracketed
    search, tried = run(lambda lr: math.inf)
    assert not search.is_bracketed and tried[-1]["lr"] < 1e-10


@pytest.mark.parametrize("noise", [1e-4, 0.05])
def test_chance_among_dead_networks_is_no_bracket(noise):
    def score(lr):
        return 2.3 - noise * (lr == 0.316) if lr >= 0.1 else bowl(0.003)(lr) / 2

    search, _ = run(score, start=0.1, learnt=lambda score: score < 2.2)
    assert search.best["lr"] < 0.02


def test_a_rate_that_changes_nothing_is_settled():
    assert run(lambda lr: 1.0)[0].is_bracketed


def test_settings_take_turns_and_move_while_that_helps():
    def score(lr, a, b):
        return bowl(1e-3)(lr) + abs(a - 3) + (b != "x")

    lists = {"a": [0, 1, 2, 3, 4, 5], "b": ["x", "y"]}
    search, tried = run(score, trials=9, lists=lists, a=1, b="y")
    assert search.best == {"lr": 1e-3, "a": 3, "b": "x"}
    steps = [(point["a"], point["b"], point["lr"] == 1e-3) for point in tried[3:8]]
    moves = [(2, "y", True), (3, "y", True), (4, "y", True), (3, "y", False), (3, "x", True)]
    assert steps == moves


def test_a_default_outside_its_list_is_put_in_its_place():
    search, _ = run(lambda lr, a: bowl(1e-3)(lr) + a, trials=12, lists={"a": [9, 5, 1]}, a=6)
    assert search.lists["a"] == [9, 6, 5, 1] and search.best["a"] == 1


def test_without_a_rate_only_the_lists_are_searched():
    points = [Search({"a": 1}, None, {"a": [1, 2]}).next_trial(r) for r in ([], [Result(1)])]
    assert points == [{"a": 1}, {"a": 2}]
    assert Search({}, None, {}).next_trial([]) is None
