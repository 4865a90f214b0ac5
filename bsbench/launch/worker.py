"""A pool's worker, which runs the jobs that it is sent.

A run with a user's code must not affect the next. So the worker only imports that code and loads
its data, and each such run is made in a copy of the worker, which ends with it.
"""

import multiprocessing
import os
import sys
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

from bsbench import progress
from bsbench.config.schema import Job
from bsbench.custom import notebook
from bsbench.launch.devices import use_threads
from bsbench.launch.identify import load_code_and_data
from bsbench.launch.job import run_job
from bsbench.processes import leave_stopping_to_parent
from bsbench.runs.outcome import Outcome


class Ended(NamedTuple):
    """A worker's last message about a job. Before it, a string names the job's folder."""

    outcome: Outcome | None  # None if the run's process died,
    exit_code: int | None = None  # with this
    is_spent: bool = False  # whether the worker is unfit for another job


def serve(connection: Connection, threads: int, has_gpu: bool) -> None:
    with suppress(EOFError):
        while True:
            job, progress.job_prefix = connection.recv()
            is_users = bool(job.users_code)
            ended = _run_in_a_copy(job, connection, threads, has_gpu) if is_users else None
            if ended is None:
                use_threads(threads)
                outcome = run_job(job, connection.send)
                # After some errors, such as an illegal access, a process can never use CUDA again.
                has_lost_gpu = has_gpu and outcome.status == "failed"
                ended = Ended(outcome, is_spent=is_users or has_lost_gpu)
            sys.stdout.flush()
            connection.send(ended)


def _run_in_a_copy(job: Job, connection: Connection, threads: int, has_gpu: bool) -> Ended | None:
    """Return None if loading the user's code has made this process unfit to be copied."""
    use_threads(1)  # a copy would wait for ever on threads that it does not have
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # which finds a GPU without starting CUDA
    notebook.defined.update(job.definitions)
    with suppress(Exception):  # the run meets the same error, and reports it
        load_code_and_data(job.config)
    if torch.get_num_threads() > 1:
        return None

    def run() -> None:
        leave_stopping_to_parent()
        use_threads(threads)
        outcome = run_job(job, connection.send) if not has_gpu or _can_use_gpu() else None
        sys.stdout.flush()
        theirs.send(outcome and Ended(outcome))
        os._exit(0)  # without waiting for any thread that the user's code has left

    ours, theirs = multiprocessing.Pipe(duplex=False)
    copy = multiprocessing.get_context("fork").Process(target=run)
    # The only other threads are idle ones, which the copy does not need.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        copy.start()
    with ours, theirs:
        while copy.is_alive() and not ours.poll(0.1):
            pass
        if ours.poll():
            return ours.recv()
        return Ended(None, copy.exitcode)


def _can_use_gpu() -> bool:
    try:
        torch.zeros(1, device=torch.accelerator.current_accelerator())
    except RuntimeError:  # the process that this is a copy of had started it
        return False
    return True
