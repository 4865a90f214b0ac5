"""Runs a comparison to its end, under one progress bar, and writes its report."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from bsbench import progress
from bsbench.comparison.protocol import expected_cost, next_jobs
from bsbench.comparison.series import Search
from bsbench.comparison.spec import ComparisonSpec, TaskSpec
from bsbench.config.schema import Job
from bsbench.launch.cluster import Cluster
from bsbench.launch.executor import Executor
from bsbench.launch.forcing import Forcing
from bsbench.launch.launchers import make_executor
from bsbench.launch.pool import Pool
from bsbench.progress import Progress, note, short_path, warn
from bsbench.runs.comparison import ComparisonRun, begin_comparison, finish_comparison
from bsbench.runs.folder import RunFolder
from bsbench.runs.outcome import Outcome
lazy from bsbench.report.comparison import compared_tasks
lazy from bsbench.report.result import Comparison
lazy from bsbench.report.write import write_report
lazy from bsbench.runs.table import read_store
lazy from bsbench.training.bounds import with_bounds

MAX_TRIES = 5  # of a run that other commands keep taking


def run_comparison(spec: ComparisonSpec) -> tuple[Comparison, str]:
    """Return its result, and the text that tells its verdict."""
    for task in spec.tasks:
        task.check()
    record, (runs, steps), folder = spec.record(), expected_cost(spec), spec.output_dir
    executor, forcing = make_executor(spec.launcher, spec.jobs, runs), Forcing(spec.jobs)
    record.started = datetime.now(UTC).isoformat()
    begin_comparison(folder, record, is_named=bool(spec.rules.name))
    note(
        f"Comparison {record.name}: {', '.join(spec.tasks[0].candidates)} on "
        f"{', '.join(record.tasks)}, with {spec.rules.seeds} seeds and {record.trials} trials "
        f"for each seed. That is about {runs:,} runs, and {steps:,} steps in all."
    )
    if spec.stored:
        own_runs, own_steps = expected_cost(spec, without=spec.stored)
        note(
            f"bsbench has stored the runs of {', '.join(spec.stored)} on a CPU. If they match, "
            f"about {own_runs:,} runs and {own_steps:,} steps are left to make here."
        )
    if isinstance(executor, Pool):
        note(f"Running {executor.at_once} at a time. The same command resumes.")
    elif isinstance(executor, Cluster):
        note(f"Submitting a job for each search. Logs: {short_path(executor.logs / '.submitit')}")

    with Progress("comparing", runs, unit="run") as bar, progress.quietly(), executor:
        made: list[ComparisonRun] = []
        statuses = run_all(spec, made, executor, bar, forcing.stamp)
        for run in made:
            (record.untuned if run.purpose == "untuned" else record.runs).append(run)
        for task in spec.tasks:
            costs = _costs(task, record.runs, executor)
            record.tasks[task.name] = record.tasks[task.name].model_copy(update=costs)
    note(f"Runs: {', '.join(f'{count} {status}' for status, count in statuses.items())}.")
    record.ended = datetime.now(UTC).isoformat()
    finish_comparison(folder, record)
    store = read_store(folder)
    result = Comparison(record, compared_tasks(record, folder, store.runs), folder)
    if not result.has_errors:
        forcing.finish()
    return result, write_report(folder, folder / "report", latest=record.name, store=store)


def run_all(
    spec: ComparisonSpec,
    runs: list[ComparisonRun],
    executor: Executor,
    bar: Progress,
    stamp: Callable[[Job], Job] = lambda job: job,
) -> Counter[str]:
    """Fill `runs` with all that the comparison needs, and count how they ended."""
    under_way: dict[Job, ComparisonRun] = {}
    statuses: Counter[str] = Counter()
    # A run's end can free only jobs of its own task, and asking for those alone is quicker.
    by_task = {
        task.name: (replace(spec, tasks=[task]), list[ComparisonRun]()) for task in spec.tasks
    }

    def submit(jobs: dict[Job, ComparisonRun]) -> None:
        under_way.update(jobs)
        executor.submit(jobs)

    def start_what_is_ready(task: str) -> None:
        alone, made = by_task[task]
        ready = next_jobs(alone, made)
        made.extend(ready.values())
        runs.extend(ready.values())
        submit({stamp(job): run for job, run in ready.items()})
        bar.expect(max(bar.total or 0, len(runs)))

    def search_of(job: Job) -> Search | None:
        if (run := under_way.get(job)) is None:
            return None
        started = {j: r for j, r in under_way.items() if r.is_of_search(run)}
        return Search(*by_task[run.task], started, stamp)

    if isinstance(executor, Cluster):
        executor.series_of = search_of
    for task in by_task:
        start_what_is_ready(task)
    for job, outcome in _past_busy_runs(executor):
        run = under_way.pop(job)
        run.summary, run.failure = outcome.summary, outcome.failure
        run.run = os.path.relpath(outcome.folder, spec.output_dir) if outcome.folder else ""
        statuses[outcome.status] += 1
        if run.is_fatal:  # its other runs could fail as slowly, and could give no result
            its = [j for j, r in under_way.items() if r.entry == run.entry]
            for withdrawn in executor.withdraw(its):
                under_way.pop(withdrawn).summary = {}
        start_what_is_ready(run.task)
        bar.advance(took_time=outcome.status not in ("skipped", "stored"))
    # The order in which runs happened to end must not show in the results.
    runs.sort(key=lambda run: (run.search, run.share, run.purpose != "trial"))
    return statuses


def _past_busy_runs(executor: Executor) -> Iterator[tuple[Job, Outcome]]:
    """Yield the outcomes. A run that another command has is waited for, and asked for again."""
    tries: Counter[Job] = Counter()
    while executor.waiting:
        busy = {}
        for job, outcome in executor.outcomes():
            tries[job] += 1
            if outcome.status == "busy" and tries[job] < MAX_TRIES:
                busy[job] = RunFolder(Path(outcome.folder))
            else:
                yield job, outcome
        for folder in busy.values():
            if folder.is_live():
                warn(f"Waiting for {short_path(folder.path)}, which another command is making.")
            while folder.is_live():
                time.sleep(1)
        executor.submit(busy)


def _costs(task: TaskSpec, runs: list[ComparisonRun], executor: Executor) -> dict[str, dict]:
    """Measure the optimizers at settings that they chose, now that nothing else is running."""
    jobs = {}
    for run in runs:
        summary = run.summary or {}
        if (run.task, run.purpose, summary.get("status")) == (task.name, "final", "finished"):
            job = task.job(run)
            config, _ = with_bounds(job.config, summary)  # which a range test may have found
            jobs[run.optimizer] = replace(job, config=config)
    if len(jobs) < 2:
        return {}
    executor.submit([replace(next(iter(jobs.values())), to_time=jobs)])
    [(_, outcome)] = executor.outcomes()
    if outcome.failure:
        warn(f"The costs of a step on {task.name} could not be measured: {outcome.error}")
    return outcome.summary
