"""An iteration of conjugate gradient on the whole training set, summed in chunks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from bsbench import interrupts
from bsbench.config.schema import CgConfig
from bsbench.models.lstm import forget_context
from bsbench.optim import ConjugateGradient
from bsbench.seeds import derive_seed
from bsbench.training.gradients import rewinder
from bsbench.training.network import Network, Tally


class FullBatchStepper:
    steps_per_epoch = 1

    def __init__(self, network: Network, config: CgConfig, seed: int) -> None:
        self.network, self.weight_decay = network, config.weight_decay
        self.seed = derive_seed(seed, "chunks")
        _switch_dropout_off(network.model)
        self.module = network.training_module(average_gradients=False)
        self.optimizer = ConjugateGradient(
            network.weights, config.name, config.c1, config.c2, config.descent_weight
        )
        self.latest: dict[str, float] = {}  # of the last evaluation
        self.settled: dict[str, float] = {}  # of the last point that was accepted

    @property
    def stop_reason(self) -> str | None:
        return None if self.optimizer.status == "running" else self.optimizer.status

    def run_epoch(self, epoch: int, on_step: Callable[[], None]) -> dict[str, float]:
        rewind = rewinder(self.network)

        def closure() -> float:
            rewind()  # so that BatchNorm keeps the accepted trial's pass alone
            value = self.objective()
            self.settled = self.settled or self.latest
            return value

        iterations = self.optimizer.iterations
        self.optimizer.step(closure)
        moved = self.optimizer.iterations > iterations
        if moved:
            self.settled = self.latest
        else:
            rewind()
        on_step()
        return self.settled | {
            "lr": self.optimizer.param_groups[0]["step_length"] if moved else 0.0,
            "gradient_passes": self.optimizer.evaluations,
        }

    def objective(self) -> float:
        """The mean loss plus weight decay. Its gradient is left in the weights."""
        network, world = self.network, self.network.world
        targets, tally = network.train_split.targets, Tally(network.data, world)
        network.model.train()
        torch.manual_seed(self.seed)  # a model's own randomness must at least repeat
        for weight in network.weights:
            weight.grad = torch.zeros_like(weight)
        # The same shuffle every time: BatchNorm needs mixed chunks, and the search fixed ones.
        for batch in network.train_split.batches(network.batch_size, world.shard, self.seed):
            interrupts.check()
            forget_context(network.model)
            loss, logits = network.score(self.module, batch)
            loss.backward(loss.new_full((), 1 / targets))
            tally.add(loss, logits.detach(), batch.targets)

        self.latest = tally.means("train", targets)
        penalty, squared_norm = torch.zeros(2, dtype=world.sum_dtype, device=world.device)
        with torch.no_grad():
            for weight in network.weights:
                assert weight.grad is not None
                weight.grad.copy_(world.add_up(weight.grad.contiguous()))
                if self.weight_decay:
                    weight.grad.add_(weight, alpha=self.weight_decay)
                    penalty += self.weight_decay / 2 * weight.square().sum(dtype=world.sum_dtype)
                squared_norm += weight.grad.square().sum()
        self.latest["grad_norm"] = squared_norm.sqrt().item()
        return self.latest["train_loss"] + penalty.item()

    def extra_columns(self) -> dict[str, float]:
        return {"restarts": self.optimizer.restarts}

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "settled": self.settled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self.settled = state["settled"]


def _switch_dropout_off(model: nn.Module) -> None:
    """Without leaving training mode, which BatchNorm and cuDNN's LSTM need."""
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
        elif isinstance(module, nn.RNNBase | nn.MultiheadAttention):
            module.dropout = 0.0
