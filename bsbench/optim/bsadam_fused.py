"""Take a Bsadam step as one compiled pass over each large tensor."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from bsbench.optim.bsadam_update import Coefficients, Tensors, update_foreach

MIN_ELEMENTS = 1 << 14  # below this, calling a compiled function costs more than it saves


def update_fused(tensors: Tensors, c: Coefficients) -> None:
    first = tensors.weights[0]
    # As a tensor, the coefficients can change at every step without a recompilation.
    values = [*c, 1 - c.beta1, 1 - c.beta2]
    dtype = torch.promote_types(first.dtype, torch.float32)
    numbers = torch.tensor(values, dtype=dtype).to(first.device, non_blocking=first.is_cuda)
    rest = []
    for members in zip(*tensors, strict=True):
        weight, _, mean, _ = members
        # The state was made dense, so equal strides mean that all four are.
        if weight.numel() >= MIN_ELEMENTS and all(t.stride() == mean.stride() for t in members):
            # Flat and detached, so that one kernel serves every shape and memory format.
            _kernel()(*(t.as_strided((t.numel(),), (1,)).detach() for t in members), numbers)
        else:
            rest.append(members)
    if rest:
        update_foreach(Tensors(*map(list, zip(*rest, strict=True))), c)


@cache  # importing the compiler takes seconds, so wait until somebody wants it
def _kernel() -> Callable[..., None]:
    return torch.compile(_update, dynamic=True, fullgraph=True)


def _update(weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, c: Tensor) -> None:
    decay, _, beta2, eps, step_size, least, most, share1, share2 = (c[i] for i in range(9))
    gradient = gradient + decay * weight
    mean.add_(share1 * (gradient - mean))
    square.mul_(beta2).add_(share2 * gradient * gradient)
    weight.sub_(step_size * mean / (square.sqrt() + eps).clamp(least, most))
