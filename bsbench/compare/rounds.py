"""A comparison's runs, in the order in which each one's result calls for the next."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean

from bsbench.compare.entrant import Entrant, Terms
from bsbench.compare.search import Point, Result, Search
from bsbench.config.schema import Job
from bsbench.config.suite import Request, SuiteTask
from bsbench.launch.executors import DIED, Executor
from bsbench.report.speedup import NEAR_RUNGS, further_rungs
from bsbench.runs.comparison import Comparison, Contest, Entry, Trial, tuning_score
from bsbench.runs.outcome import Outcome

LEARNT = 0.05  # a trial has learnt if its validation loss is this share below its first loss
PAPERS_MAX_LR = 0.5  # where Bsadam's search starts if its range test finds nothing
NOT_THE_RATES_FAULT = (DIED, "Out of memory", "Cannot write")

# It yields jobs that can run side by side, and is sent their outcomes.
Work = Generator[list[Job], list[Outcome]]


class Rounds:
    def __init__(self, request: Request) -> None:
        rules, first = request.tasks[0].rules, request.tasks[0].candidates[0].job.config
        self.seeds = [first.seed + 1 + number for number in range(rules.seeds)]
        self.tasks = [TaskRounds(task, request.baseline, self.seeds) for task in request.tasks]
        self.record = Comparison(
            name=request.name,
            command=request.command,
            baseline=request.baseline,
            trials=rules.trials,
            tuning_seed=first.seed,
            seeds=self.seeds,
            contests=[task.contest for task in self.tasks],
        )

    @property
    def expected_runs(self) -> int:
        """In all, as far as is known by now."""
        return sum(sum(task.expected.values()) for task in self.tasks)

    def run(
        self, executor: Executor, stamp: Callable[[Job], Job] = lambda job: job
    ) -> Iterator[Outcome]:
        """Yields as each run ends. After the last, `record` is whole."""
        entries = [task.entry(place) for task in self.tasks for place in range(len(task.entrants))]
        yield from _side_by_side(entries, executor, stamp)
        yield from _side_by_side([task.far_rungs() for task in self.tasks], executor, stamp)
        self.record.ended = datetime.now(UTC).isoformat()


class TaskRounds:
    def __init__(self, task: SuiteTask, baseline: int, seeds: list[int]) -> None:
        self.rules, self.baseline, self.seeds = task.rules, baseline, seeds
        terms = Terms.of(task.candidates[0].job.config)
        self.entrants = [Entrant(candidate, terms) for candidate in task.candidates]
        self.contest = Contest(
            name=task.name,
            tune_on=task.rules.tune_on,
            steps=terms.budget.steps,
            entries=[
                Entry(name=each.name, rate=each.rate if each.has_rate else None, lists=each.lists)
                for each in self.entrants
            ],
        )
        self.finals: dict[int, list[float]] = {}  # tuning scores, by entrant and seed
        self.ladder: dict[float, list[float]] = {}
        self.expected: dict[int | str, int] = {
            place: each.needs_range_test
            + task.rules.trials * bool(each.start)
            + len(seeds) * (1 + len(self._near_rungs(place)))
            for place, each in enumerate(self.entrants)
        }

    def entry(self, place: int) -> Work:
        """One optimizer's tuning and final runs. A failure ends these alone."""
        entrant, entry = self.entrants[place], self.contest.entries[place]
        yield from self._tune(entrant, entry)
        self.expected[place] = bool(entry.range_test) + len(entry.trials)
        if entry.error or (entrant.start and not entry.chosen):
            return
        shares = self._near_rungs(place)
        self.expected[place] += len(self.seeds) * (1 + len(shares))
        finals = [entrant.job("final", entry.chosen, seed) for seed in self.seeds]
        outcomes = yield finals + self._ladder_jobs(shares)
        entry.finals, self.finals[place] = self._read(outcomes[: len(finals)], entry)
        self._note_ladder(shares, outcomes[len(finals) :])

    def far_rungs(self) -> Work:
        if self.ladder:
            ladder = self.ladder | {1: self.finals[self.baseline]}
            means = [fmean(s) for place, s in self.finals.items() if place != self.baseline]
            shares = further_rungs(ladder, means)
            self.expected["far rungs"] = len(shares) * len(self.seeds)
            self._note_ladder(shares, (yield self._ladder_jobs(shares)))

    def _tune(self, entrant: Entrant, entry: Entry) -> Work:
        start = entrant.start
        if entrant.needs_range_test:
            [outcome] = yield [entrant.range_test()]
            [entry.range_test], _ = self._read([outcome], entry)
            if entry.error:
                return
            start = start | {"max_lr": outcome.summary.get("max_lr", PAPERS_MAX_LR)}
        search = Search(start, entry.rate, entrant.lists)
        trials = search.trials()
        point = next(trials, None)
        while point is not None and len(entry.trials) < self.rules.trials:
            [outcome] = yield [entrant.job("trial", point)]
            crashed = not outcome.ok and _is_past_the_best(point, search, outcome)
            entry.trials.append(Trial(settings=point, run=_name(outcome), crashed=crashed))
            if not (outcome.ok or crashed):
                entry.error = outcome.error
                return
            try:
                point = trials.send(self._result(outcome))
            except StopIteration:
                break
        entry.is_bracketed = search.is_bracketed
        entry.chosen = search.best if math.isfinite(search.best_score) else {}

    def _result(self, outcome: Outcome) -> Result:
        summary = outcome.summary
        start = summary.get("start_loss") or 0.0
        has_learnt = tuning_score(summary, "loss") < start - LEARNT * abs(start)
        return Result(tuning_score(summary, self.rules.tune_on), has_learnt)

    def _near_rungs(self, place: int) -> Sequence[float]:
        return NEAR_RUNGS if self.rules.speedup and place == self.baseline else ()

    def _ladder_jobs(self, shares: Sequence[float]) -> list[Job]:
        entrant, chosen = self.entrants[self.baseline], self.contest.entries[self.baseline].chosen
        return [entrant.job("ladder", chosen, seed, s) for s in shares for seed in self.seeds]

    def _note_ladder(self, shares: Sequence[float], outcomes: list[Outcome]) -> None:
        count, entry = len(self.seeds), self.contest.entries[self.baseline]
        for number, share in enumerate(shares):
            rung = outcomes[number * count : (number + 1) * count]
            self.contest.ladder[share], self.ladder[share] = self._read(rung, entry)

    def _read(self, outcomes: list[Outcome], entry: Entry) -> tuple[list[str], list[float]]:
        """Their folders and their scores. The first failure is noted in the entry."""
        entry.error = entry.error or next((each.error for each in outcomes if each.error), "")
        scores = [tuning_score(outcome.summary, self.rules.tune_on) for outcome in outcomes]
        return list(map(_name, outcomes)), scores


