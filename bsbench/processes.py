"""What all our child processes have in common: how they start, and when they stop."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import forkserver
from multiprocessing.context import ForkServerContext
from types import ModuleType

from bsbench.caches import per_command


@contextmanager
def without_main_module() -> Iterator[None]:
    """Keep the processes that start in this block from running the user's script again."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def leave_stopping_to_parent() -> None:
    """Make a child process ignore Ctrl-C, and die with its parent even if that is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def server_context() -> ForkServerContext:
    """Return a way to start processes quickly, from a server that has imported torch once."""
    server = multiprocessing.get_context("forkserver")
    # torch's optimizers import its compiler at their first step, which takes a second or two.
    server.set_forkserver_preload(["bsbench.launch.worker", "torch._dynamo"])
    return server


def start_server() -> None:
    """Have the server start its imports now, while this process makes its own."""
    server_context()
    forkserver.ensure_running()


@per_command
def command_environment() -> dict[str, str]:
    """Return the environment as it was at the first call, before a user's code could change it."""
    return dict(os.environ)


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
