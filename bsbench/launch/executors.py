"""Ways to get jobs run: in this process, in a pool of workers, or through submitit.

None prints anything. A worker starts by importing this module, and must choose its GPUs before
torch is imported, so that import is lazy.
"""

import math
import multiprocessing
import os
import shutil
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self

lazy import torch

from bsbench import interrupts, progress
from bsbench.config.schema import Job
from bsbench.errors import Failure, InputError, RunError
from bsbench.processes import leave_stopping_to_parent, without_main_module
from bsbench.runs.folder import BusyError, RunFolder
from bsbench.runs.outcome import Outcome
from bsbench.runs.writer import mark_unfinished
lazy from bsbench.custom import notebook
lazy from bsbench.launch.devices import count_devices, is_small, resolve_hardware, torchrun_size
lazy from bsbench.launch.job import run_job

SECONDS_TO_DIE = 5.0
SMALL_RUNS_PER_GPU = 4
DIED = "Its process died. Run the same command to resume."
MAX_ARRAY = 1000  # Slurm's default limit on the size of a job array
# submitit knows these by name, and the others by the cluster's prefix.
COMMON_RESOURCES = (
    *("timeout_min", "cpus_per_task", "gpus_per_node", "tasks_per_node"),
    *("mem_gb", "nodes", "name", "stderr_to_stdout"),
)


