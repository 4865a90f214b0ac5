"""Run jobs on a Slurm cluster, through submitit."""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from bsbench.config.schema import Job
from bsbench.errors import Failure, InputError, RunError
from bsbench.launch.executor import Executor
from bsbench.launch.job import run_job
from bsbench.runs.outcome import Outcome

# Seconds between looks at the jobs, at first and at most. A cluster's file system is shared.
PAUSES = {"slurm": (2.0, 30.0), "local": (0.2, 1.0)}
MAX_ARRAY = 1000  # Slurm's default limit on the size of a job array
# submitit knows these by name, and the others by the cluster's prefix.
COMMON_RESOURCES = (
    *("timeout_min", "cpus_per_task", "gpus_per_node", "tasks_per_node"),
    *("mem_gb", "nodes", "name", "stderr_to_stdout"),
)


type Known = dict[tuple, Outcome]  # by `job_key`


def job_key(job: Job) -> tuple:
    return job.command, job.config.model_dump_json(), job.purpose, bool(job.to_time)


class Series(Protocol):
    """A series makes a job and those that follow from it, in one job of the cluster."""

    @property
    def name(self) -> Hashable: ...

    def __call__(self) -> Known: ...


@dataclass(frozen=True)
class ClusterJob:
    job: Job
    started: Path  # where it tells which folder it works in
    series: Series | None = None

    def __call__(self) -> Known:
        if self.series:
            return self.series()
        return {job_key(self.job): run_job(self.job, self.started.write_text)}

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
        self.shared_with: dict[Job, list[Job]] = {}  # all that wait for each submitted job
        self.series_of: Callable[[Job], Series | None] = lambda _: None
        self.known: Known = {}  # a series ends jobs before they are asked for
        sweeps = output_dir / ".sweeps"  # which a cluster's nodes can all reach
        try:
            sweeps.mkdir(parents=True, exist_ok=True)
            self.logs = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=sweeps))
        except OSError as error:
            raise InputError(f"Cannot write to {output_dir}: {error.strerror}.") from error

    def outcomes(self) -> Iterator[tuple[Job, Outcome]]:
        pause, longest = PAUSES[self.kind]
        while self.waiting or self.submitted:
            while job := next((each for each in self.waiting if job_key(each) in self.known), None):
                self.waiting.remove(job)
                yield job, self._known_outcome(job)
            while self.waiting:
                self._submit_array()
            if self.submitted:
                time.sleep(pause)
            ended = [job for job, (_, handle) in self.submitted.items() if handle.done()]
            pause = PAUSES[self.kind][0] if ended else min(1.5 * pause, longest)
            for job in ended:
                yield from self._collect(job)

    def _known_outcome(self, job: Job) -> Outcome:
        outcome = self.known[job_key(job)]
        if outcome.status == "busy":  # which will not stay so
            del self.known[job_key(job)]
        return outcome

    def _submit_array(self) -> None:
        """Submit the waiting jobs that ask for the same resources as the first."""
        import submitit  # noqa: PLC0415 (an optional extra)

        asked, calls = self.waiting[0].resources, dict[Hashable, ClusterJob]()
        for job in [job for job in self.waiting if job.resources == asked]:
            series = self.series_of(job)
            name = series.name if series else job
            if name not in calls and len(calls) == MAX_ARRAY:
                break
            started = self.logs / f"started{self.numbers[job]}"
            first = calls.setdefault(name, ClusterJob(job, started, series)).job
            self.shared_with.setdefault(first, []).append(job)
            self.waiting.remove(job)
        resources = {
            key if key in COMMON_RESOURCES else f"{self.kind}_{key}": value
            for key, value in asked.items()
            if key not in ("_target_", "submitit_folder") and value is not None
        }
        requeues = {k: resources.pop(k) for k in list(resources) if k.endswith("max_num_timeout")}
        folder = asked["submitit_folder"].replace("{sweep}", str(self.logs))
        try:
            cluster = submitit.AutoExecutor(folder, cluster=self.kind, **requeues)
            cluster.update_parameters(**resources)
            handles = cluster.submit_array(list(calls.values()))
        except (RuntimeError, OSError) as error:
            raise RunError(f"The jobs were not submitted: {' '.join(str(error).split())}") from None
        for call, handle in zip(calls.values(), handles, strict=True):
            self.submitted[call.job] = call, handle

    def _collect(self, first: Job) -> Iterator[tuple[Job, Outcome]]:
        call, handle = self.submitted.pop(first)
        with suppress(RuntimeError):  # as all of submitit's are
            self.known |= handle.results()[0]
        has_worked = job_key(first) in self.known
        for job in self.shared_with.pop(first):
            if job_key(job) in self.known:
                yield job, self._known_outcome(job)
            elif has_worked:  # the series stopped early
                self.waiting.append(job)
            else:
                self._note_start(call)
                died = f"Its process died. Its log is {handle.paths.stderr}"
                yield job, self._settle(job, Failure("died", died))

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
