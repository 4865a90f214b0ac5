"""Decides which runs a comparison needs next, from the results of those that it has made.

Every seed makes its own search and then one final run, so the final scores are independent results
of the whole procedure, and their spread includes the luck of tuning. Nothing here keeps any state.
"""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from statistics import median

from bsbench.bracket import Result, walk
from bsbench.comparison.search import RUNG, choose, propose
from bsbench.comparison.space import size_of, values_at
from bsbench.comparison.spec import ComparisonSpec, TaskSpec
from bsbench.config.schema import Job
from bsbench.report.speedup import HIGHEST_SHARE, LOWEST_SHARE, NEAR_SHARES
from bsbench.runs.comparison import BRACKET, ComparisonRun, run_has_learnt, tuning_score

# The first seed walks this many rungs below and above its best, past any dip that chance has made.
# The others start where it ended, so that it hardly matters where an optimizer's default lies.
SCOUTING = (3, 2)
SEEDS_PER_SEARCH = 10_000  # a search's trials have seeds that no final run of its task can have

type Runs = Sequence[ComparisonRun]


def next_jobs(spec: ComparisonSpec, runs: Runs) -> dict[Job, ComparisonRun]:
    """Return the jobs that can start now, each with its part in the comparison.

    `runs` includes those that are under way. The comparison is finished when none is, and nothing
    is returned. One optimizer's failure ends only its own runs.
    """
    made: dict[tuple, list[ComparisonRun]] = defaultdict(list)
    for run in runs:
        part = "untuned" if run.purpose == "untuned" else run.share
        made[run.task, run.optimizer, run.search, part].append(run)
    runs = [run for run in runs if run.purpose != "untuned"]
    failed = {(run.task, run.optimizer) for run in runs if run.is_fatal}
    jobs: dict[Job, ComparisonRun] = {}
    for task in spec.tasks:
        shares = _shares(spec, task, runs) if task.rules.speedup else []
        for name, candidate in task.candidates.items():
            if (task.name, name) in failed:
                continue
            for seed in task.seeds:
                own = made[task.name, name, seed, 1]
                wanted = _search(task, name, seed, own, made[task.name, name, task.seeds[0], 1])
                if name == spec.baseline and (finals := _with([*own, *wanted], "final")):
                    for share in shares:
                        before = made[task.name, name, seed, share]
                        wanted += _other_budget(task, finals[0], share, before)
                is_wanted = task.rules.untuned and candidate.has_untuned_runs
                if is_wanted and not made[task.name, name, seed, "untuned"]:
                    wanted.append(task.run(name, seed, "untuned", seed, {}))
                jobs |= {task.job(run): run for run in wanted}
    return jobs


def expected_cost(spec: ComparisonSpec, without: Sequence[str] = ()) -> tuple[int, int]:
    """Return about how many runs it takes, and steps in all, if no speed-up is large."""
    runs, steps = 0, 0.0
    for task in spec.tasks:
        for name, each in task.candidates.items():
            if name in without:
                continue
            walked = BRACKET if each.rate else 0
            shares = [1.0] * (max(task.rules.trials if each.is_tuned else 0, walked) + 1)
            shares += [1.0] * (task.rules.untuned and each.has_untuned_runs)
            if task.rules.speedup and name == spec.baseline:
                shares += NEAR_SHARES * (walked + 1)
            shares = shares * len(task.seeds) + [1.0] * (sum(SCOUTING) if each.rate else 0)
            runs, steps = runs + len(shares), steps + sum(shares) * task.data.budget.steps
    return runs, round(steps)


def _search(task: TaskSpec, name: str, seed: int, runs: Runs, first: Runs) -> list[ComparisonRun]:
    """Return one seed's next runs: some rungs of the ladder, a trial, or its final run."""
    candidate, plan = task.candidates[name], partial(task.run, name, seed)
    if _is_waiting_or_done(runs):
        return []
    if not candidate.is_tuned:
        return [plan("final", seed, {})]

    def trial(position: list[float], number: int, rung: int | None = None) -> ComparisonRun:
        point = {candidate.rate: float(f"{10 ** position[0]:.3g}")} if candidate.rate else {}
        point |= values_at(candidate.space, position[len(point) :], task.data.budget.steps)
        return plan("trial", _trial_seed(seed, number), point, position=position, rung=rung)

    middle, trials = [0.5] * size_of(candidate.space), [run for run in runs if run.rung is None]
    if candidate.rate:
        origin, margins = math.log10(candidate.optimizer.usual_rate), SCOUTING
        if seed != task.seeds[0]:
            if (origin := _scouted(task, name, first)) is None:  # type: ignore[assignment]
                return []
            margins = (1, 1)
        wanted, best = walk(_rungs(task, runs), _nearest_rung(origin, seed), *margins)
        if best is None:
            return [trial([_log_rate(rung, seed), *middle], 0, rung) for rung in wanted]
        # The walk is free, so the search knows only what any default would have led it to.
        by_rung = {run.rung: run for run in runs}
        trials = [by_rung[best - 1], by_rung[best], by_rung[best + 1], *trials]
    elif not trials:
        return [trial(middle, 0)]

    seen = [run.position for run in trials], [_score(task, run) for run in trials]
    if (number := len(trials)) < task.rules.trials:
        return [trial(propose(*seen, bool(candidate.rate), _trial_seed(seed, number)), number)]
    if math.isinf(min(seen[1])):
        return []
    return [plan("final", seed, trials[choose(*seen, bool(candidate.rate))].point)]


