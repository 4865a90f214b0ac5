"""Handing out devices to the jobs of a parallel sweep, never one device to two jobs."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


@contextmanager
def claim_slots(folder: Path, wanted: int, available: int) -> Iterator[list[int]]:
    """Wait for `wanted` free slots and hold them. A job's number can't tell which are free."""
    slots: list[int] = []
    with ExitStack() as held:
        # One job collects at a time, or two could each hold half of what the other needs.
        with FileLock(folder / "queue.lock"):
            while True:
                for slot in range(available):
                    if len(slots) < wanted and slot not in slots:
                        with suppress(Timeout):
                            held.enter_context(FileLock(folder / f"slot{slot}.lock", timeout=0))
                            slots.append(slot)
                if len(slots) == wanted:
                    break
                time.sleep(0.1)
        yield sorted(slots)
