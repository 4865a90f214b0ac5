"""Build a user's model, task or schedule from its settings."""

import math
from numbers import Real
from typing import Any

from torch import Tensor, nn

from bsbench.config.schema import Config, CustomModel, CustomOptimizer, CustomSchedule, CustomTask
from bsbench.custom.optimizer import OptimizerCall
from bsbench.custom.targets import (
    Target,
    check_arguments,
    instantiated,
    load_target,
    named_parameters,
)
from bsbench.errors import InputError


def check_custom(config: Config) -> None:
    """Check the names and arguments of a user's code, before any data is read."""
    if isinstance(config.optimizer, CustomOptimizer):
        OptimizerCall(config.optimizer)
    if isinstance(config.model, CustomModel):
        _model_call(config.model, (1,), 1)
    if isinstance(schedule := config.scheduler, CustomSchedule):
        target = load_target("scheduler._target_", schedule.target)
        check_arguments("scheduler", target, schedule.arguments, list(named_parameters(target))[:1])
        custom_factor(schedule, 0.0)


def custom_factor(schedule: CustomSchedule, done: float) -> float:
    """Return the factor of the rate that a user's schedule gives after a share of the run."""
    factor = load_target("scheduler._target_", schedule.target)(done, **schedule.arguments)
    if not (isinstance(factor, Real | Tensor) and 0 <= float(factor) < math.inf):
        raise InputError(
            f"{schedule.target}({done:g}) gives {factor!r}. A schedule takes the share of the run "
            "that is done, and returns a factor of the rate that is 0 or more."
        )
    return float(factor)


def custom_task(config: CustomTask) -> Any:
    target = load_target("task._target_", config.target)
    check_arguments("task", target, config.arguments, ours=[])
    task = target(**instantiated("task", config.arguments))
    for method in "datasets", "model", "loss":
        if not callable(getattr(task, method, None)):
            raise InputError(
                f"{config.target} has no {method} method. A task needs datasets(), model() and "
                "loss(model, batch)."
            )
    return task


def custom_model(config: CustomModel, input_shape: tuple[int, ...], classes: int) -> nn.Module:
    target, arguments = _model_call(config, input_shape, classes)
    model = target(**instantiated("model", arguments))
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
