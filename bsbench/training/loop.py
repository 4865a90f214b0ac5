"""The epoch loop: train, evaluate, log and checkpoint."""

import math
import time
from collections.abc import Callable
from typing import Any, Protocol

from bsbench.config.schema import CgConfig, Config
from bsbench.training.checkpoint import State
from bsbench.training.full_batch import FullBatchStepper
from bsbench.training.minibatch import MinibatchStepper
from bsbench.training.network import Network

CHECKPOINT_SECONDS = 3.0  # epochs shorter than this share a checkpoint
# A blown-up network can stay finite for ever. No loss that is still training comes near this.
DIVERGED_LOSS = 1e6

Row = dict[str, float]


class Stepper(Protocol):
    """What differs between optimizers: a step per batch, or one per pass over the data."""

    steps_per_epoch: int

    @property
    def stop_reason(self) -> str | None: ...

    def run_epoch(self, epoch: int, on_step: Callable[[], None]) -> Row:
        """The `train_` columns, `lr`, `grad_norm` and `gradient_passes`."""

    def extra_columns(self) -> Row: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Training:
    """One model's training, from the start or from a checkpoint."""

    def __init__(self, network: Network, config: Config, seed: int, saved: State) -> None:
        self.network, self.config = network, config
        self.stepper: Stepper = (
            FullBatchStepper(network, config.optimizer, seed)
            if isinstance(config.optimizer, CgConfig)
            else MinibatchStepper(network, config, seed)
        )
        self.history: list[Row] = saved.get("history", [])
        self.stop_reason: str | None = saved.get("stop_reason")
        if "model" in saved:
            network.model.load_state_dict(saved["model"])
        if "optimizer" in saved:
            self.stepper.load_state_dict(saved)

    def run(
        self,
        save: Callable[[State], None],
        on_step: Callable[[], None],
        on_epoch: Callable[[Row], None] = lambda row: None,
    ) -> None:
        last_saved = time.monotonic()
        while self.stop_reason is None:
            row = self._run_epoch(len(self.history) + 1, on_step)
            if _diverged(row):
                self.stop_reason = "diverged"
            else:
                self.history.append(row)
                on_epoch(row)
                self.stop_reason = self._reason_to_stop(row)
            due = self.stop_reason or time.monotonic() - last_saved >= CHECKPOINT_SECONDS
            if due and self.network.world.is_leader:
                save(self.state())
                last_saved = time.monotonic()

    def _run_epoch(self, epoch: int, on_step: Callable[[], None]) -> Row:
        network, started = self.network, time.perf_counter()
        trained = self.stepper.run_epoch(epoch, on_step)
        trained["seconds"] = time.perf_counter() - started
        if _diverged(trained):
            return trained
        network.world.share_buffers(network.model)
        scores = {key: value for key, value in trained.items() if key.startswith("train_")}
        for name, split in network.data.splits.items():
            # A goal is judged at the epoch's last weights, not by the mean along the way.
            if name != "train" or self.config.trainer.error_goal:
                scores |= network.evaluate(name, split)
        losses = {key: value for key, value in scores.items() if key.endswith("_loss")}
        rest = {key: value for key, value in trained.items() if key not in scores}
        return {"epoch": epoch} | losses | scores | rest | self.stepper.extra_columns()

    def _reason_to_stop(self, row: Row) -> str | None:
        goal = self.config.trainer.error_goal
        if goal is not None and row["train_loss"] <= goal:
            return "goal_met"
        if self.stepper.stop_reason:
            return self.stepper.stop_reason
        return "max_iterations" if row["epoch"] >= self.config.trainer.epochs else None

    def state(self) -> State:
        """A run that has ended keeps its weights and drops the optimizer's state."""
        weights = {name: value.cpu() for name, value in self.network.model.state_dict().items()}
        state = {"model": weights, "history": self.history, "stop_reason": self.stop_reason}
        return state | ({} if self.stop_reason else self.stepper.state_dict())


def _diverged(row: Row) -> bool:
    return not (row["train_loss"] < DIVERGED_LOSS and math.isfinite(row["grad_norm"]))
