"""Sort a model's weights into those that decay and those that are hidden matrices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bsbench.errors import InputError

NOT_MATRICES = nn.Embedding | nn.EmbeddingBag | nn.LayerNorm | nn.RMSNorm


@dataclass(frozen=True)
class Parameters:
    model: nn.Module
    run_once: Callable[[], object]  # a forward pass that leaves no trace

    @property
    def named(self) -> list[tuple[str, Tensor]]:
        return [(name, w) for name, w in self.model.named_parameters() if w.requires_grad]

    @property
    def weights(self) -> list[Tensor]:
        return [weight for _, weight in self.named]

    def hidden_and_rest(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return the hidden matrices, and the rest, such as embeddings and the output layer."""
        matrices, others = set[int](), {id(self._output_weight())}
        for module in self.model.modules():
            for name, weight in module.named_parameters(recurse=False):
                is_matrix = weight.ndim > 1 and "weight" in name
                (matrices if is_matrix and not isinstance(module, NOT_MATRICES) else others).add(
                    id(weight)
                )
        hidden = matrices - others
        if not any(id(weight) in hidden for weight in self.weights):
            raise InputError("This optimizer is for hidden matrices, and the model has none.")
        return (
            [weight for weight in self.weights if id(weight) in hidden],
            [weight for weight in self.weights if id(weight) not in hidden],
        )

    def _output_weight(self) -> Tensor | None:
        """Return the last matrix that a forward pass uses, wherever it was declared."""
        matrices = {id(weight) for weight in self.model.parameters() if weight.ndim > 1}
        last = None

        class Watch(TorchFunctionMode):
            def __torch_function__(
                self, call: Any, _: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                nonlocal last
                result = call(*args, **kwargs or {})
                if isinstance(result, Tensor):  # and not just a look at its shape
                    given = [*args, *(kwargs or {}).values()]
                    last = next((item for item in given if id(item) in matrices), last)
                return result

        with torch.no_grad(), Watch():
            self.run_once()
        return last


def decay_groups(weights: Sequence[Any], settings: Any) -> list[Any]:
    """Return the weights, or named weights, grouped for an optimizer as `decay_on` asks."""
    if getattr(settings, "decay_on", "all") == "all" or settings.weight_decay == 0:
        return list(weights)
    is_matrix = [(item[1] if isinstance(item, tuple) else item).ndim > 1 for item in weights]
    groups: list[dict[str, Any]] = [
        {"params": [w for w, decays in zip(weights, is_matrix, strict=True) if decays]},
        {
            "params": [w for w, decays in zip(weights, is_matrix, strict=True) if not decays],
            "weight_decay": 0.0,
        },
    ]
    return [group for group in groups if group["params"]]
