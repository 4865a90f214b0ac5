"""Choosing an optimizer's settings, one trial at a time, with no range from the user.

The next trial depends on the earlier ones' results alone, so a search resumes by being replayed.
A rate's position is counted in half-decades from its default.
"""

import math
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

MAX_STRIDE = 3
CLEARLY = 0.003  # of the best score: trials that all stall on one plateau differ by less
FAR = 6  # a side that has brought nothing better over this distance has nothing better
LEAST_GAP = 1 / 256  # rates are written with three digits

Point = dict[str, Any]  # an optimizer's settings, by name


class Result(NamedTuple):
    score: float  # lower is better; infinite if it diverged
    has_learnt: bool = True


class Search:
    """One search for an optimizer's settings. `next_trial` replays it as far as it has got."""

    def __init__(self, start: Point, rate: str | None, lists: Mapping[str, Sequence]) -> None:
        """`start` has a value for each of `lists`, and for `rate`, which is a setting's name."""
        self.start, self.rate = start, rate
        self.lists = {name: _including(values, start[name]) for name, values in lists.items()}
        self.best, self.best_score = start, math.inf
        self.is_bracketed = rate is None
        self._results: dict[str, Result] = {}
        self._visited = {name: {self.lists[name].index(start[name])} for name in lists}
        self._position = 0.0  # of the best rate
        self._gaps = {1: 0.0, -1: 0.0}  # from it to the nearest worse one above, and below
        self._beyond = {1: math.inf, -1: math.inf}  # the scores of those two

    def next_trial(self, results: Sequence[Result]) -> Point | None:
        """Return the point to try after these results, or None if nothing is left to try."""
        points = self._trials()
        try:
            point = next(points)
            for result in results:
                point = points.send(result)
        except StopIteration:
            return None
        return point

    def _trials(self) -> Generator[Point, Result]:
        if self.rate:
            yield from self._bracket()
        elif self.lists:
            yield from self._try(self.start)
        while self._widest_gap > 1:
            yield from self._halve()
        tried = None
        while tried != len(self._results) or self._widest_gap > LEAST_GAP:
            tried = len(self._results)
            for name in self.lists:
                yield from self._move(name)
                yield from self._halve()
            if not self.lists:
                yield from self._halve()

    @property
    def _widest_gap(self) -> float:
        return max(self._gaps.values())

    def _try(self, point: Point) -> Generator[Point, Result, Result]:
        if repr(point) not in self._results:
            self._results[repr(point)] = yield point
        result = self._results[repr(point)]
        if result.score < self.best_score:
            self.best, self.best_score = point, result.score
        return result

    def _at(self, position: float) -> Point:
        assert self.rate
        rate = self.start[self.rate]
        return self.best | {
            self.rate: float(f"{rate * 10 ** (position / 2):.3g}") if position else rate
        }

    def _bracket(self) -> Generator[Point, Result]:
        results, position = dict[int, Result](), 0
        while True:
            results[position] = yield from self._try(self._at(position))
            best = min(results, key=lambda position: results[position].score)
            if (side := _open_side(results, best)) is None:
                break
            stride = min(1 + sum(side * position > 0 for position in results), MAX_STRIDE)
            position = side * (max(side * position for position in results) + stride)
        self.is_bracketed, self._position = True, best
        for side in self._gaps:
            self._gaps[side] = gap = min(d for p in results if (d := side * (p - best)) > 0)
            self._beyond[side] = results[best + side * gap].score

    def _halve(self) -> Generator[Point, Result]:
        """Halve the wider of the two gaps, or else the one towards the better neighbour."""
        side = max(self._gaps, key=lambda side: (self._gaps[side], -self._beyond[side]))
        gap, before = self._gaps[side], self.best_score
        if gap <= LEAST_GAP:
            return
        step = gap // 2 or gap / 2  # whole positions first, so that searches meet on one grid
        result = yield from self._try(self._at(self._position + side * step))
        if result.score < before:
            self._position += side * step
            self._gaps[side], self._gaps[-side], self._beyond[-side] = gap - step, step, before
        else:
            self._gaps[side], self._beyond[side] = step, result.score

    def _move(self, name: str) -> Generator[Point, Result]:
        """Move a setting along its list while that helps, towards the more untried values."""
        values, visited = self.lists[name], self._visited[name]
        here = values.index(self.best[name])
        ways = [range(here + 1, len(values)), range(here - 1, -1, -1)]
        for index in max(
            (way for way in ways if way and way[0] not in visited), key=len, default=[]
        ):
            visited.add(index)
            before = self.best_score
            if not (yield from self._try(self.best | {name: values[index]})).score < before:
                return
            if self.rate:  # the best rate may have moved with it
                self._gaps = {1: 1.0, -1: 1.0}


def _open_side(results: Mapping[int, Result], best: int) -> int | None:
    """Return 1 if a better rate may lie above all that were tried, and -1 if below."""
    score, has_learnt = results[best]
    if math.isinf(score):
        return -1
    reaches = {}
    for side in 1, -1:
        beyond = {
            side * (p - best): each.score for p, each in results.items() if side * p >= side * best
        }
        has_worse = max(beyond.values()) > score + CLEARLY * abs(score)
        # Among rates that are all too high, chance makes one the best.
        if max(beyond) < FAR and not (has_worse and (has_learnt or side == 1)):
            reaches[side] = max(beyond)
    return min(reaches, key=reaches.__getitem__, default=None)


def _including(values: Sequence, value: Any) -> list:
    if value in values:
        return list(values)
    with suppress(TypeError):  # they may have no order
        return sorted([value, *values], reverse=values[0] > values[-1])
    return [value, *values]
