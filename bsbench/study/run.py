"""Run a cross-validation study: train its networks in order, and save them as they finish."""

import statistics
from collections.abc import Generator
from contextlib import closing
from typing import Any

from bsbench.config.schema import CgConfig, Config, TableData
from bsbench.data.catalog import source_for
from bsbench.data.folds import Fold, study_folds
from bsbench.progress import Progress, note
from bsbench.runs.folder import Row
from bsbench.runs.writer import RunWriter
from bsbench.study.curve import Curve, Results, network_row
from bsbench.tasks.tables import TableTask
from bsbench.training.checkpoint import State, serialised
from bsbench.training.clocks import CheckpointClock
from bsbench.training.loop import Training
from bsbench.training.world import World
lazy from bsbench.study.blocks import Blocks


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
        self.under_way: State = saved.get("under_way", {})  # an unfinished network's state
        self.blocks: dict[str, State] = saved.get("blocks", {})  # unfinished blocks' states
        self.has_diverged = any(row["status"] == "diverged" for row in self.networks)
        self.clock = CheckpointClock()

    def run(self) -> dict[str, Any]:
        """Train the remaining networks, and return the final status for the summary."""
        if self.networks:
            note(f"Resuming after network {len(self.networks)}.")
        with Progress("training", self.total, len(self.networks), unit="network") as progress:
            in_blocks = self.world.device.type == "cpu" and self.config.trains_in_blocks
            with closing(self._in_blocks() if in_blocks else self._in_turn(progress)) as coming:
                for results in () if self.has_diverged else coming:
                    if results:
                        self._add(results)
                    if self.has_diverged:
                        break
                    if self.clock.is_due():
                        self._save()
                    progress.advance(len(results.networks) if results else 0)
        self.blocks.clear()
        self._save()
        return {"status": "diverged" if self.has_diverged else "finished"}

    def _add(self, results: Results) -> None:
        self.networks += results.networks
        self.curve += results.curve
        self.models += results.models
        self.optimizer_bytes, self.under_way = results.optimizer_bytes, {}
        self.has_diverged = any(row["status"] == "diverged" for row in results.networks)

    def _in_turn(self, progress: Progress) -> Generator[Results | None]:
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
            for row in history:  # as in a block, checking the goal costs one more pass
                row["gradient_passes"] += 1
        last = history[-1] if history else {"epoch": 0}
        seconds = sum(row["seconds"] for row in history)
        row = network_row(fold, str(training.stop_reason), last["epoch"], last, seconds)
        models = [training.state()["model"]] if fold.simulation == 0 else []
        curve = Curve.from_sums(int(bool(history)), history)
        return Results([row], curve, models, training.optimizer_bytes)

    def _in_blocks(self) -> Generator[Results | None]:
        return Blocks(self.config, range(len(self.networks), self.total), self.blocks).results()

    def _save(self) -> None:
        state = {
            "range_test": self.found,
            "networks": self.networks,
            "curve": self.curve.sums,
            "models": self.models,
            "optimizer_bytes": self.optimizer_bytes,
            "under_way": self.under_way,
            "blocks": self.blocks.copy(),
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
