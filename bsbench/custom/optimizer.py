"""Call a user's optimizer class or function with the arguments that its signature asks for."""

from functools import partial
from inspect import Parameter
from typing import Any

import torch
from torch import nn

from bsbench.config.schema import CustomOptimizer
from bsbench.custom.conventions import offer_process_group
from bsbench.custom.targets import (
    check_arguments,
    class_named,
    instantiated,
    load_target,
    named_parameters,
    takes_any_keyword,
)
from bsbench.errors import InputError
from bsbench.optim.combined import Combined

WRAPPED = ("optimizer", "base_optimizer", "inner_optimizer", "base")
MEMBERS = ("step", "param_groups", "state_dict", "load_state_dict")
RUN_LENGTH = ("total_steps", "num_steps", "max_steps", "num_iterations", "num_training_steps")


class Signature:
    """A signature holds the parameters of a user's optimizer, and the arguments given for them."""

    def __init__(self, settings: CustomOptimizer) -> None:
        self.settings, self.target = settings, load_target("optimizer._target_", settings.target)
        self.parameters = named_parameters(self.target)
        self.first = next(iter(self.parameters), "params")
        self.wraps = self.first in WRAPPED  # it takes an optimizer in place of the weights
        self.takes_groups = "group" in self.first  # and so may keep its settings in those alone
        self.arguments = {name: self._argument(name, v) for name, v in settings.arguments.items()}
        inner = next((self.arguments[name] for name in WRAPPED if name in self.arguments), None)
        self.inner = inner if callable(inner) else None
        needed = {name for name, each in self.parameters.items() if each.default is Parameter.empty}
        self.lengths = needed.intersection(RUN_LENGTH) - settings.arguments.keys()

    @property
    def accepted(self) -> dict[str, Parameter]:
        """Return the accepted parameters, including those a wrapper passes to its optimizer."""
        accepted, inner = self.parameters, self.inner
        if inner and (self.wraps or takes_any_keyword(self.target)):
            inners = named_parameters(inner.func if isinstance(inner, partial) else inner)
            fixed = getattr(inner, "keywords", {}).keys() - {"lr", "weight_decay"}
            return {name: each for name, each in inners.items() if name not in fixed} | accepted
        return accepted

    def _argument(self, name: str, value: Any) -> Any:
        key = f"optimizer.{name}"
        if name in WRAPPED and isinstance(value, dict) and "_target_" in value:
            return instantiated(key, value | {"_partial_": True})  # it cannot have weights yet
        is_text = name in self.parameters and self.parameters[name].annotation in (str, "str")
        if not is_text and (found := class_named(key, value)):
            return found
        if name == self.first and self.wraps:
            raise InputError(f"+{key} must name a class, such as torch.optim.AdamW.")
        is_plain_list = isinstance(value, list) and not any(isinstance(v, dict) for v in value)
        return tuple(value) if is_plain_list else value


class OptimizerCall(Signature):
    """A call builds a user's optimizer. Creating the call checks the names of its arguments."""

    def __init__(self, settings: CustomOptimizer) -> None:
        super().__init__(settings)
        parameters = self.parameters
        self.wants_weights = self.first != "model" or "params" in parameters
        self.wants_names = "named" in self.first
        if not self.wants_weights and settings.matrices_only:
            raise InputError(f"{settings.name} takes the model, so matrices_only cannot apply.")

        # Each setting goes to the class, to the optimizer that it wraps, or into its groups.
        self.for_inner, self.for_groups = dict[str, Any](), dict[str, Any]()
        given, self.arguments = self.arguments | self._rates(), {}
        for name, value in given.items():
            is_rate = name in ("lr", "weight_decay")
            if name not in parameters and self.wraps and (is_rate or name in self.accepted):
                self.for_inner[name] = value
            elif name not in self.accepted and (self.takes_groups or name == "lr"):
                self.for_groups[name] = value
            else:
                self.arguments[name] = value
        if "lr" in self.for_groups and takes_any_keyword(self.target):  # which may pass it on
            self.arguments["lr"] = self.for_groups["lr"]
        self.counts = self.lengths | ({settings.run_length} if settings.run_length else set())
        ours = {"model", "params", *self.lengths} | ({self.first} - {*WRAPPED})
        names = [*self.arguments, *self.counts - self.lengths]
        check_arguments("optimizer", self.target, names, ours & parameters.keys())

    def build(self, model: nn.Module, steps: int, weights: list[Any]) -> torch.optim.Optimizer:
        offer_process_group()
        arguments = {k: instantiated(f"optimizer.{k}", v) for k, v in self.arguments.items()}
        arguments |= dict.fromkeys(self.counts, steps)
        offered = {"model": model, "params": weights}
        arguments |= {name: offered[name] for name in offered if name in self.parameters}
        first = arguments.pop(self.first, weights)
        built = self.target(first(weights, **self.for_inner) if self.wraps else first, **arguments)
        if isinstance(built, torch.optim.Optimizer):
            return built
        parts = list(built) if isinstance(built, list | tuple) else [built]
        if not parts or not all(hasattr(part, name) for part in parts for name in MEMBERS):
            raise InputError(
                f"{self.settings.target} must make an optimizer, or a list of them. An optimizer "
                f"has {', '.join(MEMBERS)}."
            )
        return Combined(parts)

    def _rates(self) -> dict[str, float]:
        """Return the `lr` and `weight_decay` to set, where they apply."""
        settings, inner = self.settings, self.inner
        rates = {} if settings.lr is None else {"lr": settings.lr}
        # The recipe's zero must not replace a decay that the user gave the wrapped optimizer.
        has_own = isinstance(inner, partial) and "weight_decay" in inner.keywords
        if settings.weight_decay is None or (has_own and not settings.weight_decay):
            return rates
        if "weight_decay" in self.accepted or self.takes_groups:
            return rates | {"weight_decay": settings.weight_decay}
        if settings.weight_decay and not (self.wraps and inner is None):
            raise InputError(
                f"{settings.name} takes no weight_decay, and this run has "
                f"{settings.weight_decay:g}. Set optimizer.weight_decay=0, for the baselines too."
            )
        return rates
