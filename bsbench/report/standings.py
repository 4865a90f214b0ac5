"""A comparison's record joined with its runs: where each optimizer stands on each task."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from bsbench.report.groups import Group, Task, task_settings
from bsbench.report.load import Run
from bsbench.report.speedup import Costs, Speedup, speedups, usable_rungs
from bsbench.report.statistics import Interval, mean_interval
from bsbench.report.verdicts import Pairing, Verdict, judge
from bsbench.runs.comparison import Comparison, Contest, Entry, tuning_score
from bsbench.runs.folder import RESULT_STATUSES

NOTHING = mean_interval([])


@dataclass(eq=False)
class Standing:
    entry: Entry
    trials: list[Run | None]  # None for one that crashed
    finals: Group  # without runs if there is an `error`
    range_test: Run | None
    error: str
    estimate: Interval = NOTHING
    difference: Interval = NOTHING
    verdict: Verdict = field(default_factory=lambda: Verdict("baseline"))
    in_steps: Speedup | None = None
    in_seconds: Speedup | None = None

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def is_tuned(self) -> bool:
        return self.entry.is_bracketed and bool(self.finals.runs)

    @property
    def costs(self) -> Costs:
        finished = self.finals.finished
        usual = statistics.median(run.metrics["seconds"].sum() for run in finished)
        seconds = [r.metrics["seconds"].sum() if r in finished else usual for r in self.finals.runs]
        return Costs(_passes(finished), np.array(seconds))


class Board:
    """One task's standings."""

    def __init__(self, contest: Contest, baseline: int, runs: Mapping[str, Run]) -> None:
        self.contest, self.name = contest, contest.name
        self.standings = [_standing(entry, runs) for entry in contest.entries]
        self.baseline = self.standings[baseline]
        self.rivals = [standing for standing in self.standings if standing is not self.baseline]
        self.ladder = {
            share: [runs[name] for name in names]
            for share, names in contest.ladder.items()
            if runs.keys() >= set(names)
        }
        self.runs = [run for each in self.standings for run in each.finals.runs]
        self.runs += [run for each in self.standings for run in each.trials if run]

    @cached_property
    def task(self) -> Task | None:
        """Of the final runs, whose headline is the test score."""
        groups = [each.finals for each in [self.baseline, *self.rivals] if each.finals.finished]
        if not groups:
            return None
        return Task(task_settings(groups[0].runs[0]) | {"dataset.val_fraction": 0}, groups)

    @property
    def score_name(self) -> str:
        """Of what was tuned on."""
        assert self.task
        return "loss" if self.contest.tune_on == "loss" else self.task.metric.name

    def scores(self, runs: Sequence[Run | None]) -> list[float]:
        """What was tuned on. Lower is better."""
        return [tuning_score(run.summary if run else {}, self.contest.tune_on) for run in runs]

    @cached_property
    def ladder_scores(self) -> dict[float, list[float]]:
        if not (self.ladder and self.baseline.finals.runs):
            return {}
        rungs = self.ladder | {1.0: self.baseline.finals.runs}
        return {share: self.scores(rungs[share]) for share in sorted(rungs)}

    def pairings(self) -> Iterator[Pairing]:
        task, baseline = self.task, self.baseline
        for each in self.standings:
            each.estimate = task.estimate(each.finals) if task and each.finals.finished else NOTHING
        for each in self.rivals:
            each.difference = task.difference(each.finals, baseline.finals) if task else NOTHING
            ours, theirs = (
                {run.seed for run in group.runs if run not in group.finished}
                for group in (each.finals, baseline.finals)
            )
            yield Pairing(
                each.difference.times(task.sign if task else 1),
                len(each.finals.runs),
                len(ours - theirs),
                len(theirs - ours),
                all(map(_has_learnt, each.finals.finished)),
                _objection(each, "it", "its")
                or _objection(baseline, "the baseline", "the baseline's"),
            )

    def measure_speed(self, draw: int) -> None:
        if not (rungs := usable_rungs(self.ladder_scores)):
            return
        runs = self.ladder | {1.0: self.baseline.finals.runs}
        passes = {share: _passes(runs[share]) for share in rungs}
        for each in self.rivals:
            if each.finals.finished:
                scores = self.scores(each.finals.runs)
                each.in_steps, each.in_seconds = speedups(
                    self.ladder_scores, passes, self.baseline.costs, scores, each.costs, draw
                )


def boards_of(comparison: Comparison, folder: Path, runs: Mapping[Path, Run]) -> list[Board]:
    beside = {
        path.name: run
        for path, run in runs.items()
        if path.parent == folder and run.status in RESULT_STATUSES
    }
    boards = [Board(contest, comparison.baseline, beside) for contest in comparison.contests]
    verdicts = judge([pairing for board in boards for pairing in board.pairings()])
    for standing, verdict in zip([s for b in boards for s in b.rivals], verdicts, strict=True):
        standing.verdict = verdict
    for number, board in enumerate(boards):
        board.measure_speed(number)
    return boards


def _standing(entry: Entry, runs: Mapping[str, Run]) -> Standing:
    needed = [trial.run for trial in entry.trials if not trial.crashed] + entry.finals
    error = entry.error or next(
        (f"Its run {name} is missing or unfinished." for name in needed if name not in runs), ""
    )
    finals = Group([] if error else [runs[name] for name in entry.finals])
    trials = [None if trial.crashed else runs.get(trial.run) for trial in entry.trials]
    return Standing(entry, trials, finals, runs.get(entry.range_test or ""), error)


def _objection(standing: Standing, who: str, whose: str) -> str:
    if standing.error:
        return f"{who} has no result"
    if not standing.finals.runs:
        return f"{who} diverged in every trial"
    return "" if standing.entry.is_bracketed else f"{whose} best rate is not bracketed"


def _has_learnt(run: Run) -> bool:
    return tuning_score(run.summary, "loss") < (run.summary.get("start_loss") or -math.inf)


def _passes(runs: Sequence[Run]) -> float:
    return statistics.fmean(run.metrics["gradient_passes"].iat[-1] for run in runs)
