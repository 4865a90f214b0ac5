"""The loop: step, now and then evaluate, and decide when to stop."""

import time
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from bsbench.config.schema import Config
from bsbench.custom.loose_state import LooseState
from bsbench.custom.targets import load_target
from bsbench.errors import InputError
from bsbench.progress import note
from bsbench.runs.folder import Row
from bsbench.runs.migrate import lift_checkpoint
from bsbench.seeds import CPU
from bsbench.tasks.base import Task
from bsbench.tasks.streaming import to_device
from bsbench.tasks.user import UserTask
from bsbench.training.checkpoint import State
from bsbench.training.methods import build_method
from bsbench.training.world import World

# A blown-up network can stay finite for ever. No loss that is still training gets to this many
# times its start, or this far above 1.
DIVERGED_FACTOR = 1e6


class Training:
    """One model's training, from the start or from a checkpoint."""

    def __init__(self, task: Task, config: Config, seed: int, world: World, saved: State) -> None:
        self.task, self.trainer, self.world = task, config.trainer, world
        self._start(config, seed)
        if "model" not in saved:
            return
        if lost := self._restore(lift_checkpoint(saved, self.budget.steps_per_epoch)):
            if world.is_leader:
                note(f"Starting this run again, since a checkpoint cannot hold {lost}.")
            self._start(config, seed)

    def _start(self, config: Config, seed: int) -> None:
        self.method = build_method(self.task, config, seed, self.world)
        self.objective, self.budget = self.method.objective, self.method.budget
        self.step, self.seconds, self.optimizer_bytes = 0, 0.0, 0
        self.history: list[Row] = []
        self.stop_reason: str | None = None

        model, optimizer, custom = (
            self.objective.model,
            self.method.optimizer,
            config.custom_sections,
        )
        roots: dict[str, Any] = {"optimizer": optimizer} if "optimizer" in custom else {}
        roots |= {"model": model} if {"task", "model"} & custom.keys() else {}
        roots |= {"task": self.task.user} if isinstance(self.task, UserTask) else {}
        if schedule := custom.get("scheduler"):
            roots["scheduler"] = load_target("scheduler._target_", schedule.target)
        self.loose = None
        if roots:
            self.loose = LooseState(
                roots, self.objective.weights, lambda: [model.state_dict(), optimizer.state_dict()]
            )

    def run(self) -> Iterator[Row | None]:
        """Yields after every step: its row of metrics.csv, if it has one. `state` is then whole."""
        method, budget = self.method, self.budget
        while self.stop_reason is None:
            started = self._clock()
            trouble = method.step(self.step)
            self.step += 1
            if not (trouble or self.step % budget.eval_every == 0 or self.step == budget.steps):
                self.seconds += self._clock() - started
                yield None
                continue

            row = method.pause(len(self.history) + 1)
            row["seconds"], self.seconds = self.seconds + self._clock() - started, 0.0
            row["optimizer_seconds"] = method.stopwatch.lap()
            if self._reason_to_stop(row, trouble) != "diverged":
                row = self._with_scores(row, trouble)
            self.stop_reason = self._reason_to_stop(row, trouble)
            if self.stop_reason == "diverged":
                yield None
            else:
                if self.stop_reason and self.trainer.score_test:
                    # Untrained weights can score every example alike, which hides a wrong mean.
                    self.task.check_scores(self.objective.model)
                self.history.append(row)
                yield row

    def _clock(self) -> float:
        """Return a time that stands still while the model is being compiled."""
        return time.perf_counter() - self.objective.compile_seconds

    def _reason_to_stop(self, row: Row, trouble: str | None) -> str | None:
        is_last = self.step == self.budget.steps
        if is_last and not all(weight.isfinite().all() for weight in self.objective.weights):
            trouble = "diverged"  # no later step will show it
        holding = endings(
            row["train_loss"],
            row["grad_norm"],
            self.method.start_loss,
            self.trainer.error_goal,
            {trouble: True} if trouble else {},
            is_last,
        )
        return next((reason for reason, holds in holding.items() if holds), None)

    def _with_scores(self, trained: Row, trouble: str | None) -> Row:
        self.world.share_buffers(self.objective.model)
        scores = {key: value for key, value in trained.items() if key.startswith("train_")}
        # A goal is judged at the last weights, not by the mean along the way.
        wanted = {"train": self.trainer.error_goal, "val": True, "test": self.trainer.score_test}
        for name, split in self.task.splits.items():
            if wanted[name] == "last" and not self._reason_to_stop(trained | scores, trouble):
                continue
            if wanted[name]:
                scores |= {f"{name}_{k}": v for k, v in self.objective.evaluate(split).items()}
        losses = {key: value for key, value in scores.items() if key.partition("_")[2] == "loss"}
        row = self._position(self.step) | losses | scores
        row |= {key: value for key, value in trained.items() if key not in scores}
        self.optimizer_bytes = max(self.optimizer_bytes, state_bytes(self.method.optimizer))
        return row | diagnostics(self.method.optimizer, taken=row)

    def _position(self, step: int) -> Row:
        epochs, rest = divmod(step, self.budget.steps_per_epoch)
        return {"epoch": step / self.budget.steps_per_epoch if rest else epochs, "step": step}

    def state(self) -> State:
        """Return a checkpoint, with no optimizer once the run has ended. Every rank calls it."""
        started = time.perf_counter()
        optimizer_seconds = self.method.stopwatch.read()  # this waits for a GPU to finish its steps
        self.seconds += time.perf_counter() - started
        state = {
            "model": self.objective.model_state(),
            "history": self.history,
            "stop_reason": self.stop_reason,
            "step": self.step,
            "start_loss": self.method.start_loss,
            "costs": [self.seconds, optimizer_seconds, self.optimizer_bytes],
        }
        if self.stop_reason:
            return state
        loose = self.loose and self.world.from_all(to_device(self.loose.state_dict(), CPU))
        return state | self.method.state_dict() | {"loose": loose}

    def _restore(self, saved: State) -> str | None:
        """Go on from a checkpoint, or return the name of some state that it lacks."""
        self.objective.model.load_state_dict(saved["model"])
        self.history, self.step = saved["history"], saved["step"]
        self.stop_reason, self.method.start_loss = saved["stop_reason"], saved["start_loss"]
        self.seconds, self.method.stopwatch.seconds, self.optimizer_bytes = saved["costs"]
        if not self.stop_reason:
            self.method.load_state_dict(saved)
        if not (self.loose and saved.get("loose")):
            return None
        lost = self.loose.restore(saved["loose"][self.world.rank])
        return next(filter(None, self.world.from_all(lost)), None)


