"""Train a block of networks an epoch at a time, and drop each network's row when it stops."""

import math
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bsbench.config.schema import CgConfig, Config, UciData
from bsbench.data.folds import Fold
from bsbench.optim import Bsadam
from bsbench.optim.descent import STATIONARY_NORM
from bsbench.runs.folder import Row
from bsbench.study import compiled_descent as cg
from bsbench.study import kernel
from bsbench.study.block import Block, Rows
from bsbench.study.block_metrics import BlockMetrics
from bsbench.study.compiled_descent import Descents
from bsbench.study.curve import Curve, Results
from bsbench.training import optimizer_spec
from bsbench.training.checkpoint import State, restore_optimizer
from bsbench.training.loop import diagnostics, endings, state_bytes
from bsbench.training.schedules import Budget, build_scheduler

RATE_SAMPLE_SIZE = 2000  # epochs are short here, and there are thousands of them


def block_training(config: Config, folds: Sequence[Fold], saved: State) -> BlockTraining:
    """Return a block's trainer, to use in inference mode. Folds must have equal batch counts."""
    if isinstance(config.optimizer, CgConfig):
        return LineSearches(config, folds, saved)
    if isinstance(config.dataset, UciData) and config.trainer.batch_size is None:
        return WholeSetSteps(config, folds, saved)
    return MinibatchSteps(config, folds, saved)


class BlockTraining(ABC):
    """This base class trains a block, from the start or from a saved `state()`."""

    shuffles = False
    weights: Tensor  # of the networks that are still training

    def __init__(self, config: Config, folds: Sequence[Fold], saved: State) -> None:
        self.config, self.block = config, Block(config, folds, self.shuffles)
        self.weights = self.block.first_weights()
        self.metrics = BlockMetrics(self.block.columns, self.weights)
        if saved:
            self.metrics.load_state_dict(saved["ledger"])
            self.weights = saved["weights"].clone()
        self.networks = self.metrics.running()
        self.block.score("test", self.networks[:0], self.weights)  # an untimed kernel warm-up
        self._set_up(saved.get("method"))

    @property
    def has_ended(self) -> bool:
        return not len(self.networks) or self.metrics.has_diverged

    def epoch(self) -> None:
        metrics, networks = self.metrics, self.networks
        metrics.start_clock()
        step_means, of_method = self._train(len(metrics.epochs) + 1)
        for split in self.block.packed:
            if split != "train" or self.shuffles:
                metrics.set_scores(split, networks, self.block.score(split, networks, self.weights))
        metrics.log_epoch(len(networks), step_means, self.block.seconds)
        self.block.seconds = 0.0

        is_last = len(metrics.epochs) == self.config.trainer.epochs
        if is_last:  # no later loss would reveal weights that the last step made infinite
            of_method["diverged"] = ~self.weights.isfinite().all(1).numpy()
        ended = endings(
            metrics.errors[networks],
            metrics.gradient_norms[networks],
            metrics.start_errors[networks],
            self.config.trainer.error_goal,
            of_method,
            is_last,
        )
        staying = metrics.stop_networks(networks, self.weights, ended)
        if len(staying) < len(networks):
            self.networks = networks[staying]
            self._keep(staying)

    def state(self) -> State:
        """Return a copy of the state, which another thread may save while training goes on."""
        state = {"weights": self.weights.detach(), "method": self._method_state()}
        return deepcopy(state) | {"ledger": self.metrics.state_dict()}

    def results(self) -> Results:
        metrics, folds = self.metrics, self.block.folds
        first = [network for network, fold in enumerate(folds) if fold.simulation == 0]
        models = [self.block.state_dict(n, metrics.final_weights[n]) for n in first]
        curve = Curve(len(folds), metrics.curve_sums())
        return Results(metrics.rows(folds), curve, models, metrics.optimizer_bytes)

    @abstractmethod
    def _set_up(self, saved: State | None) -> None: ...

    @abstractmethod
    def _train(self, epoch: int) -> tuple[Row, dict[str, Any]]:
        """Train one epoch. Return its log columns, and the optimizer's own reasons to stop."""

    @abstractmethod
    def _keep(self, rows: Rows) -> None: ...

    @abstractmethod
    def _method_state(self) -> State: ...


class LineSearches(BlockTraining):
    def _set_up(self, saved: State | None) -> None:
        settings = self.config.optimizer
        assert isinstance(settings, CgConfig)
        self.method = settings.name, (settings.c1, settings.c2, settings.descent_weight)
        self.decay, weights = float(settings.weight_decay), self.weights.numpy()
        numbers = np.zeros((len(weights), cg.ACCURACY + 1))
        self.descents = Descents(weights, np.empty_like(weights), np.empty_like(weights), numbers)
        self._call(self.networks[:0], is_first=True)  # an untimed kernel warm-up
        if saved:
            self.descents = Descents(weights, *(part.numpy().copy() for part in saved["descents"]))
            return
        self.metrics.start_clock()
        self._iterate(is_first=True)
        self.metrics.start_errors[:] = self.metrics.errors
        self.metrics.optimizer_bytes = 3 * self.weights[0].nbytes

    def _call(self, networks: Rows, is_first: bool) -> None:
        network, data = self.block.network, self.block.packed["train"]
        cg.iterate_all(network, data, networks, self.descents, *self.method, self.decay, is_first)

    def _iterate(self, is_first: bool) -> NDArray:
        networks, numbers = self.networks, self.descents.numbers
        self._call(networks, is_first)
        self.block.seconds = math.nan  # one call does both the gradients and the search
        self.metrics.add_evaluations(networks, numbers[:, cg.EVALUATIONS])
        scores = self.block.with_metric(networks, numbers[:, cg.LOSS :].copy())
        self.metrics.set_scores("train", networks, scores)
        return numbers

    def _train(self, epoch: int) -> tuple[Row, dict[str, Any]]:
        metrics, networks, numbers = self.metrics, self.networks, self._iterate(is_first=False)
        steps, norms = numbers[:, cg.STEP], numbers[:, cg.NORM]
        moved = np.isfinite(steps)
        metrics.gradient_norms[networks] = norms
        metrics.iterations[networks] += moved
        metrics.restarts[networks] += numbers[:, cg.DID_RESTART] * moved
        of_method = {"stationary": norms <= STATIONARY_NORM, "line_search_failed": ~moved}
        return {"step": epoch, "lr": steps[moved].sum() / len(networks)}, of_method

    def _keep(self, rows: Rows) -> None:
        self.descents = Descents(*(field[rows] for field in self.descents))
        self.weights = torch.from_numpy(self.descents.weights)

    def _method_state(self) -> State:
        return {"descents": [torch.from_numpy(field) for field in self.descents[1:]]}


