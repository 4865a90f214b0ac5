"""The β of d = −g + β · d_previous. A new rule is one function here and its line in `RULES`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot as dot


class LastStep(NamedTuple):
    """The step from w_{k−1} to w_k. Vectors are [problem, weight] and numbers are [problem]."""

    gradient: Tensor  # g_k
    previous_gradient: Tensor  # g_{k−1}
    direction: Tensor  # d_{k−1}
    length: Tensor  # η_{k−1}
    fall: Tensor  # E_{k−1} − E_k
    descent_weight: float  # MPR+'s C


def polak_ribiere(step: LastStep) -> Tensor:
    g, previous = step.gradient, step.previous_gradient
    return dot(g, g - previous) / dot(previous, previous)


def polak_ribiere_plus(step: LastStep) -> Tensor:
    """Gilbert and Nocedal."""
    return polak_ribiere(step).clamp(min=0)


def modified_polak_ribiere_plus(step: LastStep) -> Tensor:
    """Livieris and Pintelas: Yuan's descent form of PR, on Li, Tang and Wei's secant vector."""
    g, previous = step.gradient, step.previous_gradient
    s = step.length[:, None] * step.direction
    theta = 2 * step.fall + dot(g + previous, s)
    y = torch.addcmul(g - previous, (theta.clamp(min=0) / dot(s, s))[:, None], s)
    scale = dot(previous, previous)  # divided by twice, since its square can underflow
    b = dot(g, y) / scale
    descent = step.descent_weight * (dot(y, y) / scale) * (dot(g, step.direction) / scale)
    return b - torch.minimum(b, descent)


RULES: dict[str, Callable[[LastStep], Tensor]] = {
    "pr": polak_ribiere,
    "pr+": polak_ribiere_plus,
    "mpr+": modified_polak_ribiere_plus,
}
