"""Stopping on Ctrl-C, on SIGTERM, and when the parent process dies.

Every write is atomic, so a run can be stopped anywhere and needs no last checkpoint.
"""

import os
import signal
import threading
import time
from functools import cache
from types import FrameType

received: int | None = None  # the signal that asked us to stop


def stop_on_signals() -> None:
    """Make SIGINT and SIGTERM raise KeyboardInterrupt, once, so that clean-up is not cut short."""

    def handle(signum: int, _: FrameType | None) -> None:
        global received
        if received is None:
            received = signum
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, handle)
    signal.signal(signal.SIGTERM, handle)


def check() -> None:
    """Raise again, in case some library or finalizer swallowed the first exception."""
    if received is not None:
        raise KeyboardInterrupt


@cache  # a launcher's worker asks again for each of its jobs
def leave_stopping_to(parent_pid: int) -> None:
    """For a child: ignore the terminal's Ctrl-C, and die with the parent even if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
