"""Time work without waiting for a GPU, and decide when to save a checkpoint."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

CHECKPOINT_SECONDS = 3.0  # the least time between two checkpoints
CHECKPOINT_SHARE = 1 / 60  # the largest share of a run's time that saving may take
GUESSED_BYTES_PER_SECOND = 300e6


class Stopwatch:
    """A stopwatch adds up time. On CUDA it queues events, and reads them once they are done."""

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
        """Return the seconds so far. This waits for the device, so call it where that is free."""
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
    """This clock says when a checkpoint is due. The slower a save, the longer until the next."""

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
