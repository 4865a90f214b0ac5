"""Running a plan, and telling the user how it went."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from bsbench import interrupts
from bsbench.config.compose import Composer
from bsbench.config.plan import Job, Plan
from bsbench.progress import note, short_path
from bsbench.runs.folder import RunFolder
from bsbench.runs.listing import tally
from bsbench.runs.outcome import Outcome, text_table
from bsbench.sweep.job import run_job
from bsbench.sweep.launchers import launch, launcher_kind
from bsbench.training.devices import resolve_hardware, torchrun_size
from bsbench.training.ranks import lead_torchrun

NOT_FOR_TRAINING = ("range_test", "force", "hydra", "experiment", "scheduler")


def run_plan(plan: Plan, composer: Composer, config_dir: Path | None) -> int:
    """Returns the exit status."""
    kind = launcher_kind(plan)
    if kind != "slurm":  # a login node need not have the jobs' devices
        for job in plan.jobs:
            resolve_hardware(job.config)

    labels = job_labels(plan.jobs)
    outcomes = [Outcome("not started")] * len(plan.jobs)
    try:
        if kind == "serial":
            _run_serially(plan, labels, outcomes)
        else:
            launch(plan, composer, outcomes)
    finally:
        if plan.is_sweep:
            _print_table(plan, labels, outcomes)
    if not plan.is_sweep:
        _print_closing_line(outcomes[0])
    for job, outcome in zip(plan.jobs, outcomes, strict=True):
        if job.command == "lr-range-test" and outcome.ok:
            print(_train_command(job, outcome, config_dir))

    if all(outcome.ok for outcome in outcomes):
        return 0
    return 2 if all(outcome.bad_input for outcome in outcomes) else 1


def _run_serially(plan: Plan, labels: list[str], outcomes: list[Outcome]) -> None:
    for number, job in enumerate(plan.jobs):

        def on_start(folder: RunFolder, number: int = number) -> None:
            outcomes[number] = Outcome("interrupted", str(folder.path))

        interrupts.check()
        outcome = outcomes[number] = run_job(job, on_start=on_start)
        if plan.is_sweep:
            note(
                f"[{number + 1}/{len(outcomes)}] {labels[number]} {outcome.status}: "
                + outcome.result
            )
        if torchrun_size() and outcome.status == "failed":
            return  # the other ranks may be stuck in this job; torchrun ends them when we exit
    if torchrun_size():
        lead_torchrun(None)


def job_labels(jobs: Sequence[Job]) -> list[str]:
    """Per job, the overrides that not all jobs share."""
    shared = set.intersection(*(set(job.overrides) for job in jobs)) if len(jobs) > 1 else set()
    return [" ".join(word for word in job.overrides if word not in shared) for job in jobs]


def _print_table(plan: Plan, labels: list[str], outcomes: list[Outcome]) -> None:
    rows = [
        [label, outcome.status, outcome.result, Path(outcome.folder).name]
        for label, outcome in zip(labels, outcomes, strict=True)
    ]
    print(f"\n{text_table(['job', 'status', 'result', 'folder'], rows)}")
    folders = sorted({short_path(job.config.output_dir) for job in plan.jobs})
    print(f"{tally([outcome.status for outcome in outcomes])}. Runs are in {', '.join(folders)}")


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
