"""Make the networks that a run's range test trains, and resume the test after an interruption.

The search decides by their losses alone. So a checkpoint holds every network's losses, which are
replayed to a resumed search, and only the last network's weights.
"""

import itertools
import time
from collections.abc import Callable, Iterator

from torch.optim import Optimizer

from bsbench.optim.bounds_search import FreshNetwork, held_out_count
from bsbench.progress import Progress
from bsbench.seeds import derive_seed
from bsbench.tasks.base import Batch, Task
from bsbench.training.checkpoint import State, restore_optimizer
from bsbench.training.clocks import CheckpointClock
from bsbench.training.objective import Objective
from bsbench.training.parameters import decay_groups
from bsbench.training.world import World


class SearchNetworks:
    """Each network has its own weights and random streams, so the run's training is unaffected."""

    def __init__(
        self,
        task: Task,
        seed: int,
        world: World,
        progress: Progress,
        saved: State,
        save: Callable[[State], None],
    ) -> None:
        self.task, self.seed, self.world = task, seed, world
        self.progress, self.save = progress, save
        whole = task.splits["train"]
        self.train, self.held_out = whole.carve(held_out_count(whole.size, task.most_held_out))
        self.records: list[State] = saved.get("records", [])  # the losses of each network so far
        self.interrupted: State = saved.pop("network", {})
        if {"task", "model"} & task.config.custom_sections.keys():
            del self.records[-1:]  # a user's code may have had more state than was saved
        self.numbers = itertools.count()
        self.started = time.perf_counter() - saved.get("seconds", 0.0)
        self.clock: CheckpointClock | None = None

    @property
    def seconds(self) -> float:
        """Return the search's time so far, including before a resume but not spent on saving."""
        return time.perf_counter() - self.started

    def fresh(self) -> FreshNetwork:
        objective = Objective(self.task, self.seed, self.world)
        objective.train_split = self.train
        if (number := next(self.numbers)) == len(self.records):
            self.records.append({"losses": []})
        record = self.records[number]

        def losses(*optimizers: Optimizer) -> Iterator[float]:
            for loss in record["losses"]:  # replayed without gradients, so steps cost nothing
                self.progress.advance(took_time=False)
                yield loss
            for batch in self._batches(objective, optimizers, len(record["losses"])):
                self.progress.advance()
                sums, _ = objective.gradient(batch)
                sums["loss"] = sums["loss"].to(self.world.sum_dtype)
                record["losses"].append(objective.mean_loss(sums, batch).item())
                yield record["losses"][-1]
                self._save_if_due(objective, optimizers)

        def held_out_loss() -> float:
            if "held_out_loss" not in record:
                self.world.share_buffers(objective.model)
                record["held_out_loss"] = objective.evaluate(self.held_out)["loss"]
            return record["held_out_loss"]

        weights = decay_groups(objective.weights, self.task.config.optimizer)
        return FreshNetwork(weights, losses, held_out_loss)

    def _batches(
        self, objective: Objective, optimizers: tuple[Optimizer, ...], done: int
    ) -> Iterator[Batch]:
        """Yield batches for ever, after the `done` that an interrupted network has already had."""
        mid_pass = self._restore(objective, optimizers) if done else {}
        passes, skip = objective.place(done)
        for number in itertools.count(passes):
            seed = derive_seed(self.task.config.seed, "probe", number)
            yield from objective.training_pass(seed, skip if number == passes else 0, mid_pass)

    def _restore(self, objective: Objective, optimizers: tuple[Optimizer, ...]) -> State:
        saved, self.interrupted = self.interrupted, {}
        objective.model.load_state_dict(saved["model"])
        for optimizer, state in zip(optimizers, saved["optimizers"], strict=True):
            restore_optimizer(optimizer, state)
        return saved["ranks"][self.world.rank]

    def _save_if_due(self, objective: Objective, optimizers: tuple[Optimizer, ...]) -> None:
        self.clock = self.clock or CheckpointClock(objective.weights)
        if not self.world.leader_says(self.clock.is_due()):
            return
        seconds = self.seconds
        with self.clock.saving():
            network = {
                "model": objective.model_state(),
                "optimizers": [optimizer.state_dict() for optimizer in optimizers],
                "ranks": self.world.from_all(objective.mid_pass_state()),
            }
            if self.world.is_leader:
                self.save({"records": self.records, "network": network, "seconds": seconds})
        self.started = time.perf_counter() - seconds
