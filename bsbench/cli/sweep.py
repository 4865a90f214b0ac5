"""Running a plan, and telling the user how it went."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from bsbench.config.plan import Plan
from bsbench.config.schema import Job
from bsbench.launch.cluster import Cluster
from bsbench.launch.devices import torchrun_size
from bsbench.launch.executor import Executor
from bsbench.launch.forcing import Forcing
from bsbench.launch.launchers import make_executor
from bsbench.launch.pool import Pool
from bsbench.launch.ranks import lead_torchrun
from bsbench.progress import note, short_path
from bsbench.runs.outcome import Outcome, tally, text_table

NOT_FOR_TRAINING = ("range_test", "force", "hydra", "experiment", "scheduler")


def run_plan(plan: Plan, config_dir: Path | None) -> int:
    """Run a plan's jobs, and return the exit status."""
    executor, forcing = make_executor(plan.launcher, plan.jobs), Forcing(plan.jobs)
    jobs = list(map(forcing.stamp, plan.jobs))
    labels = dict(zip(jobs, job_labels(jobs), strict=True))
    outcomes = dict.fromkeys(jobs, Outcome("not started"))
    announce(executor, len(jobs))
    try:
        with executor:
            executor.submit(jobs)
            for job, outcome in executor.outcomes():
                outcomes[job] = outcome
                if plan.is_sweep:
                    place = f"[{executor.numbers[job]}/{len(jobs)}]"
                    note(f"{place} {labels[job]} {outcome.status}: {outcome.result}")
                if torchrun_size() and outcome.status == "failed":
                    break  # the other ranks may be stuck in this job; torchrun ends them with us
            else:
                if torchrun_size():
                    lead_torchrun(None)
    finally:
        if plan.is_sweep:
            _print_table(labels, outcomes | executor.stopped)
    if not plan.is_sweep:
        _print_closing_line(outcomes[jobs[0]])
    for job, outcome in outcomes.items():
        if job.command == "lr-range-test" and outcome.ok:
            print(_train_command(job, outcome, config_dir))

    if all(outcome.ok for outcome in outcomes.values()):
        forcing.finish()
        return 0
    return 2 if all(outcome.is_bad_input for outcome in outcomes.values()) else 1


def announce(executor: Executor, jobs: int) -> None:
    if isinstance(executor, Pool):
        note(f"Running {jobs} job(s), {executor.at_once} at a time.")
    elif isinstance(executor, Cluster):
        note(f"Submitting {jobs} job(s). Logs: {short_path(executor.logs / '.submitit')}")


def job_labels(jobs: Sequence[Job]) -> list[str]:
    """Return each job's overrides, without those that all jobs share."""
    shared = set.intersection(*(set(job.overrides) for job in jobs)) if len(jobs) > 1 else set()
    return [" ".join(word for word in job.overrides if word not in shared) for job in jobs]


def _print_table(labels: dict[Job, str], outcomes: dict[Job, Outcome]) -> None:
    rows = [
        [labels[job], outcome.status, outcome.result, Path(outcome.folder).name]
        for job, outcome in outcomes.items()
    ]
    print(f"\n{text_table(['job', 'status', 'result', 'folder'], rows)}")
    folders = sorted(map(short_path, {job.config.output_dir for job in outcomes}))
    print(f"{tally(row[1] for row in rows)}. Runs are in {', '.join(folders)}")


def _print_closing_line(outcome: Outcome) -> None:
    folder = short_path(Path(outcome.folder))
    if outcome.ok:
        lead = {"finished": "Finished", "skipped": "Skipped, already done"}
        print(f"{lead.get(outcome.status, 'Stopped')}: {outcome.result}. Folder: {folder}")
    else:
        where = f" Folder: {folder}" if outcome.status != "failed" else ""
        print(f"bsbench: {outcome.error or outcome.result + '.'}{where}", file=sys.stderr)


def _train_command(job: Job, outcome: Outcome, config_dir: Path | None) -> str:
    replaced: tuple[str, ...] = ("optimizer=", "optimizer.min_lr", "optimizer.max_lr")
    bounds = [f"optimizer.{key}={outcome.summary[key]:g}" for key in ("min_lr", "max_lr")]
    if job.config.optimizer.name != "bsadam":
        replaced = ("optimizer",)
        bounds.append(f"optimizer.weight_decay={job.config.optimizer.weight_decay or 0}")
    kept = [w for w in job.overrides if not w.lstrip("+").startswith(NOT_FOR_TRAINING + replaced)]
    flags = ["--config-dir", str(config_dir)] if config_dir else []
    return shlex.join(["bsbench", "train", *flags, *kept, "optimizer=bsadam", *bounds])
