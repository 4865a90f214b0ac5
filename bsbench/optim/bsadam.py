"""Bsadam is Adam with each element's rate held between scheduled bounds."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from bsbench.optim import bsadam_update
from bsbench.optim.bound_schedule import RAMPS, Bounds, bounds_at
from bsbench.optim.bsadam_fused import update_fused

Group = dict[str, Any]
PERCENTILES = (5, 25, 50, 75, 95)


class Bsadam(Optimizer):
    """Bsadam is the optimizer of "A Bounded Scheduling Method for Adaptive Gradient Methods".

    At step k, with gradient g (plus `weight_decay` · w)::

        m = β1·m + (1 − β1)·g          v = β2·v + (1 − β2)·g²
        rate = clip(lr · sqrt(1 − β2^k) / (1 − β1^k) / (sqrt(v) + ε), lower, upper)
        w = w − rate · m

    For the first two fifths of the epochs, `lower` rises from `min_lr` to `max_lr`. For the next
    two, `lower` is `min_lr` and `upper` falls to it. From then on the step is plain SGD at
    `min_lr`. The optimizer counts its own steps, and a torch scheduler changes `lr` alone.
    Unlike in `torch.optim.Adam`, ε enters before the bias correction. Weight decay is our addition.

    Args:
        min_lr, max_lr: The bounds; `range_test` finds them.
        total_steps: How many times `step` will be called.
        steps_per_epoch: The bounds hold for this many steps at a time.
        schedule: How they move: "linear", "exponential" or "trigonometric".
        fused: Make the step one pass over memory, with `torch.compile`.

    Example:
        >>> w = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        >>> optimizer = Bsadam([w], min_lr=0.01, max_lr=0.5, total_steps=200)
        >>> for _ in range(200):
        ...     optimizer.zero_grad()
        ...     w.square().sum().backward()
        ...     _ = optimizer.step()
        >>> bool(w.abs().max() < 0.01)
        True
    """

    rate_sample_size = 50_000  # `diagnostics` takes its quantiles from about this many elements

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        *,
        min_lr: float,
        max_lr: float,
        total_steps: int,
        steps_per_epoch: int = 1,
        schedule: str = "linear",
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        fused: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "min_lr": min_lr,
            "max_lr": max_lr,
            "total_steps": total_steps,
            "steps_per_epoch": steps_per_epoch,
            "schedule": schedule,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "fused": fused,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        """Add a parameter group, which joins the schedule at the current step."""
        _check_settings(self.defaults | param_group)
        steps_taken = self.param_groups[0]["steps_taken"] if self.param_groups else 0
        super().add_param_group({"steps_taken": steps_taken} | param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if any(weight.grad.is_sparse or weight.is_complex() for weight in weights):
                raise RuntimeError("Bsadam supports neither sparse gradients nor complex weights")
            bounds = _bounds(group, group["steps_taken"])
            if bounds.phase < 3:
                self._adaptive_step(group, weights, bounds)
            elif weights:
                gradients = [weight.grad for weight in weights]
                bsadam_update.update_uniformly(
                    weights, gradients, bounds.lower, group["weight_decay"]
                )
            group["steps_taken"] += 1
        return loss

    def _adaptive_step(self, group: Group, weights: list[Any], bounds: Bounds) -> None:
        alike = defaultdict(list)
        for weight in weights:
            state = self.state[weight]
            if not state:
                state["step"] = 0
                state["exp_avg"] = torch.zeros_like(weight)
                state["exp_avg_sq"] = torch.zeros_like(weight)
            state["step"] += 1
            alike[weight.device, weight.dtype, state["step"]].append(weight)

        for (device, _, step), members in alike.items():
            tensors = bsadam_update.Tensors(
                members,
                [weight.grad for weight in members],
                [self.state[weight]["exp_avg"] for weight in members],
                [self.state[weight]["exp_avg_sq"] for weight in members],
            )
            if group["fused"]:
                update = update_fused
            elif device.type == "cpu":
                update = bsadam_update.update_one_by_one
            else:
                update = bsadam_update.update_foreach
            update(tensors, _coefficients(group, step, bounds))

    def last_bounds(self) -> Bounds:
        """Return the first group's phase and bounds at the latest step."""
        group = self.param_groups[0]
        return _bounds(group, max(group["steps_taken"] - 1, 0))

    def unclipped_rates(self) -> Iterator[Tensor]:
        """Yield each parameter's per-element rates at the latest adaptive step, before clipping."""
        for group in self.param_groups:
            for weight in group["params"]:
                if state := self.state.get(weight):
                    denominator = state["exp_avg_sq"].sqrt().add_(group["eps"])
                    yield denominator.reciprocal_().mul_(_step_size(group, state["step"]))

    def diagnostics(self) -> dict[str, float]:
        """Return the latest bounds, the share of elements clipped at each, and rate quantiles."""
        phase, lower, upper = self.last_bounds()
        below, above, sample = 1.0, 0.0, np.array([lower])
        if phase < 3 and any(self.state.values()):
            below, above, sample = self._measure_rates(lower, upper)
        quantiles = np.quantile(sample.clip(lower, upper), np.divide(PERCENTILES, 100))
        return {
            "phase": phase,
            "lower_bound": lower,
            "upper_bound": upper,
            "clipped_lower": below,
            "clipped_upper": above,
            **{f"rate_q{p:02}": q for p, q in zip(PERCENTILES, quantiles.tolist(), strict=True)},
        }

    def _measure_rates(self, lower: float, upper: float) -> tuple[float, float, np.ndarray]:
        elements = sum(state["exp_avg"].numel() for state in self.state.values() if state)
        generator = torch.Generator().manual_seed(0)  # separate, so measuring changes no run
        counts, samples = [], []
        for rates in map(torch.flatten, self.unclipped_rates()):
            counts.append(torch.stack([(rates < lower).sum(), (rates > upper).sum()]))
            if elements > self.rate_sample_size:
                size = round(len(rates) * self.rate_sample_size / elements)
                picks = torch.randint(len(rates), (size,), generator=generator)
                rates = rates.index_select(0, picks.to(rates.device))  # mps has no `take`
            samples.append(rates)
        below, above = torch.stack(counts).sum(0).tolist()
        return below / elements, above / elements, torch.cat(samples).cpu().double().numpy()