class Executor:
    """Runs jobs one after another, here. Leaving its `with` block stops whatever is under way."""

    def __init__(self) -> None:
        self.waiting: deque[Job] = deque()
        self.numbers: dict[Job, int] = {}
        self.under_way: dict[Job, str] = {}  # with their folders
        self.stopped: dict[Job, Outcome] = {}

    def submit(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            job.definitions.update(notebook.defined)
            self.waiting.append(job)
            self.numbers[job] = len(self.numbers) + 1

    def outcomes(self) -> Iterator[tuple[Job, Outcome]]:
        """Yield the jobs as they end, until none is left. More may be submitted meanwhile."""
        while self.waiting:
            interrupts.check()
            job = self.waiting.popleft()
            outcome = run_job(job, partial(self.under_way.__setitem__, job))
            self.under_way.pop(job, None)
            yield job, outcome

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel()
        for job in list(self.under_way):
            self.stopped[job] = self._settle(job)

    def _cancel(self) -> None:
        pass

    def _settle(self, job: Job, failure: Failure | None = None) -> Outcome:
        """Record in its folder that a job will never report back, as it failed or was stopped."""
        if where := self.under_way.pop(job, ""):
            folder = RunFolder(Path(where))
            with suppress(BusyError, RunError), folder.locked(wait=SECONDS_TO_DIE):
                mark_unfinished(folder, failure)
        return Outcome("failed" if failure else "interrupted", where, failure=failure)

    def _prefix(self, job: Job) -> str:
        return "" if progress.quiet else f"[{self.numbers[job]}/{len(self.numbers)}] "


@dataclass(eq=False)
class Worker:
    process: BaseProcess
    connection: Connection
    gpus: tuple[int, ...]  # the only ones that it can see, for as long as it lives
    job: Job | None = None


class Pool(Executor):
    """Workers on this machine. One that crashes takes only its own job with it."""

    def __init__(self, jobs: Sequence[Job], at_once: int = 0, count: int = 0) -> None:
        """Make a pool with `at_once` workers, or by default as many as the devices have room for.

        `count` is the number of jobs in all, if more will follow these.
        """
        super().__init__()
        needs, cores = [resolve_hardware(job.config) for job in jobs], torch.get_num_threads()
        on_gpus = [need for need in needs if need.accelerator != "cpu"]
        self.gpu_count = count_devices()[on_gpus[0].accelerator] if on_gpus else 0
        self.asked_per_gpu = 0
        if at_once < 1:
            at_once = max(
                (cores if need.accelerator == "cpu" else self.gpu_count * self._per_gpu(job))
                // need.count
                for job, need in zip(jobs, needs, strict=True)
            )
            at_once = max(min(at_once, max(cores, self.gpu_count)), 1)
        elif on_gpus:
            gpus_each = min(need.count for need in on_gpus)
            self.asked_per_gpu = math.ceil(at_once / (self.gpu_count // gpus_each))
        self.at_once = min(at_once, count or len(jobs))
        self.threads = max(cores // self.at_once, 1)
        self.workers: list[Worker] = []

    def _per_gpu(self, job: Job) -> int:
        """Return how many runs a GPU may have while it has this one."""
        return self.asked_per_gpu or (SMALL_RUNS_PER_GPU if is_small(job.config) else 1)

    def outcomes(self) -> Iterator[tuple[Job, Outcome]]:
        while busy := self._hand_out():
            ready = wait([worker.connection for worker in busy], timeout=1)
            interrupts.check()
            for worker in busy:
                has_news = worker.connection in ready or not worker.process.is_alive()
                if has_news and (ended := self._listen_to(worker)):
                    yield ended

    def _listen_to(self, worker: Worker) -> tuple[Job, Outcome] | None:
        job, message = worker.job, None
        assert job is not None
        with suppress(EOFError, OSError):
            message = worker.connection.recv() if worker.connection.poll() else None
        if isinstance(message, str):
            self.under_way[job] = message
            return None
        if message is None:
            self._dismiss(worker)
            return job, self._settle(job, Failure("died", DIED))
        worker.job = None
        self.under_way.pop(job, None)
        return job, message

    def _hand_out(self) -> list[Worker]:
        """Start what can be started. Returns the workers that have a job."""
        while self.waiting and (worker := self._worker_for(self.waiting[0])):
            worker.job = self.waiting.popleft()
            with suppress(OSError):  # a worker that has died is noticed by listening to it
                worker.connection.send((worker.job, self._prefix(worker.job)))
        return [worker for worker in self.workers if worker.job]

    def _worker_for(self, job: Job) -> Worker | None:
        busy = {worker: worker.job for worker in self.workers if worker.job}
        need = resolve_hardware(job.config)
        wanted = 0 if need.accelerator == "cpu" else need.count
        with_it = {
            gpu: [job, *(other for worker, other in busy.items() if gpu in worker.gpus)]
            for gpu in range(self.gpu_count)
        }
        room = {gpu: min(map(self._per_gpu, jobs)) for gpu, jobs in with_it.items()}
        free = [gpu for gpu in room if len(with_it[gpu]) <= room[gpu]]
        if len(busy) >= self.at_once or len(free) < wanted:
            return None
        gpus = tuple(sorted(sorted(free, key=lambda gpu: len(with_it[gpu]))[:wanted]))
        idle = [worker for worker in self.workers if not worker.job]
        chosen = next((worker for worker in idle if worker.gpus == gpus), None)
        if chosen is None:
            self.workers.append(chosen := self._start(gpus))
        for worker in idle:  # an idle worker's context takes up room too
            if worker is not chosen and any(
                sum(gpu in each.gpus for each in self.workers) > room[gpu]
                for gpu in set(worker.gpus) & set(gpus)
            ):
                self._dismiss(worker)
        return chosen

    def _start(self, gpus: tuple[int, ...]) -> Worker:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = [visible.split(",")[gpu] if visible else str(gpu) for gpu in gpus]
        spawning = multiprocessing.get_context("spawn")
        ours, theirs = spawning.Pipe()
        orders = theirs, ",".join(names), self.threads, progress.quiet
        process = spawning.Process(target=_serve, args=orders)
        with without_main_module():
            process.start()
        theirs.close()
        return Worker(process, ours, gpus)

    def _dismiss(self, worker: Worker) -> None:
        worker.process.kill()
        worker.process.join()
        self.workers.remove(worker)

    def _cancel(self) -> None:
        for worker in list(self.workers):
            with suppress(EOFError, OSError):  # one may have just begun a folder
                message = worker.connection.recv() if worker.connection.poll() else None
                if worker.job and isinstance(message, str):
                    self.under_way[worker.job] = message
        while self.workers:
            self._dismiss(self.workers[0])


def _serve(connection: Connection, gpus: str, threads: int, quiet: bool) -> None:
    leave_stopping_to_parent()
    os.environ |= {"CUDA_VISIBLE_DEVICES": gpus, "OMP_NUM_THREADS": str(threads)}
    torch.set_num_threads(threads)
    progress.quiet = quiet
    with progress.outliving_pipes(), suppress(EOFError):
        while True:
            job, progress.job_prefix = connection.recv()
            connection.send(run_job(job, connection.send))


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
            return self._settle(job, Failure("died", f"{DIED} Its log is {handle.paths.stderr}"))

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


def make_executor(launcher: dict[str, Any], jobs: Sequence[Job], count: int = 0) -> Executor:
    """Return the executor that a `hydra/launcher` stands for."""
    name = launcher.get("_target_", "BasicLauncher").rpartition(".")[2]
    if name != "BasicLauncher" and torchrun_size():
        raise InputError("A launcher cannot be used under torchrun. Drop one of the two.")
    if name == "SlurmLauncher":  # a login node need not have the jobs' devices
        return Cluster("slurm", jobs[0].config.output_dir)
    for job in jobs:
        resolve_hardware(job.config)
    if name == "LocalLauncher":
        return Cluster("local", jobs[0].config.output_dir)
    if name == "JoblibLauncher":
        return Pool(jobs, launcher["n_jobs"], count)
    if name == "BasicLauncher":
        return Executor()
    raise InputError(f"{name} is not supported. Use hydra/launcher=joblib or slurm.")
