"""Set up a user's optimizer through its parameter groups, where its arguments do not reach."""

from typing import Any

from torch.optim import Optimizer

from bsbench.config.schema import CustomOptimizer
from bsbench.errors import InputError
from bsbench.optim.combined import MatrixSplit, auxiliary_groups
from bsbench.training.parameters import Parameters, decay_groups
from bsbench.training.schedules import has_rate


def marked_groups(parameters: Parameters, settings: CustomOptimizer) -> list[dict[str, Any]]:
    """Return the groups that Muon's authors ask for, which mark the hidden matrices."""
    hidden, rest = parameters.hidden_and_rest()
    others = decay_groups(rest, settings)
    if others and not isinstance(others[0], dict):
        others = [{"params": others}]
    return [{"params": hidden, "use_muon": True}, *(g | {"use_muon": False} for g in others)]


def with_names(optimizer: Optimizer, parameters: Parameters) -> Optimizer:
    """Put the weights' names where torch keeps them. Passing them in would break some classes."""
    names = {id(weight): name for name, weight in parameters.named}
    if isinstance(optimizer, MatrixSplit):
        names |= {id(matrix): names[id(weight)] for weight, matrix in optimizer.pairs}
    for group in optimizer.param_groups:
        if all(id(weight) in names for weight in group["params"]):
            group.setdefault("param_names", [names[id(weight)] for weight in group["params"]])
    return optimizer


def apply_settings(optimizer: Optimizer, settings: CustomOptimizer, values: dict[str, Any]) -> None:
    """Put `values` into the groups that have them, and then the settings that bsbench adds."""
    groups, name = optimizer.param_groups, settings.name
    for key, value in values.items():
        if key == "lr":
            _scale_rates(optimizer, value, name)
        elif holders := [group for group in groups if key in group]:
            for group in holders:
                group[key] = value
        elif value:
            raise InputError(f"{name} takes no optimizer.{key}, and none of its groups has one.")

    if ratio := settings.auxiliary_lr_ratio:
        if not (auxiliary := auxiliary_groups(optimizer)):
            raise InputError(f"{name} has no auxiliary Adam for optimizer.auxiliary_lr_ratio.")
        rate = next(g["lr"] for g in groups if not any(g is each for each in auxiliary))
        for group in auxiliary:
            group["lr"] = ratio * rate

    for group in groups if settings.decay_on == "matrices" else ():
        is_matrix = {weight.ndim > 1 for weight in group["params"]}
        if group.get("weight_decay") and is_matrix == {True, False}:
            raise InputError(
                f"{name} makes its own groups, and decides what decays. Set optimizer.decay_on=all."
            )
        if group.get("weight_decay") and is_matrix == {False}:
            group["weight_decay"] = 0.0


def _scale_rates(optimizer: Optimizer, rate: float, name: str) -> None:
    """Give the first group a rate, and keep the ratios that its authors chose for the others."""
    groups = optimizer.param_groups
    if not has_rate(optimizer) or not (first := float(groups[0]["lr"])):
        raise InputError(f"{name} takes no optimizer.lr, and its groups have no rate to set.")
    if first != rate:
        for group in groups:
            group["lr"] = group["lr"] / first * rate
