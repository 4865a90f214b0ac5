"""What a step is: one batch for most optimizers, a line search on the whole set for CG."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import nn

from bsbench import interrupts
from bsbench.config.schema import CgConfig, Config
from bsbench.custom.conventions import parts_with_modes, takes_schedule
from bsbench.runs.folder import Row
from bsbench.seeds import CPU, aside, derive_seed, seed_all
from bsbench.tasks.base import Batch, Task, count_key
from bsbench.tasks.streaming import to_device
from bsbench.training import optimizer_spec
from bsbench.training.averaging import WeightAverage
from bsbench.training.checkpoint import State, restore_optimizer
from bsbench.training.clocks import Stopwatch
from bsbench.training.objective import Objective
from bsbench.training.schedules import Budget, build_scheduler
from bsbench.training.stepping import Stepper
from bsbench.training.tally import Tally
from bsbench.training.world import World

# Looking at a number makes the host wait for a GPU. On a CPU it is free, and done every step.
GPU_STEPS_BETWEEN_CHECKS = 50
STATISTICS_BATCHES = 50  # at BatchNorm's usual momentum, that leaves 0.5% of the old statistics


class Method(Protocol):
    objective: Objective
    optimizer: torch.optim.Optimizer
    budget: Budget
    stopwatch: Stopwatch  # of the optimizer's own work
    start_loss: float  # at the first weights

    def step(self, number: int) -> str | None:
        """Take a step, counted from 0, and return why training cannot go on, if it cannot."""

    def pause(self, evaluation: int) -> Row:
        """Get ready to be evaluated. Returns the `train_` columns, and those on the steps."""

    def state_dict(self) -> State:
        """Return what a checkpoint needs. Every rank must call this."""

    def load_state_dict(self, state: State) -> None: ...


def build_method(task: Task, config: Config, seed: int, world: World) -> Method:
    if optimizer_spec(config).is_full_batch:
        return WholeSetMethod(Objective(task, seed, world, by_batch=False), config, seed)
    return MinibatchMethod(Objective(task, seed, world), config, seed)


class MinibatchMethod:
    def __init__(self, objective: Objective, config: Config, seed: int) -> None:
        self.objective, self.world, self.seed = objective, objective.world, seed
        steps_per_epoch = objective.train_split.batch_count(objective.batch_size)
        self.budget = Budget.of(config.trainer, steps_per_epoch)
        spec = optimizer_spec(config)
        objective.keeps_sparse = "optimizer" in config.custom_sections
        self.optimizer = spec.build(objective.parameters, self.budget)
        self.scheduler = build_scheduler(config, self.optimizer, self.budget)
        self.stepper = Stepper(objective, self.optimizer, spec)
        self.stopwatch = self.stepper.stopwatch
        self.with_modes = parts_with_modes(self.optimizer)
        # Then its gradients are taken at other weights than those that are evaluated.
        self.moves_to_evaluate = self.with_modes or takes_schedule(self.optimizer) is False
        self.check_every = 1 if self.world.device.type == "cpu" else GPU_STEPS_BETWEEN_CHECKS
        decay = config.trainer.ema
        self.average = WeightAverage(objective.model, decay) if decay else None

        self.start_loss = math.nan
        self.batches: Iterator[Batch] | None = None
        self.resumed: State = {}  # what this rank had in the middle of an epoch
        self._reset_sums()

    def step(self, number: int) -> str | None:
        if self.average:
            self.average.take_out()
        for part in self.with_modes:
            part.train()
        batch = self._batch(number)
        self.lr = self.optimizer.param_groups[0].get("lr")
        sums, norm = self.stepper.step(batch, number)
        if self.scheduler is not None:
            self.scheduler.step()
        if self.average:
            self.average.update()

        self.tally.add(sums, batch.targets)
        self.norms.add_(norm)
        self.steps_tallied += 1
        if number == 0:
            self.start_loss = self.tally.means()["loss"]
        # Every rank has the same gradient, so all of them stop on the same step.
        if (number + 1) % self.check_every == 0 and not math.isfinite(self.norms.item()):
            return "diverged"
        return None

    def pause(self, evaluation: int) -> Row:
        for part in self.with_modes:
            part.eval()
        if self.moves_to_evaluate:
            self._refresh_statistics(evaluation)
        if self.average:
            self.average.put_in()
        scores = self.objective.task.scores(self.tally.means())
        row = {f"train_{name}": value for name, value in scores.items()} | {
            "lr": math.nan if self.lr is None else float(self.lr),
            "grad_norm": self.norms.item() / self.steps_tallied,
            "gradient_passes": self.stepper.evaluations / self.budget.steps_per_epoch,
        }
        self._reset_sums()
        return row

    def _reset_sums(self) -> None:
        self.tally, self.steps_tallied = Tally(self.world), 0
        self.norms = torch.zeros((), dtype=self.world.sum_dtype, device=self.world.device)

    def _batch(self, number: int) -> Batch:
        epoch, place = self.objective.place(number)
        if self.batches is None or place == 0:
            self.batches = None  # which frees its workers for the next pass
            seed = derive_seed(self.seed, "epoch", epoch + 1)
            self.batches = self.objective.training_pass(seed, place, self.resumed)
        return next(self.batches)

    def _refresh_statistics(self, evaluation: int) -> None:
        """Measure BatchNorm's running statistics again, at the weights that are evaluated."""
        objective = self.objective
        if not any(
            isinstance(m, nn.modules.batchnorm._BatchNorm) for m in objective.model.modules()
        ):
            return
        seed, carried = derive_seed(self.seed, "statistics", evaluation), dict[int, Any]()
        with aside(derive_seed(seed, "dropout", self.world.rank), self.world.device):
            batches = objective.train_split.batches(objective.batch_size, objective.shard, seed)
            again = itertools.cycle(itertools.islice(batches, STATISTICS_BATCHES))
            for batch in itertools.islice(again, STATISTICS_BATCHES):
                objective.sums(batch, carried)

    def state_dict(self) -> State:
        mine = {"sums": to_device(self.tally.sums, CPU)} | self.objective.mid_pass_state()
        return {
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler and self.scheduler.state_dict(),
            "average": self.average and self.average.state_dict(),
            "evaluations": self.stepper.evaluations,
            "widens": self.stepper.widening is not None,
            "tallied": [self.tally.targets, self.steps_tallied, self.norms.item()],
            "ranks": self.world.from_all(mine),
        }

    def load_state_dict(self, state: State) -> None:
        restore_optimizer(self.optimizer, state["optimizer"])
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state["scheduler"])
        if self.average:
            self.average.load_state_dict(state["average"])
        self.stepper.evaluations = state["evaluations"]
        if not state["widens"]:
            self.stepper.widening = None
        if state["ranks"]:
            targets, self.steps_tallied, norms = state["tallied"]
            self.resumed = state["ranks"][self.world.rank]
            self.tally.add(self.resumed["sums"], targets)
            self.norms.fill_(norms)