def _scouted(task: TaskSpec, name: str, runs: Runs) -> float | None:
    """Return the logarithm of the first seed's best rate, once its walk has found that."""
    if any(run.summary is None for run in runs if run.rung is not None):
        return None
    seed, origin = task.seeds[0], math.log10(task.candidates[name].optimizer.usual_rate)
    best = walk(_rungs(task, runs), _nearest_rung(origin, seed), *SCOUTING).best
    return None if best is None else _log_rate(best, seed)


def _other_budget(
    task: TaskSpec, final: ComparisonRun, share: float, runs: Runs
) -> list[ComparisonRun]:
    """Return the baseline's next runs on another budget, where its rate is bracketed again."""
    rate = task.candidates[final.optimizer].rate
    plan = partial(task.run, final.optimizer, final.search, share=share)
    if _is_waiting_or_done(runs):
        return []
    if not rate:
        return [plan("ladder", final.seed, final.point)]

    def point(rung: int) -> dict:
        return final.point | {rate: float(f"{final.point[rate] * 10 ** (RUNG * rung):.3g}")}

    wanted, best = walk(_rungs(task, runs), 0)
    if best is not None:
        return [plan("ladder", final.seed, point(best))]
    return [plan("trial", _trial_seed(final.seed, 0), point(rung), rung=rung) for rung in wanted]


def _shares(spec: ComparisonSpec, task: TaskSpec, runs: Runs) -> list[float]:
    """Return the baseline's other budgets. The far ones are needed only if a rival ends there."""
    own = [run for run in runs if run.task == task.name]
    near = [run for run in own if run.share in (1, *NEAR_SHARES)]
    if any(run.summary is None for run in near) or not _with(near, "ladder"):
        return list(NEAR_SHARES)
    ends = defaultdict(list)
    for run in near:
        if run.purpose != "trial":
            ends[run.optimizer, run.share].append(_score(task, run))
    middle = {key: median(scores) for key, scores in ends.items()}
    worst, usual, best = (
        middle.pop((spec.baseline, s), math.nan) for s in sorted([1, *NEAR_SHARES])
    )
    needs = {
        LOWEST_SHARE: any(worst < score < math.inf for score in middle.values()),
        HIGHEST_SHARE: any(score < best for score in middle.values()),
    }
    # A search may be between two of its runs, and then it is too early to tell.
    is_settled = len(_with(near, "ladder")) == len(NEAR_SHARES) * len(task.seeds) and all(
        _has_ended(task, name, [run for run in near if run.optimizer == name])
        for name in task.candidates
    )
    gains = is_settled and worst > usual > best
    return [*NEAR_SHARES, *(share for share in needs if gains and needs[share])]


def _has_ended(task: TaskSpec, name: str, runs: Runs) -> bool:
    searches = {seed: [r for r in runs if (r.search, r.share) == (seed, 1)] for seed in task.seeds}
    first = searches[task.seeds[0]]
    return any(run.is_fatal for run in runs) or not any(
        _search(task, name, seed, own, first) for seed, own in searches.items()
    )


def _is_waiting_or_done(runs: Runs) -> bool:
    return any(run.summary is None or run.purpose != "trial" for run in runs)


def _log_rate(rung: float, seed: int) -> float:
    """Shift each seed's ladder by a random part of a rung, so that no unit is favoured."""
    return round(RUNG * (rung + random.Random(seed).random()), 4)


def _nearest_rung(log_rate: float, seed: int) -> int:
    return round((log_rate - _log_rate(0, seed)) / RUNG)


def _trial_seed(seed: int, number: int) -> int:
    return seed * SEEDS_PER_SEARCH + number


def _rungs(task: TaskSpec, runs: Runs) -> dict[int, Result]:
    return {
        run.rung: Result(_score(task, run), run_has_learnt(run.summary or {}))
        for run in runs
        if run.rung is not None
    }


def _with(runs: Runs, purpose: str) -> list[ComparisonRun]:
    return [run for run in runs if run.purpose == purpose]


def _score(task: TaskSpec, run: ComparisonRun) -> float:
    return tuning_score(run.summary or {}, task.rules.tune_on)
