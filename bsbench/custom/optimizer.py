"""Call a user's optimizer class or function with the arguments that its signature asks for."""

from functools import partial
from inspect import Parameter
from typing import Any

import torch
from torch import nn

from bsbench.config.schema import CustomOptimizer
from bsbench.custom.targets import (
    check_arguments,
    class_named,
    instantiated,
    load_target,
    named_parameters,
    takes_any_keyword,
)
from bsbench.errors import InputError

WRAPPED = ("optimizer", "base_optimizer", "inner_optimizer")
RUN_LENGTH = ("total_steps", "num_steps", "max_steps", "num_iterations", "num_training_steps")


class Signature:
    """A signature holds the parameters of a user's optimizer, and the arguments given for them."""

    def __init__(self, settings: CustomOptimizer) -> None:
        self.settings, self.target = settings, load_target("optimizer._target_", settings.target)
        self.parameters = named_parameters(self.target)
        self.first = next(iter(self.parameters), "params")
        self.wraps = self.first in WRAPPED  # it takes an optimizer in place of the weights
        self.arguments = {name: self._argument(name, v) for name, v in settings.arguments.items()}
        inner = next((self.arguments[name] for name in WRAPPED if name in self.arguments), None)
        self.inner = inner if callable(inner) else None

    @property
    def accepted(self) -> dict[str, Parameter]:
        """Return the accepted parameters, including those a wrapper passes to its optimizer."""
        accepted, inner = {} if self.wraps else self.parameters, self.inner
        if inner and (self.wraps or takes_any_keyword(self.target)):
            return named_parameters(inner.func if isinstance(inner, partial) else inner) | accepted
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
        needed = {name for name, each in parameters.items() if each.default is Parameter.empty}
        self.lengths = needed.intersection(RUN_LENGTH) - settings.arguments.keys()
        self.rates = self._rates()
        if not self.wants_weights and settings.matrices_only:
            raise InputError(f"{settings.name} takes the model, so matrices_only cannot apply.")
        if not self.wants_weights and settings.decay_on != "all" and settings.weight_decay != 0:
            raise InputError(f"{settings.name} takes the model, so it decides what decays.")
        ours = {"model", "params", *self.lengths} | ({self.first} - {*WRAPPED})
        given = [*self.arguments, *([] if self.wraps else self.rates)]
        check_arguments("optimizer", self.target, given, ours & parameters.keys())

    def build(self, model: nn.Module, steps: int, weights: list[Any]) -> torch.optim.Optimizer:
        arguments = {k: instantiated(f"optimizer.{k}", v) for k, v in self.arguments.items()}
        arguments |= dict.fromkeys(self.lengths, steps)
        offered = {"model": model, "params": weights}
        arguments |= {name: offered[name] for name in offered if name in self.parameters}
        if self.wraps:
            first = arguments.pop(self.first)(weights, **self.rates)
        else:
            first, arguments = arguments.pop(self.first, weights), arguments | self.rates
        optimizer = self.target(first, **arguments)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(f"{self.settings.target} is not a torch.optim.Optimizer.")
        return optimizer

    def _rates(self) -> dict[str, float]:
        """Return the `lr` and `weight_decay` arguments to pass, where they apply."""
        settings, inner = self.settings, self.inner
        rates = {} if settings.lr is None else {"lr": settings.lr}
        # The recipe's zero must not replace a decay that the user gave the wrapped optimizer.
        has_own = isinstance(inner, partial) and "weight_decay" in inner.keywords
        if settings.weight_decay is None or (has_own and not settings.weight_decay):
            return rates
        if "weight_decay" in self.accepted:
            return rates | {"weight_decay": settings.weight_decay}
        if settings.weight_decay and not (self.wraps and inner is None):
            raise InputError(
                f"{settings.name} takes no weight_decay, and this run has "
                f"{settings.weight_decay:g}. Set optimizer.weight_decay=0, for the baselines too."
            )
        return rates
