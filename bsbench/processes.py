"""What all our child processes have in common: how they start, and when they stop."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerContext
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

from bsbench import progress
from bsbench.caches import per_command

# A terminal or Slurm sends these to a whole family of processes. Its head decides what they mean.
STOPPING = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR2}


def server_context() -> ForkServerContext:
    """Return a way to start processes quickly, from a server that has imported torch once.

    The first call starts that server, which then does its imports while this process goes on.
    """
    server = multiprocessing.get_context("forkserver")
    # torch's optimizers import its compiler at their first step, which takes a second or two.
    server.set_forkserver_preload(["bsbench.launch.worker", "torch._dynamo"])
    resource_tracker.ensure_running()
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)  # which the server inherits
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    return server


def start_process(target: Callable, *arguments: Any, **variables: str) -> BaseProcess:
    """Start a process with this command's environment and output. Only `kill` ends it early."""
    with Connection(os.dup(1)) as out, Connection(os.dup(2)) as err, without_main_module():
        setting = command_environment() | variables, [out, err], progress.quiet, progress.job_prefix
        process = server_context().Process(target=_main, args=(*setting, target, arguments))
        process.start()
    return process


def _main(
    environment: dict[str, str],
    streams: list[Connection],
    quiet: bool,
    prefix: str,
    target: Callable,
    arguments: tuple,
) -> None:
    for signum in STOPPING:
        signal.signal(signum, signal.SIG_IGN)
    leave_stopping_to_parent()
    os.environ.clear()
    os.environ.update(environment)
    for number, stream in enumerate(streams, start=1):
        os.dup2(stream.fileno(), number)
    progress.quiet, progress.job_prefix = quiet, prefix
    with progress.outliving_pipes():
        target(*arguments)


def call_in_child[T](function: Callable[[], T], otherwise: T, seconds: float) -> T:
    """Call code that may fail, hang or change global state, where it cannot harm this process."""
    with ProcessPoolExecutor(1, server_context(), leave_stopping_to_parent) as pool:
        try:
            with without_main_module():
                call = pool.submit(function)
            return call.result(seconds)
        except Exception:
            return otherwise
        finally:
            pool.kill_workers()


def leave_stopping_to_parent() -> None:
    """Make a child process ignore Ctrl-C, and die with its parent even if that is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def without_main_module() -> Iterator[None]:
    """Keep the processes that start in this block from running the user's script again."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


@per_command
def command_environment() -> dict[str, str]:
    """Return the environment as it was at the first call, before a user's code could change it."""
    return dict(os.environ)
