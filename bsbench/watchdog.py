"""End a process whose work has stopped making progress, and say where it was."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bsbench import interrupts
from bsbench.errors import Failure, blamed_line
from bsbench.progress import warn

TICK_SECONDS = 1.0
WARN_AFTER = 60.0  # seconds
MAY_TAKE_LONG = ("/bdb.py", "/convert_frame.py", "/compile_fx.py")  # a breakpoint, and compiling


@contextmanager
def watchdog(
    name: str, limit: float | None, on_stall: Callable[[Failure], object] = lambda _: None
) -> Iterator[None]:
    """Exit if the block goes `limit` seconds without calling `interrupts.check`.

    An exception would not do, since it cannot reach code that waits inside a library.
    """
    watched, has_ended = threading.get_ident(), threading.Event()

    def watch(limit: float) -> None:
        # Ticks are counted, since a clock would also run while the process is suspended.
        checks, idle, tick = interrupts.checks, 0.0, min(TICK_SECONDS, limit / 4)
        while not has_ended.wait(tick):
            _end_after_computing((limit + WARN_AFTER) * (os.process_cpu_count() or 1))
            checks, idle = interrupts.checks, idle + tick if checks == interrupts.checks else 0.0
            if idle != WARN_AFTER and idle < limit:
                continue
            stacks = {n: traceback.extract_stack(each) for n, each in sys._current_frames().items()}
            if any(f.filename.endswith(MAY_TAKE_LONG) for stack in stacks.values() for f in stack):
                idle = 0.0
                continue
            problem = f"made no progress for {idle:g} seconds, at {blamed_line(stacks[watched])}"
            if idle < limit:
                warn(f"{name} has {problem}.")
                continue
            advice = "If it is only slow, raise trainer.stall_seconds."
            warn(f"bsbench: {name} {problem}, and was ended. {advice}")
            on_stall(Failure("stalled", f"It {problem}. {advice}"))
            os._exit(1)

    if limit is None:
        yield
        return
    thread = threading.Thread(target=watch, args=[limit], daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
        _end_after_computing(0)


def _end_after_computing(seconds: float) -> None:
    """Have the system send SIGVTALRM, in case a loop in C keeps our thread from running."""
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
