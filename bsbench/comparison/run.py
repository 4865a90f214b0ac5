"""Runs a comparison to its end, under one progress bar, and writes its report."""

from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from bsbench import progress
from bsbench.comparison.protocol import expected_runs, next_jobs
from bsbench.comparison.spec import ComparisonSpec
from bsbench.config.schema import Job
from bsbench.launch.executors import Cluster, Executor, Pool, make_executor
from bsbench.launch.forcing import Forcing
from bsbench.progress import Progress, note, short_path
from bsbench.runs.comparison import ComparisonRun, Record, begin_comparison, finish_comparison
lazy from bsbench.report.write import write_report


def run_comparison(spec: ComparisonSpec) -> tuple[Record, str]:
    """Return its record, and the text that tells its verdict."""
    for task in spec.tasks:
        task.check()
    record, expected, folder = spec.record(), expected_runs(spec), spec.output_dir
    executor, forcing = make_executor(spec.launcher, spec.jobs, expected), Forcing(spec.jobs)
    record.started = datetime.now(UTC).isoformat()
    begin_comparison(folder, record, is_named=bool(spec.rules.name))
    note(_plan(spec, record.name, expected))
    if isinstance(executor, Pool):
        note(f"Running {executor.at_once} at a time. The same command resumes.")
    elif isinstance(executor, Cluster):
        note(f"Submitting them in rounds. Logs: {short_path(executor.logs / '.submitit')}")

    with Progress("comparing", expected, unit="run") as bar, progress.quietly(), executor:
        statuses = _run_all(spec, record.runs, executor, forcing, bar)
    note(f"Runs: {', '.join(f'{count} {status}' for status, count in statuses.items())}.")
    record.ended = datetime.now(UTC).isoformat()
    finish_comparison(folder, record)
    if not record.errors():
        forcing.finish()
    return record, write_report(folder, folder / "report", only_latest_comparison=True)


def _run_all(
    spec: ComparisonSpec,
    runs: list[ComparisonRun],
    executor: Executor,
    forcing: Forcing,
    bar: Progress,
) -> Counter[str]:
    under_way: dict[Job, ComparisonRun] = {}
    statuses: Counter[str] = Counter()

    def submit(jobs: dict[Job, ComparisonRun]) -> None:
        under_way.update(jobs)
        executor.submit(jobs)

    def start_what_is_ready() -> None:
        ready = next_jobs(spec, runs)
        runs.extend(ready.values())
        submit({forcing.stamp(job): run for job, run in ready.items()})
        bar.expect(max(bar.total or 0, len(runs)))

    start_what_is_ready()
    for job, outcome in executor.outcomes():
        run = under_way.pop(job)
        if outcome.status == "busy":  # another command has this very run, so wait for its result
            submit({replace(job): run})
            continue
        run.run, run.summary, run.failure = (
            Path(outcome.folder).name,
            outcome.summary,
            outcome.failure,
        )
        statuses[outcome.status] += 1
        start_what_is_ready()
        bar.advance(took_time=outcome.status != "skipped")
    return statuses


def _plan(spec: ComparisonSpec, name: str, expected: int) -> str:
    optimizers, tasks = spec.tasks[0].candidates, [task.name for task in spec.tasks]
    further = 2 * len(spec.seeds) * sum(task.rules.speedup for task in spec.tasks)
    return (
        f"Comparison {name}: {', '.join(optimizers)} on {', '.join(tasks)}, with "
        f"{spec.rules.trials} trials and {len(spec.seeds)} seeds each: {expected} runs"
        + (f", and up to {further} more if a speed-up is large." if further else ".")
    )
