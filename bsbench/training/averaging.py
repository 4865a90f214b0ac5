"""Keep an exponential moving average of a model's weights, to be evaluated in their place."""

import torch
from torch import Tensor, nn

from bsbench.training.checkpoint import State


class WeightAverage:
    """This averages weights and buffers as torch's `AveragedModel` does, with no second model.

    The first update is a copy, so the average owes nothing to the initial weights.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        self.tensors = trained + [each for each in model.buffers() if each.is_floating_point()]
        self.decay = decay
        self.average: list[Tensor] = []
        self.set_aside: list[Tensor] = []  # the trained weights, while the average is in the model

    @torch.no_grad()
    def update(self) -> None:
        # Half precision could not hold a small change.
        current = [each.to(torch.promote_types(each.dtype, torch.float32)) for each in self.tensors]
        if self.average:
            torch._foreach_lerp_(self.average, current, 1 - self.decay)
        else:
            self.average = [each.detach().clone() for each in current]

    @torch.no_grad()
    def put_in(self) -> None:
        self.set_aside = [each.detach().clone() for each in self.tensors]
        torch._foreach_copy_(self.tensors, self.average)

    @torch.no_grad()
    def take_out(self) -> None:
        if self.set_aside:
            torch._foreach_copy_(self.tensors, self.set_aside)
            self.set_aside = []

    def state_dict(self) -> State:
        return {"average": self.average, "set_aside": self.set_aside}

    def load_state_dict(self, state: State) -> None:
        self.average, self.set_aside = (
            [each.to(self.tensors[0].device) for each in state[key]]
            for key in ("average", "set_aside")
        )
