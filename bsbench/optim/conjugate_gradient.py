"""This module wraps nonlinear conjugate gradient as a torch optimizer."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from bsbench.optim.beta_rules import RULES
from bsbench.optim.descent import STATIONARY_NORM, Descent, Method, iterate, steepest
from bsbench.optim.vectors import norm

Status = Literal["running", "goal_met", "stationary", "max_iterations", "line_search_failed"]
Closure = Callable[[], Any]


class ConjugateGradient(Optimizer):
    """This optimizer is Polak-Ribière conjugate gradient with a strong Wolfe line search.

    With d = −g at first, an iteration is::

        w = w + η·d          d = −g + β·d

    `bsbench.optim.beta_rules` has the βs. "mpr+" is from Livieris and Pintelas, "An Advanced
    Conjugate Gradient Training Algorithm Based on a Modified Secant Equation"; its formula and
    the constants are reconstructed. Where "pr" or "pr+" points uphill, d restarts at −g.

    The closure must be one deterministic function of the weights: the whole training set, with
    no dropout. Its last value and gradient are reused, so call `reset` if the function changes.

    Args:
        rule: "pr", "pr+" or "mpr+".
        c1, c2: The Wolfe conditions' constants.
        descent_weight: MPR+'s C. It ensures gᵀd ≤ −(1 − 1/(4C))·‖g‖².
        error_goal, tolerance, max_iterations: `status` leaves "running" at this loss, this
            gradient norm or this count. From then on `step` changes nothing.

    Example:
        >>> w = torch.nn.Parameter(torch.tensor([-1.2, 1.0], dtype=torch.float64))
        >>> optimizer = ConjugateGradient([w], error_goal=1e-12)
        >>> def closure():
        ...     optimizer.zero_grad()
        ...     loss = (1 - w[0]) ** 2 + 100 * (w[1] - w[0] ** 2) ** 2
        ...     loss.backward()
        ...     return loss
        >>> while optimizer.status == "running":
        ...     _ = optimizer.step(closure)
        >>> optimizer.status, w.round(decimals=4).tolist()
        ('goal_met', [1.0, 1.0])
    """

    def __init__(
        self,
        params: ParamsT,
        rule: str = "mpr+",
        c1: float = 1e-4,
        c2: float = 0.5,
        descent_weight: float = 1.0,
        *,
        error_goal: float | None = None,
        tolerance: float = STATIONARY_NORM,
        max_iterations: int | None = None,
    ) -> None:
        defaults = {
            **Method(rule, c1, c2, descent_weight)._asdict(),
            "error_goal": error_goal,
            "tolerance": tolerance,
            "max_iterations": max_iterations,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("ConjugateGradient takes one parameter group: all share one search")
        _check_settings(self.defaults | param_group)
        # These live in the group, as torch would cast them if they were a parameter's state.
        counts = {"iterations": 0, "evaluations": 0, "restarts": 0}
        super().add_param_group(param_group | counts | {"status": "running", "step_length": 0.0})

    @property
    def status(self) -> Status:
        return self.param_groups[0]["status"]

    @property
    def iterations(self) -> int:
        return self.param_groups[0]["iterations"]

    @property
    def evaluations(self) -> int:
        """Return how many times the closure has been called."""
        return self.param_groups[0]["evaluations"]

    @property
    def restarts(self) -> int:
        return self.param_groups[0]["restarts"]

    def diagnostics(self) -> dict[str, float]:
        return {"restarts": self.restarts}

    def reset(self) -> None:
        """Forget the last point, so that the next step evaluates afresh and goes along −g."""
        self.state.clear()
        self.param_groups[0]["status"] = "running"

    @torch.no_grad()
    def step(self, closure: Closure) -> Tensor:  # type: ignore[override]
        """Run one iteration and, like torch's optimizers, return the loss from before it."""
        group = self.param_groups[0]
        weights = _flatten(group["params"])
        old = self._recall()
        if old is None or not torch.equal(weights, old.weights):  # changed since the last step
            old = steepest(weights, *self._evaluate(closure, weights))
            self._settle(old)
        if self.status == "running":
            method = Method(*(group[key] for key in Method._fields))
            try:
                with np.errstate(all="ignore"):
                    new, step, _, restarted = iterate(self._evaluate, closure, old, method)
            except BaseException:
                self._set_weights(old.weights)  # never leave a trial point in the model
                raise
            if math.isnan(step):
                self._return_to(old)
                group["status"] = "line_search_failed"
            else:
                group["iterations"] += 1
                group["restarts"] += int(restarted)
                group["step_length"] = float(step)
                self._settle(new)
        return torch.tensor(old.value, dtype=weights.dtype, device=weights.device)

    def _evaluate(self, closure: Closure, weights: Tensor) -> tuple[float, Tensor]:
        group = self.param_groups[0]
        self._set_weights(weights)
        with torch.enable_grad():
            loss = closure()
        group["evaluations"] += 1
        gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in group["params"]]
        return float(loss), _flatten(gradients)

    def _settle(self, descent: Descent) -> None:
        """Remember a point, and see whether the run ends there."""
        group = self.param_groups[0]
        state = descent._replace(distance=float(descent.distance))._asdict()
        self.state[group["params"][0]] = state
        value, length = descent.value, norm(descent.gradient)
        goal, limit = group["error_goal"], group["max_iterations"]
        endings = {
            "line_search_failed": not math.isfinite(value + length),
            "goal_met": goal is not None and value <= goal,
            "stationary": length <= group["tolerance"],
            "max_iterations": limit is not None and self.iterations >= limit,
        }
        group["status"] = next((name for name, holds in endings.items() if holds), "running")

    def _recall(self) -> Descent | None:
        weights = self.param_groups[0]["params"]
        if not (state := self.state.get(weights[0])):
            return None
        return Descent(*state.values())

    def _pieces(self, flat: Tensor) -> list[tuple[Tensor, Tensor]]:
        weights = self.param_groups[0]["params"]
        pieces = flat.split([weight.numel() for weight in weights])
        return [(w, piece.view(w.shape)) for w, piece in zip(weights, pieces, strict=True)]

    def _set_weights(self, flat: Tensor) -> None:
        for weight, piece in self._pieces(flat):
            weight.copy_(piece)

    def _return_to(self, descent: Descent) -> None:
        self._set_weights(descent.weights)
        for weight, piece in self._pieces(descent.gradient):
            if weight.grad is not None:
                weight.grad.copy_(piece)


def _flatten(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.to_dense().reshape(-1) for tensor in tensors])


def _check_settings(group: dict[str, Any]) -> None:
    if group["rule"] not in RULES:
        raise ValueError(f"rule must be one of {', '.join(RULES)}, got {group['rule']!r}")
    if not 0 < group["c1"] < group["c2"] < 1:
        raise ValueError(f"need 0 < c1 < c2 < 1, got c1={group['c1']!r} and c2={group['c2']!r}")
    if not 0.25 < group["descent_weight"] < math.inf:
        raise ValueError(f"descent_weight must be above 0.25, got {group['descent_weight']!r}")
