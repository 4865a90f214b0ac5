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
from threadpoolctl import threadpool_limits

from bsbench import progress
from bsbench.config.schema import Job
from bsbench.custom import notebook
from bsbench.launch.identify import load_code_and_data
from bsbench.launch.job import run_job
from bsbench.processes import leave_stopping_to_parent
from bsbench.runs.outcome import Outcome


class Setting(NamedTuple):
    """What a worker takes from the command, and would not get from the server that starts it."""

    environment: dict[str, str]
    streams: list[Connection]  # stdout and stderr
    threads: int
    has_gpu: bool
    quiet: bool


class Ended(NamedTuple):
    """A worker's last message about a job. Before it, a string names the job's folder."""

    outcome: Outcome | None  # None if the run's process died,
    exit_code: int | None = None  # with this
    is_spent: bool = False  # whether the worker is unfit for another job


def serve(connection: Connection, setting: Setting) -> None:
    leave_stopping_to_parent()
    os.environ.clear()
    os.environ |= setting.environment
    for number, stream in enumerate(setting.streams, start=1):
        os.dup2(stream.fileno(), number)
    progress.quiet = setting.quiet
    with progress.outliving_pipes(), suppress(EOFError):
        while True:
            job, progress.job_prefix = connection.recv()
            is_users = bool(job.users_code)
            ended = _run_in_a_copy(job, connection, setting) if is_users else None
            if ended is None:
                _use_threads(setting.threads)
                outcome = run_job(job, connection.send)
                # After some errors, such as an illegal access, a process can never use CUDA again.
                has_lost_gpu = setting.has_gpu and outcome.status == "failed"
                ended = Ended(outcome, is_spent=is_users or has_lost_gpu)
            sys.stdout.flush()
            connection.send(ended)


def _run_in_a_copy(job: Job, connection: Connection, setting: Setting) -> Ended | None:
    """Return None if loading the user's code has made this process unfit to be copied."""
    _use_threads(1)  # a copy would wait for ever on threads that it does not have
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # which finds a GPU without starting CUDA
    notebook.defined.update(job.definitions)
    with suppress(Exception):  # the run meets the same error, and reports it
        load_code_and_data(job.config)
    if torch.get_num_threads() > 1:
        return None

    def run() -> None:
        leave_stopping_to_parent()
        _use_threads(setting.threads)
        outcome = run_job(job, connection.send) if not setting.has_gpu or _has_gpu() else None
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


def _has_gpu() -> bool:
    try:
        torch.zeros(1, device=torch.accelerator.current_accelerator())
    except RuntimeError:  # the process that this is a copy of had started it
        return False
    return True


def _use_threads(count: int) -> None:
    if os.environ.get("OMP_NUM_THREADS") != str(count):
        os.environ["OMP_NUM_THREADS"] = str(count)
        threadpool_limits(count)
        torch.set_num_threads(count)
