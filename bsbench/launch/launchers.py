"""Choose the executor for a `hydra/launcher`."""

from collections.abc import Sequence
from typing import Any

from bsbench.config.schema import Job
from bsbench.errors import InputError
from bsbench.launch.cluster import Cluster
from bsbench.launch.devices import resolve_hardware, torchrun_size
from bsbench.launch.executor import Executor
from bsbench.launch.pool import Pool


def make_executor(launcher: dict[str, Any], jobs: Sequence[Job], count: int = 0) -> Executor:
    """Return the executor that a `hydra/launcher` stands for."""
    name = launcher.get("_target_", "BasicLauncher").rpartition(".")[2]
    if name != "BasicLauncher" and torchrun_size():
        raise InputError("A launcher cannot be used under torchrun. Drop one of the two.")
    if name == "SlurmLauncher":  # a login node need not have the jobs' devices
        return Cluster("slurm", jobs[0].config.output_dir)
    accelerators = {resolve_hardware(job.config).accelerator for job in jobs}
    if name == "LocalLauncher":
        return Cluster("local", jobs[0].config.output_dir)
    if name == "JoblibLauncher":
        return Pool(jobs, launcher["n_jobs"], count)
    if name == "BasicLauncher":
        # A user's code, or an error on a GPU, can leave a process unfit for the next run.
        is_risky = "cuda" in accelerators or any(job.users_code for job in jobs)
        has_several = (count or len(jobs)) > 1 and not torchrun_size()
        return Pool(jobs, 1, count) if is_risky and has_several else Executor()
    raise InputError(f"{name} is not supported. Use hydra/launcher=joblib or slurm.")
