"""What a step is: one batch for most optimizers, a line search on the whole set for CG."""

import itertools
import math
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from bsbench import interrupts
from bsbench.config.schema import CgConfig, Config
from bsbench.custom.targets import signature_of
from bsbench.errors import InputError
from bsbench.runs.folder import Row
from bsbench.seeds import CPU, aside, derive_seed, seed_all
from bsbench.tasks.base import Batch, Sums, Task, count_key
from bsbench.tasks.streaming import to_device
from bsbench.training import optimizer_spec
from bsbench.training.averaging import WeightAverage
from bsbench.training.bfloat16 import ProductsInFloat32, lacks_bfloat16
from bsbench.training.checkpoint import State, restore_optimizer
from bsbench.training.clocks import Stopwatch
from bsbench.training.objective import Objective
from bsbench.training.schedules import Budget, build_scheduler, is_schedule_free
from bsbench.training.tally import Tally
from bsbench.training.world import World

# Looking at a number makes the host wait for a GPU. On a CPU it is free, and done every step.
GPU_STEPS_BETWEEN_CHECKS = 50
STATISTICS_BATCHES = 50  # at BatchNorm's usual momentum, that leaves 0.5% of the old statistics
# Per key of a user's optimizer: the words in an error that call for it, and why.
FIRST_STEP_ADVICE = {
    "closure": (["closure"], "needs a closure"),
    "create_graph": (["does not require grad", "create_graph"], "differentiates the gradient"),
    "matrices_only": (["2d param", "2-d param", "2d matri"], "takes only matrices"),
}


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


def takes_closure(optimizer: torch.optim.Optimizer, settings: Any = None) -> bool:
    """Return whether its step insists on a closure, or its settings ask for one."""
    closure = signature_of(optimizer.step).parameters.get("closure")
    insists = closure is not None and closure.default is closure.empty
    return insists or getattr(settings, "closure", False)


class MinibatchMethod:
    def __init__(self, objective: Objective, config: Config, seed: int) -> None:
        self.objective, self.world, self.seed = objective, objective.world, seed
        steps_per_epoch = objective.train_split.batch_count(objective.batch_size)
        self.budget = Budget.of(config.trainer, steps_per_epoch)
        spec = optimizer_spec(config)
        self.optimizer = spec.build(objective.parameters, self.budget)
        self.scheduler = build_scheduler(config, self.optimizer, self.budget)
        self.stopwatch = Stopwatch(self.world.device)

        self.insists_on_closure = takes_closure(self.optimizer)
        self.takes_closure = takes_closure(self.optimizer, config.optimizer)
        self.settings = config.optimizer
        self.create_graph = getattr(config.optimizer, "create_graph", False)
        self.has_modes = is_schedule_free(self.optimizer)
        device = self.world.device
        self.check_every = 1 if device.type == "cpu" else GPU_STEPS_BETWEEN_CHECKS
        is_slow = spec.may_use_bfloat16 and lacks_bfloat16(device)
        self.widening = ProductsInFloat32() if is_slow else None

        decay = config.trainer.ema
        self.average = WeightAverage(objective.model, decay) if decay else None

        self.start_loss, self.evaluations = math.nan, 0
        self.batches: Iterator[Batch] | None = None
        self.resumed: State = {}  # what this rank had in the middle of an epoch
        self._reset_sums()

    def step(self, number: int) -> str | None:
        if self.average:
            self.average.take_out()
        if self.has_modes:
            self.optimizer.train()  # type: ignore[attr-defined]
        batch = self._batch(number)
        self.lr = self.optimizer.param_groups[0].get("lr")
        sums, norm = self._step_with_closure(batch) if self.takes_closure else self._step(batch)
        if self.scheduler is not None:
            self.scheduler.step()
        if self.average:
            self.average.update()

        self.tally.add(sums, batch.targets)
        self.norms.add_(norm)
        self.steps_tallied += 1
        if number == 0:
            self.start_loss = self.tally.means()["loss"]
            if self.widening and not self.widening.was_needed:
                self.widening = None  # it slows every other operation a little
        # Every rank has the same gradient, so all of them stop on the same step.
        if (number + 1) % self.check_every == 0 and not math.isfinite(self.norms.item()):
            return "diverged"
        return None

    def pause(self, evaluation: int) -> Row:
        if self.has_modes:
            self.optimizer.eval()  # type: ignore[attr-defined]
            self._refresh_statistics(evaluation)
        if self.average:
            self.average.put_in()
        scores = self.objective.task.scores(self.tally.means())
        row = {f"train_{name}": value for name, value in scores.items()} | {
            "lr": math.nan if self.lr is None else float(self.lr),
            "grad_norm": self.norms.item() / self.steps_tallied,
            "gradient_passes": self.evaluations / self.budget.steps_per_epoch,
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

    def _gradient(self, batch: Batch) -> tuple[Sums, Tensor]:
        self.evaluations += 1
        return self.objective.gradient(batch, self.create_graph)

    def _step(self, batch: Batch) -> tuple[Sums, Tensor]:
        measured = self._gradient(batch)
        self.stopwatch.start()
        try:
            with self.widening or nullcontext():
                self.optimizer.step()
        except Exception as error:
            if measured[1].isfinite():  # otherwise it has diverged, which the caller will see
                raise self._with_advice(error) from error.__cause__
        self.stopwatch.stop()
        return measured

    def _with_advice(self, error: Exception) -> Exception:
        """Turn an error in the first step into advice, for needs that a signature does not tell."""
        text = f"{type(error).__name__} {error}".lower()
        for key, (signs, need) in FIRST_STEP_ADVICE.items():
            is_unset = getattr(self.settings, key, None) is False
            if self.evaluations == 1 and is_unset and any(sign in text for sign in signs):
                return InputError(f"{self.settings.name} {need}. Add optimizer.{key}=true.")
        return error

    def _step_with_closure(self, batch: Batch) -> tuple[Sums, Tensor]:
        """Return what was measured before the weights moved."""
        rewind, measured = self.objective.rewinder(), []
        ahead: list[tuple[Tensor, Tensor, Tensor | None]] = []  # weights, copies and gradients

        def evaluate() -> None:
            rewind()
            with torch.enable_grad():
                measured.append(self._gradient(batch))

        def closure() -> Any:
            nonlocal ahead
            self.stopwatch.stop()
            # At the same weights it is the same gradient, which must not be paid for twice.
            if ahead and all(torch.equal(weight, old) for weight, old, _ in ahead):
                for weight, _, gradient in ahead:
                    weight.grad = gradient
            else:
                evaluate()
            ahead = []
            loss = self.objective.mean_loss(measured[-1][0], batch)
            self.stopwatch.start()
            return loss

        if not self.insists_on_closure:  # such an optimizer may count on a gradient being there
            evaluate()
            ahead = [
                (
                    weight,
                    weight.detach().clone(),
                    None if weight.grad is None else weight.grad.clone(),
                )
                for weight in self.objective.weights
            ]
        self.stopwatch.start()
        self.optimizer.step(closure)
        self.stopwatch.stop()
        return measured[0]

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
            "evaluations": self.evaluations,
            "widens": self.widening is not None,
            "tallied": [self.tally.targets, self.steps_tallied, self.norms.item()],
            "ranks": self.world.from_all(mine),
        }

    def load_state_dict(self, state: State) -> None:
        restore_optimizer(self.optimizer, state["optimizer"])
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state["scheduler"])
        if self.average:
            self.average.load_state_dict(state["average"])
        self.evaluations = state["evaluations"]
        self.widening = self.widening if state["widens"] else None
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
