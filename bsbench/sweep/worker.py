"""What a launcher calls in each of its processes."""

import json
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from bsbench import interrupts, progress
from bsbench.config.plan import Job
from bsbench.runs.files import write_atomically
from bsbench.runs.outcome import Outcome
from bsbench.sweep.job import run_job
from bsbench.sweep.slots import claim_slots
from bsbench.training.devices import prepare_process, resolve_hardware


@dataclass(frozen=True)
class Worker:
    """Runs the job with Hydra's job number, exactly as it was planned and checked.

    Outcomes go into files, since a launcher returns nothing at all if one worker dies.
    """

    jobs: list[Job]
    sweep_dir: Path
    parent_pid: int | None = None  # set when the jobs share one machine
    threads: int = 1

    def sharing(self, parent_pid: int, threads: int) -> "Worker":
        return replace(self, parent_pid=parent_pid, threads=threads)

    def __call__(self, _: DictConfig) -> None:
        prepare_process()
        number = HydraConfig.get().job.num
        job = self.jobs[number]
        progress.job_prefix = f"[{number + 1}/{len(self.jobs)}] "
        with self._share_of_machine(job) as slots:
            outcome = run_job(
                job,
                slots,
                lambda folder: self._record(number, Outcome("running", str(folder.path))),
            )
        progress.note(f"{outcome.status}: {outcome.result}")
        self._record(number, outcome)

    def outcome(self, number: int) -> Outcome:
        path = self.sweep_dir / f"job{number}.json"
        return Outcome(**json.loads(path.read_bytes())) if path.exists() else Outcome("not started")

    def _record(self, number: int, outcome: Outcome) -> None:
        write_atomically(self.sweep_dir / f"job{number}.json", json.dumps(asdict(outcome)))

    def _share_of_machine(self, job: Job) -> AbstractContextManager[list[int]]:
        if self.parent_pid is None:
            return nullcontext([])
        if os.getpid() != self.parent_pid:  # for one job at a time, joblib starts no process
            interrupts.leave_stopping_to(self.parent_pid)
        torch.set_num_threads(self.threads)
        hardware = resolve_hardware(job.config)
        if hardware.accelerator != "cuda":
            return nullcontext([])
        return claim_slots(self.sweep_dir, hardware.count, torch.cuda.device_count())
