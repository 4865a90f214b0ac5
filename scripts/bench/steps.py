"""One optimizer step on ResNet-34's 21 million weights."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from bsbench.models.resnet import resnet34
from bsbench.optim import Bsadam

from .timing import Comparison, Work, interleave

STEPS = 10


def step_rows(device: str) -> Iterator[Comparison]:
    bsadam = partial(Bsadam, min_lr=0.01, max_lr=0.5, total_steps=10_000)
    optimizers: list[Callable[..., torch.optim.Optimizer]] = [
        bsadam,
        torch.optim.Adam,
        partial(bsadam, fused=True),
        partial(torch.optim.Adam, fused=True),
        partial(bsadam, total_steps=1),  # in phase 3 from the start
        torch.optim.SGD,
    ]
    contenders = [partial(_stepping, build, device) for build in optimizers]
    plain, adam, fused, fused_adam, third, sgd = interleave(contenders, rounds=15)
    yield Comparison("Bsadam step", "Adam", plain, adam)
    yield Comparison("Bsadam step, fused", "Adam, fused", fused, fused_adam)
    yield Comparison("Bsadam step, phase 3", "SGD", third, sgd)


def _stepping(build: Callable[..., torch.optim.Optimizer], device: str) -> Work:
    weights = list(resnet34(3, 10).to(device).parameters())
    for weight in weights:
        weight.grad = 0.01 * torch.randn_like(weight)
    optimizer = build(weights)

    def work() -> int:
        for _ in range(STEPS):
            optimizer.step()
        return STEPS

    return work
