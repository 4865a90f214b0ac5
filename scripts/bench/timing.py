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

# Does the work once, and returns how many units (epochs, steps, evaluations) that was.
Work = Callable[[], int]
Contender = Callable[[], Work]  # sets up, untimed

_work: Work


class Timing(NamedTuple):
    seconds: float  # the median
    units: int

    @property
    def per_unit(self) -> float:
        return self.seconds / self.units


class Comparison(NamedTuple):
    work: str
    baseline: str
    ours: float  # seconds
    theirs: float
    target: float | None  # the speed-up that we aim for


def job_for(*overrides: str) -> Job:
    return make_plan(Composer(), "train", overrides, multirun=False).jobs[0]


def interleave(contenders: Sequence[Contender], repeats: int, warm_ups: int = 1) -> list[Timing]:
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in contenders]
        for pool, contender in zip(pools, contenders, strict=True):
            pool.submit(_set_up, contender).result()
        rounds = [[p.submit(_time).result() for p in pools] for _ in range(warm_ups + repeats)]
    return [
        Timing(statistics.median(timing.seconds for timing in timings), timings[0].units)
        for timings in zip(*rounds[warm_ups:], strict=True)
    ]


def _set_up(contender: Contender) -> None:
    global _work
    _work = contender()


def _time() -> Timing:
    time.sleep(0.3)  # the previous contender's idle threads spin for a moment
    started = time.perf_counter()
    units = _work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return Timing(time.perf_counter() - started, units)
