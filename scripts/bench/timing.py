"""Timing contenders in turn, each in a process of its own so that none inherits our settings."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import torch

from bsbench.config.compose import Composer
from bsbench.config.plan import make_plan
from bsbench.config.schema import Job

# Does the work once, and returns how many units (epochs, steps, networks) that was.
Work = Callable[[], int]
Contender = Callable[[], Work]  # sets up, untimed

_work: Work


class Comparison(NamedTuple):
    work: str
    baseline: str
    ours: list[float]  # seconds per unit, in each round
    theirs: list[float]  # empty where there is no baseline

    def row(self) -> str:
        cells = [self.work, self.baseline, _milliseconds(self.ours), "", ""]
        if self.theirs:
            ratios = [theirs / ours for ours, theirs in zip(self.ours, self.theirs, strict=True)]
            cells[3] = _milliseconds(self.theirs)
            cells[4] = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        return f"| {' | '.join(cells)} |"


def _milliseconds(seconds: list[float]) -> str:
    return f"{float(f'{statistics.median(seconds) * 1e3:.3g}'):,g}"


def job_for(*overrides: str) -> Job:
    return make_plan(Composer(), "train", overrides, multirun=False).jobs[0]


def interleave(
    contenders: Sequence[Contender], rounds: int, warm_ups: int = 1
) -> list[list[float]]:
    """Per contender, its seconds per unit in each round."""
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in contenders]
        for ready in [p.submit(_set_up, c) for p, c in zip(pools, contenders, strict=True)]:
            ready.result()
        times = [[pool.submit(_time).result() for pool in pools] for _ in range(warm_ups + rounds)]
    return [list(own) for own in zip(*times[warm_ups:], strict=True)]


def _set_up(contender: Contender) -> None:
    global _work
    _work = contender()


def _time() -> float:
    time.sleep(0.3)  # the previous contender's idle threads spin for a moment
    started = time.perf_counter()
    units = _work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / units