def endings(
    loss: ArrayLike,
    grad_norm: ArrayLike,
    start_loss: ArrayLike,
    goal: float | None,
    of_method: Mapping[str, Any],
    is_last: bool,
) -> dict[str, Any]:
    """Return whether each reason to stop holds, for one network or many. The first one counts."""
    is_sane = np.less(np.abs(loss), DIVERGED_FACTOR * np.maximum(np.abs(start_loss), 1))
    return {
        "diverged": ~(is_sane & np.isfinite(grad_norm)) | of_method.get("diverged", False),
        "goal_met": np.less_equal(loss, goal or -np.inf),
        **{reason: holds for reason, holds in of_method.items() if reason != "diverged"},
        "max_iterations": np.full(np.shape(loss), is_last),
    }


def diagnostics(optimizer: Any, taken: Mapping[str, Any]) -> Row:
    """Return an optimizer's own columns. None replaces one of ours, or starts like a formula."""
    if not callable(getattr(optimizer, "diagnostics", None)):
        return {}
    numbers, row = optimizer.diagnostics(), {}
    for key, value in numbers.items() if isinstance(numbers, Mapping) else [("", None)]:
        if not (isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)):
            raise InputError(
                f"{type(optimizer).__name__}.diagnostics() must give a dict of numbers."
            )
        name = " ".join(str(key).split())
        is_free = name[:1].isalpha() and name not in taken and name != "status"
        row[name if is_free else f"optimizer.{name}"] = (
            value if type(value) is int else float(value)
        )  # type: ignore[arg-type]
    return row


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    """Return the size of an optimizer's tensors, each counted once, without the weights."""
    sizes: dict[int, int] = {}
    waiting: list[Any] = [optimizer.state_dict()]
    while waiting:
        item = waiting.pop()
        if isinstance(item, Tensor):
            values = item._values() if item.is_sparse else item
            sizes[values.data_ptr()] = values.nbytes
        elif isinstance(item, Mapping | list | tuple):
            waiting += item.values() if isinstance(item, Mapping) else item
    weights = {weight.data_ptr() for group in optimizer.param_groups for weight in group["params"]}
    return sum(size for address, size in sizes.items() if address not in weights)
