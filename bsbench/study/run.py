"""A cross-validated run: its networks in order, saved as they end."""

import statistics
import threading
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from bsbench import interrupts
from bsbench.config.schema import CgConfig, Config, TableData, UciData
from bsbench.data.catalog import source_for
from bsbench.data.folds import Fold, study_folds
from bsbench.progress import Progress, note
from bsbench.runs.folder import Row
from bsbench.runs.writer import RunWriter
from bsbench.study.block_training import can_train_in_blocks, train_block
from bsbench.study.curve import Curve
from bsbench.study.ledger import Results, network_row
from bsbench.tasks.tables import TableTask
from bsbench.training.checkpoint import State, serialised
from bsbench.training.clocks import CheckpointClock
from bsbench.training.loop import Training
from bsbench.training.world import World


class Study:
    def __init__(self, config: Config, world: World, writer: RunWriter, saved: State) -> None:
        assert isinstance(config.dataset, TableData) and config.dataset.folds
        self.config, self.world, self.writer = config, world, writer
        self.source, self.total = source_for(config), config.simulations * config.dataset.folds
        self.found = saved.get("range_test", {})
        self.networks: list[Row] = saved.get("networks", [])
        self.curve = Curve(len(self.networks), saved.get("curve", {}))
        self.models = saved.get("models", [])
        self.optimizer_bytes = saved.get("optimizer_bytes", 0)
        self.under_way: State = saved.get("under_way", {})  # of a network outside a block
        self.clock = CheckpointClock()

    @property
    def has_diverged(self) -> bool:
        return any(row["status"] == "diverged" for row in self.networks)

    def run(self) -> dict[str, Any]:
        """Returns how it ended, for the summary."""
        if self.networks:
            note(f"Resuming after network {len(self.networks)}.")
        with Progress("training", self.total, len(self.networks), unit="network") as progress:
            in_blocks = self.world.device.type == "cpu" and can_train_in_blocks(self.config)
            with closing(self._in_blocks() if in_blocks else self._in_turn(progress)) as coming:
                while not self.has_diverged and (results := next(coming, None)):
                    self.networks += results.networks
                    self.curve += results.curve
                    self.models += results.models
                    self.optimizer_bytes, self.under_way = results.optimizer_bytes, {}
                    if self.clock.is_due():
                        self._save()
                    progress.advance(len(results.networks))
        self._save()
        return {"status": "diverged" if self.has_diverged else "finished"}

    def _in_turn(self, progress: Progress) -> Generator[Results, None, None]:
        numbers = range(len(self.networks), self.total)
        for fold in study_folds(self.config, self.source.arrays["labels"], numbers):
            task = TableTask(self.config, self.world.device, fold.rows)
            training = Training(task, self.config, fold.seed, self.world, self.under_way)
            for row in training.run():
                if row:
                    progress.describe(f"step {training.step}/{training.budget.steps}")
                progress.advance(0)
                if self.clock.is_due():
                    self.under_way = training.state()
                    self._save()
            yield self._results_of(training, fold)

    def _results_of(self, training: Training, fold: Fold) -> Results:
        history = [dict(row, training=1) for row in training.history]
        if self.config.trainer.error_goal and not isinstance(self.config.optimizer, CgConfig):
            for row in history:  # as in a block: the pass that finds the goal met counts
                row["gradient_passes"] += 1
        last = history[-1] if history else {"epoch": 0}
        seconds = sum(row["seconds"] for row in history)
        row = network_row(fold, str(training.stop_reason), last["epoch"], last, seconds)
        models = [training.state()["model"]] if fold.simulation == 0 else []
        curve = Curve.from_sums(int(bool(history)), history)
        return Results([row], curve, models, training.optimizer_bytes)

    def _in_blocks(self) -> Generator[Results, None, None]:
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

        pending: deque[Future[Results]] = deque()
        blas_limit = threadpool_limits(1, "blas")
        pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(1,))
        try:
            for start in range(len(self.networks), self.total, size):
                numbers = range(start, min(start + size, self.total))
                pending.append(pool.submit(train_block, self.config, self.source, numbers, check))
            while pending:
                yield pending.popleft().result()
        finally:
            stopping.set()
            pool.shutdown(cancel_futures=True)
            blas_limit.restore_original_limits()
            torch.set_num_threads(threads)

    def _save(self) -> None:
        state = {
            "range_test": self.found,
            "networks": self.networks,
            "curve": self.curve.sums,
            "models": self.models,
            "optimizer_bytes": self.optimizer_bytes,
            "under_way": self.under_way,
        }
        with self.clock.saving():
            self.writer.save_checkpoint(serialised(state))
            if self.networks:
                self.writer.write_networks(self.networks)
                # A mean over the surviving networks would flatter the optimizer.
                self.writer.replace_log([] if self.has_diverged else self.curve.means())
                self.writer.save(**self._totals())

    def _totals(self) -> dict[str, Any]:
        rows, is_fair = self.networks, not self.has_diverged
        evaluations = statistics.median(row["evaluations"] for row in rows)
        totals = {
            "progress": f"network {len(rows)}/{self.total}",
            "networks": len(rows),
            "total_seconds": sum(row["cpu_seconds"] for row in rows),
            "optimizer_state_bytes": self.optimizer_bytes,
            "median_evaluations": evaluations if is_fair else None,
        }
        if self.config.trainer.error_goal:
            met = statistics.fmean(row["status"] == "goal_met" for row in rows)
            totals["success_rate"] = met if is_fair else None
        return totals
