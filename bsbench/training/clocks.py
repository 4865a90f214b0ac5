"""Timing work without waiting for a GPU, and when to save."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

CHECKPOINT_SECONDS = 3.0  # the least time between two checkpoints
CHECKPOINT_SHARE = 1 / 60  # the most of a run that they may take
GUESSED_BYTES_PER_SECOND = 300e6


class Stopwatch:
    """On CUDA it marks the device's queue, and reads the marks once they have been passed."""

    def __init__(self, device: torch.device) -> None:
        self.on_cuda, self.seconds = device.type == "cuda", 0.0
        self.marks: deque[torch.cuda.Event] = deque()

    def start(self) -> None:
        if self.on_cuda:
            self._mark()
        else:
            self.started = time.perf_counter()

    def stop(self) -> None:
        if self.on_cuda:
            self._mark()
            while self.marks and self.marks[1].query():
                self._count_oldest()
        else:
            self.seconds += time.perf_counter() - self.started

    def read(self) -> float:
        """Call it where the host has to wait for the device anyway."""
        while self.marks:
            self.marks[1].synchronize()
            self._count_oldest()
        return self.seconds

    def lap(self) -> float:
        seconds, self.seconds = self.read(), 0.0
        return seconds

    def _mark(self) -> None:
        self.marks.append(torch.cuda.Event(enable_timing=True))
        self.marks[-1].record()

    def _count_oldest(self) -> None:
        self.seconds += self.marks.popleft().elapsed_time(self.marks.popleft()) / 1000


class CheckpointClock:
    """The slower a save, the longer until the next one."""

    def __init__(self, weights: Iterable[torch.Tensor] = ()) -> None:
        expected_bytes = 3 * sum(weight.nbytes for weight in weights)  # with Adam's two moments
        self._wait_after(expected_bytes / GUESSED_BYTES_PER_SECOND)

    def is_due(self) -> bool:
        return time.monotonic() >= self.due_at

    @contextmanager
    def saving(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._wait_after(time.monotonic() - started)

    def _wait_after(self, save_seconds: float) -> None:
        self.due_at = time.monotonic() + max(CHECKPOINT_SECONDS, save_seconds / CHECKPOINT_SHARE)