class WholeSetMethod:
    def __init__(self, objective: Objective, config: Config, seed: int) -> None:
        settings = config.optimizer
        assert isinstance(settings, CgConfig)
        self.objective, self.weight_decay = objective, settings.weight_decay
        self.max_passes = settings.max_passes or math.inf
        self.seed, self.budget = derive_seed(seed, "chunks"), Budget.of(config.trainer, 1)
        _switch_dropout_off(objective.model)
        self.optimizer: Any = optimizer_spec(config).build(objective.parameters, self.budget)
        self.stopwatch, self.start_loss = Stopwatch(objective.world.device), math.nan
        self.latest: Row = {}  # of the last evaluation
        self.settled: Row = {}  # of the last point that was accepted

    def step(self, number: int) -> str | None:
        rewind = self.objective.rewinder()

        def closure() -> float:
            self.stopwatch.stop()
            rewind()  # so that BatchNorm keeps the accepted trial's pass alone
            value = self.value()
            if not self.settled:
                self.settled, self.start_loss = self.latest, self.latest["train_loss"]
            self.stopwatch.start()
            return value

        iterations = self.optimizer.iterations
        self.stopwatch.start()
        self.optimizer.step(closure)
        self.stopwatch.stop()
        self.moved = self.optimizer.iterations > iterations
        if self.moved:
            self.settled = self.latest
        else:
            rewind()
        if self.optimizer.status != "running":
            return self.optimizer.status
        return "max_passes" if self.optimizer.evaluations >= self.max_passes else None

    def pause(self, evaluation: int) -> Row:
        return self.settled | {
            "lr": self.optimizer.param_groups[0]["step_length"] if self.moved else 0.0,
            "gradient_passes": self.optimizer.evaluations,
        }

    def value(self) -> float:
        """Return the mean loss plus weight decay, and leave its gradient in the weights."""
        objective, world = self.objective, self.objective.world
        split, tally = objective.train_split, Tally(world)
        objective.model.train()
        seed_all(self.seed, world.device)  # a model's own randomness must at least repeat
        for weight in objective.weights:
            weight.grad = torch.zeros_like(weight)
        # The same shuffle every time: BatchNorm needs mixed chunks, and the search fixed ones.
        for batch in split.batches(objective.batch_size, objective.shard, self.seed):
            interrupts.check()
            objective.carried = {}
            tally.add(objective.backward(batch, 1 / split.size), batch.targets)

        scores = objective.task.scores(tally.means())
        self.latest = {f"train_{name}": value for name, value in scores.items()}
        count = tally.totals().get(count_key("loss"), tally.targets)
        penalty, squared_norm = torch.zeros(2, dtype=world.sum_dtype, device=world.device)
        with torch.no_grad():
            for weight in objective.weights:
                assert weight.grad is not None
                weight.grad.copy_(world.add_up(weight.grad.contiguous()))
                if count != split.size:  # as with drawn windows, or a loss with its own count
                    weight.grad.mul_(split.size / count)
                if self.weight_decay:
                    weight.grad.add_(weight, alpha=self.weight_decay)
                    penalty += self.weight_decay / 2 * weight.square().sum(dtype=world.sum_dtype)
                squared_norm += weight.grad.square().sum()
        self.latest["grad_norm"] = squared_norm.sqrt().item()
        return self.latest["train_loss"] + penalty.item()

    def state_dict(self) -> State:
        return {"optimizer": self.optimizer.state_dict(), "settled": self.settled}

    def load_state_dict(self, state: State) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self.settled = state["settled"]


def _switch_dropout_off(model: nn.Module) -> None:
    """Stop dropout without leaving training mode, which BatchNorm and cuDNN's LSTM need."""
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
        elif isinstance(module, nn.RNNBase | nn.MultiheadAttention):
            module.dropout = 0.0
