"""Run jobs in worker processes on this machine, and share its cores and GPUs among them."""

import math
import multiprocessing
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import torch

from bsbench import interrupts, progress
from bsbench.config.schema import Job
from bsbench.config.size import is_small
from bsbench.errors import Failure, cause_of_death
from bsbench.launch.devices import count_devices, gpu_number, resolve_hardware
from bsbench.launch.executor import Executor
from bsbench.launch.worker import Ended, serve
from bsbench.processes import command_environment, start_process
from bsbench.runs.outcome import Outcome

SMALL_RUNS_PER_GPU = 4
IDLE_FACTOR = 2  # so many workers are kept for each one that may be busy
SECONDS_TO_EXIT = 5.0


@dataclass(eq=False)
class Worker:
    process: BaseProcess
    connection: Connection
    gpus: tuple[int, ...]  # the only ones that it can see, for as long as it lives
    code: frozenset[str]  # the user's code that it has loaded, and the only such that it may run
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
                    if ended[1].ok:  # or the caller may want to take some jobs back
                        self._hand_out()  # so that the worker does not wait for the caller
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
            worker.process.join(SECONDS_TO_EXIT)
            message = Ended(None, worker.process.exitcode, is_spent=True)
        worker.job = None
        if message.is_spent:
            self._dismiss(worker)
        if message.outcome is None:
            died = f"Its process {cause_of_death(message.exit_code)}."
            return job, self._settle(job, Failure("died", died))
        self.under_way.pop(job, None)
        return job, message.outcome

    def _hand_out(self) -> list[Worker]:
        """Start what can be started, and return the workers that have a job."""
        while self.waiting and (worker := self._worker_for(job := self._next_job())):
            self.waiting.remove(job)
            worker.job = job
            is_shared = self.at_once > 1 and not progress.quiet
            prefix = f"[{self.numbers[job]}/{len(self.numbers)}] " if is_shared else ""
            with suppress(OSError):  # a worker that has died is noticed by listening to it
                worker.connection.send((job, prefix))
        return [worker for worker in self.workers if worker.job]

    def _next_job(self) -> Job:
        """Prefer a job whose code an idle worker has loaded, since loading can take seconds."""
        loaded = {worker.code for worker in self.workers if not worker.job}
        suited = (job for job in self.waiting if job.users_code in loaded) if loaded else iter([])
        return next(suited, self.waiting[0])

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
        chosen = next((w for w in idle if (w.gpus, w.code) == (gpus, job.users_code)), None)
        if chosen is None:
            self.workers.append(chosen := self._start(gpus, job.users_code))
        for worker in idle:  # an idle worker holds memory too, and perhaps a GPU's
            is_in_the_way = len(self.workers) > IDLE_FACTOR * self.at_once or any(
                sum(gpu in each.gpus for each in self.workers) > room[gpu]
                for gpu in set(worker.gpus) & set(gpus)
            )
            if is_in_the_way and worker is not chosen:
                self._dismiss(worker)
        return chosen

    def _start(self, gpus: tuple[int, ...], code: frozenset[str]) -> Worker:
        visible = command_environment().get("CUDA_VISIBLE_DEVICES")
        names = [visible.split(",")[n] if visible else str(n) for n in map(gpu_number, gpus)]
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            orders = theirs, self.threads, bool(gpus)
            process = start_process(serve, *orders, CUDA_VISIBLE_DEVICES=",".join(names))
        return Worker(process, ours, gpus, code)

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
