"""An optimizer as its author would write it: Signum, by Bernstein et al. (2018).

To see its place among the stored rivals: bsbench compare optimizer=examples.signum.Signum
"""

from collections.abc import Iterable

import torch


class Signum(torch.optim.Optimizer):
    """Signum steps along the sign of the momentum. Its weight decay is decoupled."""

    def __init__(
        self, params: Iterable, lr: float = 1e-3, beta: float = 0.9, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "beta": beta, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
                mean.lerp_(weight.grad, 1 - group["beta"])
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(mean.sign(), alpha=group["lr"])
