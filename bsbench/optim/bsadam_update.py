"""Compute a Bsadam step, in one form for a CPU and another for a GPU.

The paper's update, with a = η · sqrt(1 − β2^k) / (1 − β1^k), is

    w −= clip(a / (sqrt(v) + ε), lower, upper) · m

Clipping the denominator instead is the same and needs no more operations than Adam:

    w −= a · m / clip(sqrt(v) + ε, a / upper, a / lower)
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

PIECE_ELEMENTS = 1 << 17


class Tensors(NamedTuple):
    """These parallel lists have an entry per parameter, all of one device, dtype and step count."""

    weights: list[Tensor]
    gradients: list[Tensor]
    means: list[Tensor]  # m
    squares: list[Tensor]  # v


class Coefficients(NamedTuple):
    weight_decay: float
    beta1: float
    beta2: float
    eps: float
    step_size: float  # a
    least_denominator: float
    most_denominator: float


def update_one_by_one(tensors: Tensors, c: Coefficients) -> None:
    """Update the weights on a CPU, in pieces that stay in the cache through all operations."""
    for weight, gradient, mean, square in _pieces(tensors):
        if c.weight_decay:
            gradient = gradient.add(weight, alpha=c.weight_decay)
        mean.lerp_(gradient, 1 - c.beta1)
        square.mul_(c.beta2).addcmul_(gradient, gradient, value=1 - c.beta2)
        denominator = square.sqrt().add_(c.eps).clamp_(c.least_denominator, c.most_denominator)
        weight.addcdiv_(mean, denominator, value=-c.step_size)


def _pieces(tensors: Tensors) -> Iterator[tuple[Tensor, ...]]:
    for members in zip(*tensors, strict=True):
        weight = members[0]
        if weight.numel() <= 2 * PIECE_ELEMENTS:
            yield members
        else:
            rows = max(PIECE_ELEMENTS * len(weight) // weight.numel(), 1)
            yield from zip(*(member.split(rows) for member in members), strict=True)


def update_foreach(tensors: Tensors, c: Coefficients) -> None:
    """Update all weights at once, since on a GPU a launch per tensor costs more than the maths."""
    weights, gradients, means, squares = tensors
    if c.weight_decay:
        gradients = list(torch._foreach_add(gradients, weights, alpha=c.weight_decay))
    torch._foreach_lerp_(means, gradients, 1 - c.beta1)
    torch._foreach_mul_(squares, c.beta2)
    torch._foreach_addcmul_(squares, gradients, gradients, value=1 - c.beta2)
    denominators = torch._foreach_sqrt(squares)
    torch._foreach_add_(denominators, c.eps)
    torch._foreach_clamp_min_(denominators, c.least_denominator)
    torch._foreach_clamp_max_(denominators, c.most_denominator)
    torch._foreach_addcdiv_(weights, means, denominators, value=-c.step_size)


def update_uniformly(
    weights: list[Tensor], gradients: list[Tensor], rate: float, weight_decay: float
) -> None:
    """Take a plain SGD step, as Bsadam does in phase 3."""
    if weight_decay:
        torch._foreach_mul_(weights, 1 - rate * weight_decay)
    torch._foreach_add_(weights, gradients, alpha=-rate)
