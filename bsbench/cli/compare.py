"""`bsbench compare`: running a comparison under one progress bar, and printing its verdict."""

from collections import Counter

from bsbench import progress
from bsbench.compare.rounds import Rounds
from bsbench.config.suite import Request
from bsbench.launch.executors import Cluster, Pool, make_executor
from bsbench.launch.forcing import Forcing
from bsbench.progress import Progress, note, short_path
from bsbench.runs.comparison import write_comparison
lazy from bsbench.report.write import write_report


def run_comparison(request: Request) -> int:
    """Returns the exit status."""
    rounds = Rounds(request)
    jobs = [candidate.job for task in request.tasks for candidate in task.candidates]
    executor, forcing = make_executor(request.launcher, jobs, rounds.expected_runs), Forcing(jobs)
    note(_plan(rounds))
    if isinstance(executor, Pool):
        note(f"Running {executor.at_once} at a time. The same command resumes.")
    elif isinstance(executor, Cluster):
        note(f"Submitting them in rounds. Logs: {short_path(executor.logs / '.submitit')}")

    statuses: Counter[str] = Counter()
    with (
        Progress("comparing", rounds.expected_runs, unit="run") as bar,
        progress.quietly(),
        executor,
    ):
        for outcome in rounds.run(executor, forcing.stamp):
            statuses[outcome.status] += 1
            bar.expect(rounds.expected_runs)
            bar.advance(took_time=outcome.status != "skipped")
    note(f"Runs: {', '.join(f'{count} {status}' for status, count in statuses.items())}.")

    folder = jobs[0].config.output_dir
    write_comparison(folder, rounds.record)
    print(write_report(folder, folder / "report", only_latest_comparison=True))
    if any(entry.error for contest in rounds.record.contests for entry in contest.entries):
        return 1
    forcing.finish()
    return 0


def _plan(rounds: Rounds) -> str:
    record = rounds.record
    names = ", ".join(entry.name for entry in record.contests[0].entries)
    further = 2 * len(record.seeds) * sum(task.rules.speedup for task in rounds.tasks)
    return (
        f"Comparing {names} on {', '.join(contest.name for contest in record.contests)}, with "
        f"{record.trials} trials and {len(record.seeds)} seeds each: {rounds.expected_runs} runs"
        + (f", and up to {further} more if a speed-up is large." if further else ".")
    )