class Steps(BlockTraining):
    """One first-order optimizer serves all the networks, since it works element by element."""

    def _set_up(self, saved: State | None) -> None:
        config = self.config
        self.budget = Budget.of(config.trainer, batch_count(config, self.block.folds[0]))
        self.optimizer = optimizer_spec(config).build_on([self.weights], self.budget)
        self.scheduler = build_scheduler(config, self.optimizer, self.budget)
        if isinstance(self.optimizer, Bsadam):
            self.optimizer.rate_sample_size = RATE_SAMPLE_SIZE
        self.weights.grad = torch.zeros_like(self.weights)
        if saved:
            restore_optimizer(self.optimizer, saved["optimizer"])
            self.weights.grad.copy_(saved["gradients"])
            if self.scheduler is not None:
                self.scheduler.load_state_dict(saved["scheduler"])

    def _step(self) -> None:
        self.lr = self.optimizer.param_groups[0]["lr"]
        self.optimizer.step()
        if self.scheduler is not None:
            self.scheduler.step()

    def _columns(self, epoch: int) -> Row:
        if epoch == 1:
            self.metrics.optimizer_bytes = state_bytes(self.optimizer) // len(self.networks)
        self.metrics.iterations[self.networks] += 1
        row = {"step": epoch * self.budget.steps_per_epoch, "lr": self.lr}
        return row | diagnostics(self.optimizer, taken={})

    def _keep(self, rows: Rows) -> None:
        weights, state = self.weights, self.optimizer.state[self.weights]
        for name, value in state.items():
            if isinstance(value, Tensor) and value.shape == weights.shape:
                state[name] = value[rows]
        assert weights.grad is not None
        gradients, weights.grad = weights.grad[rows], None
        weights.data, weights.grad = weights[rows], gradients

    def _method_state(self) -> State:
        return {
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler and self.scheduler.state_dict(),
            "gradients": self.weights.grad,
        }


class WholeSetSteps(Steps):
    """Each epoch is one full-batch step. One evaluation checks the goal and gives the gradient."""

    def _train(self, epoch: int) -> tuple[Row, dict[str, Any]]:
        metrics = self.metrics
        if epoch == 1:
            self._evaluate()
            metrics.start_errors[:] = metrics.errors
        norms = torch.linalg.vector_norm(self.weights.grad, dim=1)
        metrics.gradient_norms[self.networks] = norms.numpy()
        self._step()
        self._evaluate()
        return self._columns(epoch), {}

    def _evaluate(self) -> None:
        scores, self.weights.grad = self.block.evaluate(self.networks, self.weights)
        self.metrics.set_scores("train", self.networks, scores)
        self.metrics.add_evaluations(self.networks, 1)


class MinibatchSteps(Steps):
    shuffles = True

    def _train(self, epoch: int) -> tuple[Row, dict[str, Any]]:
        block, metrics, networks = self.block, self.metrics, self.networks
        assert block.plain is not None and self.weights.grad is not None
        counts, steps = block.plain.counts[networks], self.budget.steps_per_epoch
        size = min(self.config.trainer.batch_size or sys.maxsize, block.plain.targets.shape[1])
        orders, tallies = block.orders(networks, size, epoch), np.zeros((len(networks), 3))
        arrays = self.weights.numpy(), self.weights.grad.numpy(), tallies
        batch = partial(kernel.batches, block.network, block.plain, orders, size)
        if epoch == 1:
            batch(0, networks[:0], *arrays)  # an untimed kernel warm-up
            metrics.start_clock()
        for step in range(steps):
            started = time.perf_counter()
            batch(step * size, networks, *arrays)
            block.seconds += time.perf_counter() - started
            if epoch == 1 and step == 0:
                metrics.start_errors[:] = tallies[:, 0] / np.minimum(counts, size)
            self._step()
        means = block.with_metric(networks, tallies[:, :2] / counts[:, None])
        metrics.set_scores("train", networks, means)
        metrics.gradient_norms[networks] = tallies[:, 2] / steps
        # Checking the error goal costs one more pass, as it does for the full-batch methods.
        metrics.add_evaluations(networks, 1 + (epoch == 1 and bool(self.config.trainer.error_goal)))
        return self._columns(epoch), {}


def batch_count(config: Config, fold: Fold) -> int:
    rows = len(fold.rows["train"])
    size = None if isinstance(config.optimizer, CgConfig) else config.trainer.batch_size
    return math.ceil(rows / (size or rows))
