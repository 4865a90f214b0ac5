"""A cross-validated run: its networks in order, saved as they end."""

import statistics
import threading
import time
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from bsbench import interrupts
from bsbench.config.plan import Job
from bsbench.config.schema import Config, TableData, UciData
from bsbench.data.catalog import source_for
from bsbench.progress import Progress, note
from bsbench.runs.files import write_csv
from bsbench.runs.folder import RunFolder
from bsbench.study.alone import member_network, train_alone
from bsbench.study.curve import Curve
from bsbench.study.ledger import Trained
from bsbench.study.starts import members
from bsbench.study.together import can_train_together, train_together
from bsbench.training.checkpoint import State, load_state, save_state
from bsbench.training.network import Network
from bsbench.training.range_test import bounds_of, run_range_test, with_bounds
from bsbench.training.world import World

SECONDS_BETWEEN_SAVES = 1.0  # blocks that are quicker than this share a checkpoint

Results = Generator[Trained, None, None]


def run_study(job: Job, folder: RunFolder, device: torch.device) -> None:
    config, source, world = job.config, source_for(job.config), World(device)
    [first] = members(config, source.arrays["labels"], range(1))

    def first_network() -> Network:
        return member_network(config, source, first, world)

    saved = load_state(folder.checkpoint, config.force)
    parameters = sum(weight.numel() for weight in first_network().model.parameters())
    folder.update_summary(rows=len(source.arrays["labels"]), parameters=parameters)
    if config.range_test and not saved:
        saved = {"range_test": run_range_test(first_network, config, folder, world)}
        if job.command == "lr-range-test" or "max_lr" not in saved["range_test"]:
            folder.update_summary(**{"status": "finished"} | saved["range_test"])
            return
        save_state(folder.checkpoint, saved)

    study = Study(with_bounds(config, saved.get("range_test", {})), folder, saved)
    folder.update_summary(**bounds_of(study.config) | study.found)
    folder.update_summary(status=study.run(device))


class Study:
    def __init__(self, config: Config, folder: RunFolder, saved: State) -> None:
        assert isinstance(config.dataset, TableData)
        self.config, self.folder, self.source = config, folder, source_for(config)
        self.total = config.simulations * config.dataset.folds
        self.found = saved.get("range_test", {})
        self.networks: list[dict[str, Any]] = saved.get("networks", [])
        self.curve = Curve(len(self.networks), saved.get("curve", {}))
        self.models = saved.get("models", [])
        self.under_way: State = saved.get("under_way", {})  # of a network that trains alone
        self.last_saved = time.monotonic()

    def run(self, device: torch.device) -> str:
        """Returns the run's status."""
        if self.networks:
            note(f"Resuming after network {len(self.networks)}.")
        with Progress("training", self.total, len(self.networks), unit="network") as progress:
            together = device.type == "cpu" and can_train_together(self.config)
            results = self._in_blocks() if together else self._one_at_a_time(device, progress)
            with closing(results):
                for trained in results:
                    # A mean over the surviving networks would flatter the optimizer.
                    if any(row["status"] == "diverged" for row in trained.networks):
                        self._save()
                        return "diverged"
                    self.networks += trained.networks
                    self.curve += trained.curve
                    self.models += trained.models
                    self.under_way = {}
                    self._save_if_due()
                    progress.advance(len(trained.networks))
        self._save()
        return "finished"

    def _one_at_a_time(self, device: torch.device, progress: Progress) -> Results:
        def save(state: State) -> None:
            self.under_way = state
            self._save_if_due()

        def show(row: dict[str, float]) -> None:
            progress.describe(f"epoch {row['epoch']}/{self.config.trainer.epochs}")
            progress.advance(0)

        numbers = range(len(self.networks), self.total)
        for member in members(self.config, self.source.arrays["labels"], numbers):
            network = member_network(self.config, self.source, member, World(device))
            yield train_alone(self.config, network, member, self.under_way, save, show)

    def _in_blocks(self) -> Results:
        """Fixed blocks on one thread each, so that no result depends on the number of cores."""
        assert isinstance(self.config.dataset, UciData)
        size, threads = self.config.dataset.block_size, torch.get_num_threads()
        # Threads only get in each other's way on small blocks, which are mostly Python.
        workers = threads if size >= 10 else 1
        stopping = threading.Event()

        def check() -> None:
            interrupts.check()
            if stopping.is_set():
                raise KeyboardInterrupt

        pending: deque[Future[Trained]] = deque()
        blas_limit = threadpool_limits(1, "blas")
        pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(1,))
        try:
            for start in range(len(self.networks), self.total, size):
                numbers = range(start, min(start + size, self.total))
                pending.append(
                    pool.submit(train_together, self.config, self.source, numbers, check)
                )
            while pending:
                yield pending.popleft().result()
        finally:
            stopping.set()
            pool.shutdown(cancel_futures=True)
            blas_limit.restore_original_limits()
            torch.set_num_threads(threads)

    def _save_if_due(self) -> None:
        if time.monotonic() - self.last_saved >= SECONDS_BETWEEN_SAVES:
            self._save()

    def _save(self) -> None:
        state = {
            "range_test": self.found,
            "networks": self.networks,
            "curve": self.curve.sums,
            "models": self.models,
            "under_way": self.under_way,
        }
        save_state(self.folder.checkpoint, state)
        if self.networks:
            metrics = self.curve.means()
            write_csv(self.folder.simulations, self.networks)
            write_csv(self.folder.metrics, metrics)
            self.folder.update_summary(**metrics[-1], **self._totals())
        self.last_saved = time.monotonic()

    def _totals(self) -> dict[str, Any]:
        rows = self.networks
        totals = {
            "progress": f"network {len(rows)}/{self.total}",
            "networks": len(rows),
            "total_seconds": sum(row["cpu_seconds"] for row in rows),
            "median_evaluations": statistics.median(row["evaluations"] for row in rows),
        }
        if self.config.trainer.error_goal:
            totals["success_rate"] = statistics.fmean(row["status"] == "goal_met" for row in rows)
        return totals