def _bounds(group: Group, step: int) -> Bounds:
    keys = ("min_lr", "max_lr", "total_steps", "steps_per_epoch", "schedule")
    return bounds_at(step, **{key: group[key] for key in keys})


def _step_size(group: Group, step: int) -> float:
    beta1, beta2 = group["betas"]
    return float(group["lr"]) * math.sqrt(1 - beta2**step) / (1 - beta1**step)


def _coefficients(group: Group, step: int, bounds: Bounds) -> bsadam_update.Coefficients:
    size = _step_size(group, step)
    if size <= bounds.lower * group["eps"]:
        # Every element is at the lower bound, as in a warm-up from lr = 0. Avoid 0 / 0.
        size, least, most = bounds.lower, 1.0, 1.0
    else:
        least, most = size / bounds.upper, size / bounds.lower
    beta1, beta2 = group["betas"]
    return bsadam_update.Coefficients(
        group["weight_decay"], beta1, beta2, group["eps"], size, least, most
    )


def _check_settings(group: Group) -> None:
    def require(key: str, holds: bool, rule: str) -> None:
        if not holds:
            raise ValueError(f"{key} must be {rule}, got {group[key]!r}")

    for key in ("lr", "eps", "weight_decay"):
        require(key, 0 <= group[key] < math.inf, "finite and at least 0")
    for key in ("min_lr", "max_lr"):
        require(key, 0 < group[key] < math.inf, "finite and above 0")
    require("min_lr", group["min_lr"] <= group["max_lr"], f"at most max_lr ({group['max_lr']})")
    for key in ("total_steps", "steps_per_epoch"):
        require(key, group[key] >= 1 and group[key] % 1 == 0, "a whole number above 0")
    require("schedule", group["schedule"] in RAMPS, f"one of {', '.join(RAMPS)}")
    betas = group["betas"]
    require("betas", len(betas) == 2 and all(0 <= b < 1 for b in betas), "two numbers in [0, 1)")
