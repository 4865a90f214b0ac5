"""Run jobs on a Slurm cluster, through submitit."""

import shutil
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bsbench.config.schema import Job
from bsbench.errors import Failure, InputError, RunError
from bsbench.launch.executor import Executor
from bsbench.launch.job import run_job
from bsbench.runs.outcome import Outcome

MAX_ARRAY = 1000  # Slurm's default limit on the size of a job array
# submitit knows these by name, and the others by the cluster's prefix.
COMMON_RESOURCES = (
    *("timeout_min", "cpus_per_task", "gpus_per_node", "tasks_per_node"),
    *("mem_gb", "nodes", "name", "stderr_to_stdout"),
)


@dataclass(frozen=True)
class ClusterJob:
    job: Job
    started: Path  # where it tells which folder it works in

    def __call__(self) -> Outcome:
        return run_job(self.job, self.started.write_text)

    def checkpoint(self) -> Any:
        """Have submitit queue a job again when it is preempted or out of time."""
        from submitit.helpers import DelayedSubmission  # noqa: PLC0415 (an optional extra)

        return DelayedSubmission(self)


class Cluster(Executor):
    """Slurm, or submitit's imitation of it on this machine."""

    def __init__(self, kind: str, output_dir: Path) -> None:
        if kind == "slurm" and not shutil.which("sbatch"):
            raise InputError("This machine has no sbatch. Run this on the cluster's login node.")
        super().__init__()
        self.kind = kind
        self.submitted: dict[Job, tuple[ClusterJob, Any]] = {}
        sweeps = output_dir / ".sweeps"  # which a cluster's nodes can all reach
        try:
            sweeps.mkdir(parents=True, exist_ok=True)
            self.logs = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=sweeps))
        except OSError as error:
            raise InputError(f"Cannot write to {output_dir}: {error.strerror}.") from error

    def outcomes(self) -> Iterator[tuple[Job, Outcome]]:
        while self.waiting or self.submitted:
            while self.waiting:
                self._submit_array()
            for job in [job for job, (_, handle) in self.submitted.items() if handle.done()]:
                yield job, self._collect(job)
            time.sleep(0.2 if self.submitted else 0)

    def _submit_array(self) -> None:
        """Submit the waiting jobs that ask for the same resources as the first."""
        import submitit  # noqa: PLC0415 (an optional extra)

        asked = self.waiting[0].resources
        jobs = [job for job in self.waiting if job.resources == asked][:MAX_ARRAY]
        self.waiting = deque(job for job in self.waiting if job not in jobs)
        resources = {
            key if key in COMMON_RESOURCES else f"{self.kind}_{key}": value
            for key, value in asked.items()
            if key not in ("_target_", "submitit_folder") and value is not None
        }
        requeues = {k: resources.pop(k) for k in list(resources) if k.endswith("max_num_timeout")}
        folder = asked["submitit_folder"].replace("{sweep}", str(self.logs))
        calls = [ClusterJob(job, self.logs / f"started{self.numbers[job]}") for job in jobs]
        try:
            cluster = submitit.AutoExecutor(folder, cluster=self.kind, **requeues)
            cluster.update_parameters(**resources)
            handles = cluster.submit_array(calls)
        except (RuntimeError, OSError) as error:
            raise RunError(f"The jobs were not submitted: {' '.join(str(error).split())}") from None
        self.submitted |= zip(jobs, zip(calls, handles, strict=True), strict=True)

    def _collect(self, job: Job) -> Outcome:
        call, handle = self.submitted.pop(job)
        try:
            return handle.results()[0]
        except RuntimeError:  # as all of submitit's are
            self._note_start(call)
            died = f"Its process died. Its log is {handle.paths.stderr}"
            return self._settle(job, Failure("died", died))

    def _note_start(self, call: ClusterJob) -> None:
        if call.started.exists():
            self.under_way[call.job] = call.started.read_text()

    def _cancel(self) -> None:
        """End the submitted jobs, which would otherwise outlive this process."""
        arrays = {handle.job_id.partition("_")[0] for _, handle in self.submitted.values()}
        if self.kind == "slurm" and arrays:
            subprocess.run(["scancel", "--signal=KILL", *sorted(arrays)], check=False)
        elif arrays:
            import psutil  # noqa: PLC0415 (an optional extra)

            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        for call, _ in self.submitted.values():
            self._note_start(call)
