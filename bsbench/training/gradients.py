"""The gradient of one batch."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bsbench.data.batches import Batch
from bsbench.models.lstm import LanguageModel, forget_context
from bsbench.seeds import derive_seed
from bsbench.training.network import Network


class Gradients:
    """Computes the gradient of a batch's mean loss, whatever the number of ranks."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.module = network.training_module(average_gradients=True)

    def batches(self, seed: int) -> Iterator[Batch]:
        """Start a training pass."""
        network = self.network
        network.model.train()
        forget_context(network.model)
        torch.manual_seed(derive_seed(seed, "dropout", network.world.rank))
        return network.train_split.batches(network.batch_size, network.world.shard, seed)

    def compute(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Returns this rank's summed loss and logits, and the gradient's norm before clipping."""
        network = self.network
        for weight in network.weights:
            weight.grad = None
        loss, logits = network.score(self.module, batch)
        # DDP averages over ranks. Undoing that weights uneven shares of a batch exactly.
        loss.backward(loss.new_full((), network.world.size / batch.size))
        gradients = [weight.grad for weight in network.weights if weight.grad is not None]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        if network.trainer.clip_norm is not None:
            torch.nn.utils.clip_grads_with_norm_(network.weights, network.trainer.clip_norm, norm)
        return loss.detach(), logits.detach(), norm


def rewinder(network: Network) -> Callable[[], None]:
    """Undoes what a forward pass changes, so that a closure can evaluate one batch many times."""
    model, device = network.model, network.world.device
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    context = model.state if isinstance(model, LanguageModel) else None
    generators: Any = torch if device.type == "cpu" else torch.get_device_module(device)
    random_state = generators.get_rng_state()

    def rewind() -> None:
        for buffer, saved in buffers:
            buffer.copy_(saved)
        if isinstance(model, LanguageModel):
            model.state = context
        generators.set_rng_state(random_state)

    return rewind
