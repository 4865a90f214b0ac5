"""Decides which runs a comparison needs next, from the results of those that it has made.

It keeps no state, so an interrupted comparison resumes by asking the same questions again.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from bsbench.comparison.search import Result, Search
from bsbench.comparison.spec import ComparisonSpec, TaskSpec
from bsbench.config.schema import Job
from bsbench.report.speedup import HIGHEST_SHARE, LOWEST_SHARE, NEAR_SHARES, usable_shares
from bsbench.runs.comparison import ComparisonRun, tuning_score

LEARNT = 0.05  # a trial has learnt if its validation loss is this share below its first loss
PAPERS_MAX_LR = 0.5  # where Bsadam's search starts if its range test finds nothing

type Runs = Sequence[ComparisonRun]


def next_jobs(spec: ComparisonSpec, runs: Runs) -> dict[Job, ComparisonRun]:
    """Return the jobs that can start now, each with its part in the comparison.

    `runs` includes those that are under way. The comparison is finished when none is, and nothing
    is returned. One optimizer's failure ends only its own runs.
    """
    made = defaultdict(list)
    for run in runs:
        made[run.task, run.optimizer].append(run)
    jobs: dict[Job, ComparisonRun] = {}
    for task in spec.tasks:
        own = {name: made[task.name, name] for name in task.candidates}
        ready = [name for name in own if all(run.summary is not None for run in own[name])]
        wanted = [run for name in ready for run in _next_runs(spec, task, name, own[name])]
        if not wanted and len(ready) == len(own):
            wanted = list(_far_budgets(spec, task, own))
        jobs |= {task.job(run): run for run in wanted}
    return jobs


def expected_runs(spec: ComparisonSpec) -> int:
    """Return how many runs it takes if nothing fails, and no speed-up is large."""
    count = 0
    for task in spec.tasks:
        for each in task.candidates.values():
            count += _needs_range_test(each.start) + len(spec.seeds)
            count += spec.rules.trials if each.start else 0
        count += len(NEAR_SHARES) * len(spec.seeds) if task.rules.speedup else 0
    return count


def _needs_range_test(start: dict) -> bool:
    return start.get("max_lr", 0) is None


def _next_runs(spec: ComparisonSpec, task: TaskSpec, name: str, runs: Runs) -> list[ComparisonRun]:
    """Return one optimizer's next step: its range test, a trial, or its final runs."""
    candidate, start = task.candidates[name], task.candidates[name].start
    if any(run.purpose == "final" for run in runs):
        return []
    if _needs_range_test(start):
        if not runs:
            return [task.run(name, "range test", spec.tuning_seed, start)]
        if runs[0].failure:
            return []
        start = start | {"max_lr": (runs[0].summary or {}).get("max_lr", PAPERS_MAX_LR)}

    search, trials = Search(start, candidate.optimizer.rate, candidate.space), _with(runs, "trial")
    if trials and trials[-1].failure and not _crashed_above_the_best(task, trials, search.rate):
        return []
    point = search.next_trial([_result(task, trial) for trial in trials])
    if point is not None and len(trials) < spec.rules.trials:
        return [task.run(name, "trial", spec.tuning_seed, point)]
    if start and math.isinf(search.best_score):
        return []
    finals = [
        task.run(name, "final", seed, search.best, bracketed=search.is_bracketed)
        for seed in spec.seeds
    ]
    if task.rules.speedup and name == spec.baseline:
        return finals + _on_budgets(task, finals, NEAR_SHARES)
    return finals


def _far_budgets(spec: ComparisonSpec, task: TaskSpec, runs: dict) -> Iterator[ComparisonRun]:
    """Yield the baseline's runs on a quarter or four times the budget, if a rival ends that far."""
    finals = {name: _with(own, "final") for name, own in runs.items()}
    ladder = defaultdict(list)
    for run in *finals[spec.baseline], *_with(runs[spec.baseline], "ladder"):
        ladder[run.share].append(_score(task, run))
    if not usable_shares(ladder):
        return
    worst, best = (fmean(ladder[share]) for share in NEAR_SHARES)
    rivals = [own for name, own in finals.items() if own and name != spec.baseline]
    means = [fmean(_score(task, run) for run in own) for own in rivals]
    needs = {
        LOWEST_SHARE: any(worst < mean < math.inf for mean in means),
        HIGHEST_SHARE: any(mean < best for mean in means),
    }
    shares = [share for share in needs if needs[share] and share not in ladder]
    yield from _on_budgets(task, finals[spec.baseline], shares)


def _on_budgets(task: TaskSpec, finals: Runs, shares: Sequence[float]) -> list[ComparisonRun]:
    return [
        task.run(run.optimizer, "ladder", run.seed, run.point, share=share)
        for share in shares
        for run in finals
    ]


def _with(runs: Runs, purpose: str) -> list[ComparisonRun]:
    return [run for run in runs if run.purpose == purpose]


def _score(task: TaskSpec, run: ComparisonRun) -> float:
    return tuning_score(run.summary or {}, task.rules.tune_on)


def _result(task: TaskSpec, trial: ComparisonRun) -> Result:
    summary = trial.summary or {}
    start = summary.get("start_loss") or 0.0
    return Result(_score(task, trial), tuning_score(summary, "loss") < start - LEARNT * abs(start))


def _crashed_above_the_best(task: TaskSpec, trials: Runs, rate: str | None) -> bool:
    """Return whether the last trial failed as an optimizer's arithmetic can at too high a rate."""
    best, last = min(trials, key=lambda trial: _score(task, trial)), trials[-1]
    if not rate or not last.failure or math.isinf(_score(task, best)):
        return False
    return last.failure.kind in ("crash", "error") and last.point[rate] > best.point[rate]
