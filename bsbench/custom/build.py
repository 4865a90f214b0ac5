"""Building a user's optimizer, model or task."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from bsbench.config.schema import Config, CustomModel, CustomOptimizer, CustomTask
from bsbench.custom.targets import Target, check_arguments, load_target, named_parameters
from bsbench.errors import InputError


def check_custom(config: Config) -> None:
    """Wrong names and arguments, before any data is read."""
    if isinstance(config.optimizer, CustomOptimizer):
        _optimizer_call(config.optimizer)
    if isinstance(config.model, CustomModel):
        _model_call(config.model, (1,), 1)


def custom_task(config: CustomTask) -> Any:
    target = load_target("task._target_", config.target)
    check_arguments("task", target, config.arguments, ours=[])
    task = target(**config.arguments)
    for method in "datasets", "model", "loss":
        if not callable(getattr(task, method, None)):
            raise InputError(
                f"{config.target} has no {method} method. A task needs datasets(), model() and "
                "loss(model, batch)."
            )
    return task


def custom_optimizer(config: CustomOptimizer, weights: list[Tensor]) -> torch.optim.Optimizer:
    target, arguments = _optimizer_call(config)
    optimizer = target(weights, **arguments)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"optimizer._target_={config.target} is not a torch.optim.Optimizer.")
    return optimizer


def _optimizer_call(config: CustomOptimizer) -> tuple[Target, dict[str, Any]]:
    target = load_target("optimizer._target_", config.target)
    parameters = named_parameters(target)
    arguments = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in config.arguments.items()
    }
    if config.lr is not None:
        arguments["lr"] = config.lr
    if config.weight_decay is not None and "weight_decay" in parameters:
        arguments["weight_decay"] = config.weight_decay
    elif config.weight_decay:
        raise InputError(
            f"{config.name} takes no weight_decay, and this run has {config.weight_decay:g}. "
            "Set optimizer.weight_decay=0, for the baselines too."
        )
    check_arguments("optimizer", target, arguments, ours=list(parameters)[:1])
    return target, arguments


def custom_model(config: CustomModel, input_shape: tuple[int, ...], classes: int) -> nn.Module:
    target, arguments = _model_call(config, input_shape, classes)
    model = target(**arguments)
    if not isinstance(model, nn.Module):
        raise InputError(f"model._target_={config.target} does not make a torch.nn.Module.")
    return model


def _model_call(
    config: CustomModel, input_shape: tuple[int, ...], classes: int
) -> tuple[Target, dict[str, Any]]:
    target = load_target("model._target_", config.target)
    offered: dict[str, Any] = {
        **dict.fromkeys(["num_classes", "n_classes", "classes", "vocab_size"], classes),
        **dict.fromkeys(["in_channels", "in_chans"], input_shape[0] if input_shape else 1),
        "in_features": math.prod(input_shape),
        "input_shape": input_shape,
    }
    asked = {name: offered[name] for name in named_parameters(target) if name in offered}
    check_arguments("model", target, config.arguments, ours=asked.keys() - config.arguments.keys())
    return target, asked | config.arguments
