"""An epoch of a first-order optimizer: one step per batch."""

import inspect
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bsbench.config.schema import Config
from bsbench.data.batches import Batch
from bsbench.seeds import derive_seed
from bsbench.training.gradients import Gradients, rewinder
from bsbench.training.network import Network, Tally
from bsbench.training.optimizers import build_optimizer, build_scheduler
from bsbench.training.rate_statistics import rate_statistics

# Looking at a number makes the host wait for a GPU. On a CPU it is free, and done every step.
GPU_STEPS_BETWEEN_CHECKS = 50
STATISTICS_BATCHES = 50  # at BatchNorm's usual momentum, that leaves 0.5% of the old statistics


class MinibatchStepper:
    stop_reason = None  # it never ends before the last epoch

    def __init__(self, network: Network, config: Config, seed: int) -> None:
        self.network, self.seed = network, seed
        self.gradients = Gradients(network)
        self.steps_per_epoch = network.train_split.batch_count(network.batch_size)
        self.optimizer = build_optimizer(config, list(network.weights), self.steps_per_epoch)
        self.scheduler = build_scheduler(config, self.optimizer, self.steps_per_epoch)
        self.evaluations = 0
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        self.insists_on_closure = closure is not None and closure.default is closure.empty
        self.takes_closure = self.insists_on_closure or getattr(config.optimizer, "closure", False)
        # Schedule-free optimizers train at one point and are evaluated at another.
        self.has_modes = all(hasattr(self.optimizer, mode) for mode in ("train", "eval"))

    def run_epoch(self, epoch: int, on_step: Callable[[], None]) -> dict[str, float]:
        network, world = self.network, self.network.world
        tally = Tally(network.data, world)
        norms = torch.zeros((), dtype=world.sum_dtype, device=world.device)
        check_every = 1 if world.device.type == "cpu" else GPU_STEPS_BETWEEN_CHECKS

        if self.has_modes:
            self.optimizer.train()  # type: ignore[attr-defined]
        batches = self.gradients.batches(derive_seed(self.seed, "epoch", epoch))
        for step, batch in enumerate(batches, start=1):
            lr = self.optimizer.param_groups[0].get("lr")
            loss, logits, norm = self._step(batch)
            tally.add(loss, logits, batch.targets)
            norms.add_(norm)
            if self.scheduler is not None:
                self.scheduler.step()
            on_step()
            # Every rank has the same gradient, so all of them stop on the same step.
            if step % check_every == 0 and not math.isfinite(norms.item()):
                break
        if self.has_modes:
            self.optimizer.eval()  # type: ignore[attr-defined]
            self._refresh_statistics(epoch)

        return tally.means("train", network.train_split.targets) | {
            "lr": math.nan if lr is None else float(lr),
            "grad_norm": norms.item() / self.steps_per_epoch,
            "gradient_passes": self.evaluations / self.steps_per_epoch,
        }

    def _step(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Returns what `Gradients.compute` gave before the weights moved."""
        if not self.takes_closure:
            first = self.gradients.compute(batch)
            self.optimizer.step()
            self.evaluations += 1
            return first

        rewind, results = rewinder(self.network), []

        def closure() -> Any:
            rewind()
            with torch.enable_grad():
                results.append(self.gradients.compute(batch))
            self.evaluations += 1
            # The whole batch's loss, so that all ranks take the same decisions.
            return self.network.world.add_up(results[-1][0].clone()) / batch.size

        if not self.insists_on_closure:
            closure()  # such an optimizer may count on a gradient being there
        self.optimizer.step(closure)
        return results[0]

    @torch.no_grad()
    def _refresh_statistics(self, epoch: int) -> None:
        """BatchNorm's running statistics belong to the weights that were trained at."""
        network = self.network
        if any(
            isinstance(m, torch.nn.modules.batchnorm._BatchNorm) for m in network.model.modules()
        ):
            batches = self.gradients.batches(derive_seed(self.seed, "statistics", epoch))
            again = itertools.cycle(itertools.islice(batches, STATISTICS_BATCHES))
            for batch in itertools.islice(again, STATISTICS_BATCHES):
                network.score(network.model, batch)

    def extra_columns(self) -> dict[str, float]:
        return rate_statistics(self.optimizer)

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler and self.scheduler.state_dict(),
            "evaluations": self.evaluations,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state["scheduler"])
        self.evaluations = state["evaluations"]
