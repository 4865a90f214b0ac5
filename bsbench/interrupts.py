"""Stop the process on Ctrl-C and on SIGTERM.

Every write is atomic, so a run can be stopped anywhere and needs no last checkpoint.
"""

import signal
from types import FrameType

received: int | None = None  # the signal that asked us to stop
checks = 0  # all work calls `check` regularly, so this count shows that it is going on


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
    """Raise KeyboardInterrupt again after a signal, in case a library or finalizer swallowed it."""
    global checks
    checks += 1
    if received is not None:
        raise KeyboardInterrupt
