"""Train a study's blocks, one per thread. No result depends on the number of cores."""

import itertools
import threading
import time
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

import scipy.linalg  # noqa: F401  (the kernel's BLAS must be loaded before it can be limited)
import torch
from numba.core import event
from threadpoolctl import threadpool_limits

from bsbench.config.schema import Config, TableData, UciData
from bsbench.data.catalog import source_for
from bsbench.data.folds import Fold, study_folds
from bsbench.progress import note
from bsbench.seeds import CPU
from bsbench.study.block_training import batch_count, block_training
from bsbench.study.curve import Results
from bsbench.tasks.tables import TableTask
from bsbench.training.checkpoint import State

SECONDS_BETWEEN_STATES = 2.0
MAX_CELLS = 4_000_000  # of a user's table in one block, since each fold has its own copy


class _SaysWhenCompiling(event.Listener):
    has_said = False

    def on_start(self, _: object) -> None:
        if not self.has_said:
            note("Compiling the kernel for small networks. That takes about 30 seconds, once.")
        self.has_said = True

    def on_end(self, _: object) -> None:
        pass


event.register("numba:compile", _SaysWhenCompiling())


class Blocks:
    def __init__(self, config: Config, numbers: range, states: dict[str, State]) -> None:
        """Take `states`, the latest state of each unfinished block, and keep it up to date."""
        self.config, self.numbers, self.states = config, numbers, states
        self.stopping = threading.Event()

    def results(self) -> Generator[Results | None]:
        """Yield each block's results in order, and None regularly while waiting for one."""
        dataset, threads = self.config.dataset, torch.get_num_threads()
        # Threads only get in each other's way on small blocks, which are mostly Python.
        workers = threads if isinstance(dataset, UciData) and dataset.block_size >= 10 else 1
        coming, pending = self._partition(), dict[str, Future[Results]]()
        blas_limit = threadpool_limits(1, "blas")
        pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(1,))
        try:
            while True:
                for name, folds in itertools.islice(coming, 2 * workers - len(pending)):
                    pending[name] = pool.submit(self._train, name, folds)
                if (first := next(iter(pending), None)) is None:
                    return
                if wait([pending[first]], timeout=0.2).done:
                    self.states.pop(first, None)
                    yield pending.pop(first).result()
                else:
                    yield None
        finally:
            self.stopping.set()
            pool.shutdown(cancel_futures=True)
            blas_limit.restore_original_limits()
            torch.set_num_threads(threads)

    def _partition(self) -> Iterator[tuple[str, list[Fold]]]:
        """Yield each block's name and folds. The boundaries do not move when a run resumes."""
        config, dataset = self.config, self.config.dataset
        assert isinstance(dataset, TableData) and dataset.folds
        labels, count = source_for(config).arrays["labels"], dataset.folds
        if isinstance(dataset, UciData):
            size, period = dataset.block_size, self.numbers.stop
        else:
            size = max(MAX_CELLS // (len(labels) * TableTask(config, CPU).input_shape[0]), 1)
            period = count

        def block_key(pair: tuple[int, Fold]) -> tuple[int, ...]:
            number, fold = pair
            return number // period, number % period // size, batch_count(config, fold)

        pairs = zip(self.numbers, study_folds(config, labels, self.numbers), strict=True)
        for _, members in itertools.groupby(pairs, block_key):
            numbers, folds = zip(*members, strict=True)
            yield f"{numbers[0]} to {numbers[-1]}", list(folds)

    @torch.inference_mode()
    def _train(self, name: str, folds: list[Fold]) -> Results:
        training = block_training(self.config, folds, self.states.get(name, {}))
        kept_at = time.monotonic()
        while not training.has_ended:
            if self.stopping.is_set():
                raise KeyboardInterrupt
            training.epoch()
            if time.monotonic() - kept_at >= SECONDS_BETWEEN_STATES:
                self.states[name], kept_at = training.state(), time.monotonic()
        return training.results()
