"""Each rule gives the β of d = −g + β · d_previous. To add one, list its function in `RULES`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from bsbench.optim.vectors import Vector, along, dot


class LastStep(NamedTuple):
    """These values describe the step from w_{k−1} to w_k."""

    gradient: Vector  # g_k
    previous_gradient: Vector  # g_{k−1}
    direction: Vector  # d_{k−1}
    length: float  # η_{k−1}
    fall: float  # E_{k−1} − E_k
    descent_weight: float  # MPR+'s C


def polak_ribiere(step: LastStep) -> Any:
    g, previous = step.gradient, step.previous_gradient
    return dot(g, g - previous) / dot(previous, previous)


def polak_ribiere_plus(step: LastStep) -> Any:
    """Return Polak and Ribière's β clipped at zero, after Gilbert and Nocedal."""
    return max(polak_ribiere(step), 0.0)


def modified_polak_ribiere_plus(step: LastStep) -> Any:
    """Return Livieris and Pintelas's β: Yuan's descent PR on Li, Tang and Wei's secant vector."""
    g, previous = step.gradient, step.previous_gradient
    s = step.length * step.direction
    theta = 2 * step.fall + dot(g + previous, s)
    y = along(g - previous, max(theta, 0.0) / dot(s, s), s)
    scale = dot(previous, previous)  # divided by twice, since its square can underflow
    b = dot(g, y) / scale
    descent = step.descent_weight * (dot(y, y) / scale) * (dot(g, step.direction) / scale)
    return b - min(descent, b)


RULES: dict[str, Callable[[LastStep], Any]] = {
    "pr": polak_ribiere,
    "pr+": polak_ribiere_plus,
    "mpr+": modified_polak_ribiere_plus,
}
