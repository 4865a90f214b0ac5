"""Finds out whether an optimizer adds its weight decay to the gradient, by trying it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bsbench.config.schema import Config, Definition
from bsbench.custom import notebook
from bsbench.custom.conventions import parts_with_modes, takes_closure
from bsbench.progress import quietly
from bsbench.seeds import aside
from bsbench.training import optimizer_spec
from bsbench.training.parameters import Parameters
from bsbench.training.schedules import Budget

DECAY, STEPS = 0.5, 3


def adds_decay_to_gradient(config: Config, definitions: dict[str, Definition]) -> bool:
    """Return whether its decay does what we get by adding that to the gradient ourselves."""
    notebook.defined.update(definitions)
    theirs, ours, without = (_moves(config, *each) for each in [(DECAY, 0), (0, DECAY), (0, 0)])
    return bool((theirs - ours).norm() < 1e-3 * (ours - without).norm())


def _moves(config: Config, own_decay: float, added_decay: float) -> Tensor:
    """Return the weights of a small network after a few steps on a fixed loss."""
    changes = {"weight_decay": float(own_decay), "decay_on": "all"}
    spec = optimizer_spec(config.replace(optimizer=config.optimizer.replace(**changes)))
    with aside(0), quietly():
        model = nn.Sequential(
            nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)
        )
        forward = partial(model, torch.randn(16, 8))
        optimizer = spec.build(Parameters(model, forward), Budget(100, 100, 1, None))

        def closure() -> Tensor:
            model.zero_grad()
            with torch.enable_grad():
                squares = sum(weight.square().sum() for weight in model.parameters())
                loss = forward().square().sum() / 16 + added_decay / 2 * squares
                loss.backward(create_graph=getattr(spec.settings, "create_graph", False))
            return loss

        step: Any = optimizer.step
        if takes_closure(optimizer, spec.settings):
            step = partial(step, closure)
        for part in parts_with_modes(optimizer):
            part.train()
        for _ in range(STEPS):
            closure()
            step()
    return nn.utils.parameters_to_vector(model.parameters()).detach()