def _is_past_the_best(point: Point, search: Search, failure: Outcome) -> bool:
    """Too high a rate can make an optimizer's own arithmetic raise an error."""
    if not search.rate or math.isinf(search.best_score) or failure.bad_input:
        return False
    is_higher = point[search.rate] > search.best[search.rate]
    return is_higher and not failure.error.startswith(NOT_THE_RATES_FAULT)


def _name(outcome: Outcome) -> str:
    return Path(outcome.folder).name


def _side_by_side(
    works: Sequence[Work], executor: Executor, stamp: Callable[[Job], Job]
) -> Iterator[Outcome]:
    """Each goes on as soon as its own jobs have ended."""
    awaited: dict[Work, list[Outcome | None]] = {}
    owners: dict[Job, tuple[Work, int]] = {}

    def go_on(work: Work, outcomes: list[Outcome] | None) -> None:
        try:
            jobs = list(map(stamp, work.send(outcomes)))  # type: ignore[arg-type]
        except StopIteration:
            return
        awaited[work] = [None] * len(jobs)
        owners.update((job, (work, place)) for place, job in enumerate(jobs))
        executor.submit(jobs)
        if not jobs:
            go_on(work, [])

    for work in works:
        go_on(work, None)
    for job, outcome in executor.outcomes():
        work, place = owners.pop(job)
        if outcome.status == "busy":  # another command has this very run, so wait for its result
            owners[again := replace(job)] = work, place
            executor.submit([again])
            continue
        awaited[work][place] = outcome
        if all(awaited[work]):
            go_on(work, list(filter(None, awaited[work])))
        yield outcome
