"""Sweeps through Hydra's joblib and submitit launchers."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch
from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, open_dict

from bsbench.config.compose import CONFIG_NAME, Composer
from bsbench.config.plan import Plan
from bsbench.errors import InputError, RunError
from bsbench.progress import note, short_path
from bsbench.runs.folder import BusyError, RunFolder
from bsbench.runs.outcome import Outcome
from bsbench.sweep.worker import Worker
from bsbench.training.devices import resolve_hardware, torchrun_size

KINDS = {
    "BasicLauncher": "serial",
    "JoblibLauncher": "joblib",
    "SlurmLauncher": "slurm",
    "LocalLauncher": "local",
}
SECONDS_TO_DIE = 5.0


def launcher_kind(plan: Plan) -> str:
    name = plan.composed.hydra.launcher._target_.rpartition(".")[2]
    if name not in KINDS:
        raise InputError(f"{name} is not supported. Use hydra/launcher=joblib or slurm.")
    if KINDS[name] != "serial" and torchrun_size():
        raise InputError("A launcher cannot be used under torchrun. Drop one of the two.")
    counts = {job.config.trainer.devices for job in plan.jobs}
    if KINDS[name] == "slurm" and (len(counts) > 1 or "all" in counts):
        raise InputError("Slurm needs one GPU count for a sweep. Set trainer.devices=N.")
    if KINDS[name] == "slurm" and not shutil.which("sbatch"):
        raise InputError("This machine has no sbatch. Run this on the cluster's login node.")
    return KINDS[name]


def launch(plan: Plan, composer: Composer, outcomes: list[Outcome]) -> None:
    """Fills in `outcomes`, also when the sweep is interrupted or a worker dies."""
    kind = launcher_kind(plan)
    sweep_dir = _new_sweep_dir(plan.jobs[0].config.output_dir)
    sweep = composer.hydra.compose_config(CONFIG_NAME, plan.jobs[0].overrides, RunMode.MULTIRUN)
    with open_dict(sweep):
        sweep.hydra.sweep.dir = str(sweep_dir)
    worker = Worker(plan.jobs, sweep_dir)
    if kind == "joblib":
        worker = _share_machine(plan, sweep.hydra.launcher, worker)
    else:
        note(f"Submitting {len(plan.jobs)} job(s). Logs: {short_path(sweep_dir / '.submitit')}")
    launcher = Plugins.instance().instantiate_launcher(
        hydra_context=HydraContext(composer.loader, Callbacks(sweep)),
        task_function=worker,
        config=sweep,
    )
    unreported = "interrupted"
    try:
        # Hydra makes each job's own sweep folder, so keep that out of the working directory.
        jobs = [[f"hydra.sweep.dir={_hydra_text(sweep_dir)}"] for _ in plan.jobs]
        launcher.launch(jobs, initial_job_idx=0)
    except KeyboardInterrupt:
        _cancel(kind, sweep_dir)  # joblib has already killed its workers
        raise
    except Exception as error:
        unreported = "failed"
        note(f"The launcher stopped: {type(error).__name__}: {str(error).strip().splitlines()[0]}")
        if kind != "joblib":
            note("Jobs that are still queued or running carry on; `bsbench runs` shows them.")
    finally:
        for number in range(len(outcomes)):
            outcomes[number] = _settled(worker.outcome(number), unreported)
        if kind == "joblib":
            shutil.rmtree(sweep_dir, ignore_errors=True)


def _new_sweep_dir(output_dir: Path) -> Path:
    """Under the output folder, which a cluster's nodes can all reach."""
    try:
        (output_dir / ".sweeps").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {output_dir}: {error.strerror}.") from error
    return Path(
        tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=output_dir / ".sweeps")
    )


def _hydra_text(path: Path) -> str:
    return "'" + str(path).replace("'", "\\'") + "'"


def _share_machine(plan: Plan, launcher: DictConfig, worker: Worker) -> Worker:
    """Unless told otherwise, run as many jobs at once as there are GPUs, or else cores."""
    needs = [resolve_hardware(job.config) for job in plan.jobs]
    gpus = [need.count for need in needs if need.accelerator == "cuda"]
    cores = torch.get_num_threads()
    if launcher.n_jobs < 1:
        if gpus:
            launcher.n_jobs = torch.cuda.device_count() // min(gpus)
        elif any(need.accelerator == "mps" for need in needs):
            launcher.n_jobs = 1
        else:
            launcher.n_jobs = max(cores // max(need.count for need in needs), 1)
    launcher.n_jobs = min(launcher.n_jobs, len(plan.jobs))
    launcher.batch_size = "1"  # after a few skipped jobs, joblib would bundle long ones
    note(f"Running {len(plan.jobs)} job(s), {launcher.n_jobs} at a time.")
    return worker.sharing(parent_pid=os.getpid(), threads=max(cores // launcher.n_jobs, 1))


def _cancel(kind: str, sweep_dir: Path) -> None:
    """submitit's jobs outlive us by design, and the launcher does not hand them out."""
    logs = sweep_dir / ".submitit"
    ids = [path.name for path in logs.iterdir() if path.name[0].isdigit()] if logs.exists() else []
    if kind == "slurm" and ids:
        subprocess.run(["scancel", "--signal=KILL", *ids], check=False)
    elif kind == "local":
        import psutil

        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _settled(outcome: Outcome, unreported: str) -> Outcome:
    """For a job that started and never reported back, record why in its folder."""
    if outcome.status != "running":
        return outcome
    folder = RunFolder(Path(outcome.folder))
    error = "Its process died. Run the same command to resume." if unreported == "failed" else ""
    try:
        with folder.locked(wait=SECONDS_TO_DIE):
            if folder.read_summary().get("status") == "running":
                folder.update_summary(status=unreported, error=error or None)
    except BusyError:
        return outcome
    except RunError as problem:
        error = str(problem)
    return Outcome(unreported, outcome.folder, error=error)
