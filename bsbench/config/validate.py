"""From a composed config to a checked `Config`, with one line for whatever is wrong."""

import os
import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import platformdirs
from pydantic import ValidationError

from bsbench.config.roles import flatten
from bsbench.config.schema import (
    BsadamConfig,
    CgConfig,
    Command,
    Config,
    Custom,
    ImageData,
    Rules,
    TableData,
    TextData,
)
from bsbench.errors import InputError, suggest

TAGGED_GROUPS = ("dataset", "model", "optimizer", "scheduler")
BOUND_RATIO = 30  # the range test's own, which cannot be imported without torch


def validate(settings: dict[str, Any], command: Command) -> Config:
    settings = settings | {"data_dir": settings["data_dir"] or default_data_dir()}
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        raise InputError(_explain(error.errors()[0], settings)) from None
    _check_combination(config)
    return _with_absolute_paths(_without_unused(_with_both_bounds(config), command))


def validate_rules(values: dict[str, Any]) -> Rules:
    if isinstance(values.get("name"), int):  # as in compare.name=2
        values = values | {"name": str(values["name"])}
    try:
        return Rules.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        known = {"compare": Rules().model_dump()}
        raise InputError(_explain(first | {"loc": ("compare", *first["loc"])}, known)) from None


def default_data_dir() -> Path:
    return Path(os.getenv("BSBENCH_DATA") or platformdirs.user_cache_path("bsbench"))


def unknown_key(key: str, settings: Mapping[str, Any]) -> str:
    known = [k for k in flatten(settings) if k != key and not k.startswith((f"{key}.", "recipe."))]
    group, _, leaf = key.rpartition(".")
    section = settings.get(group)
    if key == "dataset._target_":
        return "A data set of your own is part of a task: task=mine.MyTask. See docs/own-task.md."
    if isinstance(section, Mapping) and "_target_" in section:
        return f"To give your class that argument, add a plus: +{key}=VALUE"
    if elsewhere := [k for k in known if k.rpartition(".")[2] == leaf]:
        return f"Unknown key {key}. Did you mean {' or '.join(elsewhere)}?"
    if isinstance(section, Mapping):
        owner = f" for {group}={section['name']}" if "name" in section else ""
        siblings = [name for name in section if name not in (leaf, "name")]
        advice = suggest(leaf, siblings, prefix=f"{group}.") if siblings else "It has no settings."
        return f"Unknown key {key}{owner}. {advice}"
    return f"Unknown key {key}. {suggest(key, known if group else settings.keys() - {key})}"


def _explain(error: Mapping[str, Any], settings: dict[str, Any]) -> str:
    location = list(error["loc"])
    if len(location) > 1 and location[0] in TAGGED_GROUPS:
        del location[1 : 3 if location[1] == "ours" else 2]  # pydantic's tags for the option
    key = ".".join(part for part in location[:2] if isinstance(part, str))
    value = "null" if error["input"] is None else error["input"]
    match error["type"]:
        case "extra_forbidden":
            return unknown_key(key, settings)
        case "value_error":
            return f"{error['ctx']['error']}."
        case "missing":
            return f"{key} is not set."
        case "literal_error":
            choices = re.findall(r"'(.*?)'", error["ctx"]["expected"])
            return f"{key}={value} is not valid. {suggest(str(value), choices)}"
        case "union_tag_invalid" | "union_tag_not_found":
            return f"Choose an option with {key}=NAME, or a class with {key}=custom and a _target_."
        case "string_pattern_mismatch" if key == "compare.name":
            return f"{key}={value} must be at most 40 letters, digits, _, + and -."
        case "path_type":
            return f"{key}={value} is not read as a path; write it as {key}=./{value}"
    return f"{key}={value} is not valid: {error['msg'].replace('Input should', 'it must')}."


def _check_combination(config: Config) -> None:
    dataset, trainer = config.dataset, config.trainer
    of_task = {config.task is not None, dataset.name == "task", config.model.name == "task"}
    if len(of_task) > 1:
        raise InputError("A task brings its own data and model. Name a task, or those, not both.")
    if not isinstance(config.model, Custom) and config.model.name not in dataset.models:
        raise InputError(
            f"model={config.model.name} cannot be trained on dataset={dataset.name}. "
            f"Choose from {', '.join(dataset.models)}."
        )
    if not (trainer.epochs or trainer.steps):
        raise InputError("A run needs a budget. Set trainer.epochs or trainer.steps.")
    if trainer.tensorboard and not find_spec("tensorboard"):
        raise InputError("trainer.tensorboard=true needs: pip install tensorboard")
    if getattr(config.optimizer, "create_graph", False) and (
        trainer.compile or trainer.devices != 1
    ):
        raise InputError("optimizer.create_graph needs one device, and no trainer.compile.")
    if config.simulations > 1 and not config.is_study:
        raise InputError(f"simulations={config.simulations} is for cross-validated tables.")
    if isinstance(dataset, TableData):
        if trainer.precision not in ("auto", "fp32") or trainer.compile:
            raise InputError("trainer.precision and trainer.compile do not apply to tables.")
    elif trainer.batch_size is None or trainer.error_goal:
        setting = "trainer.error_goal" if trainer.error_goal else "trainer.batch_size=null"
        raise InputError(f"{setting} is for tables, not dataset={dataset.name}.")


def _with_both_bounds(config: Config) -> Config:
    """One bound settles the other, so a sweep over it needs no range test."""
    optimizer = config.optimizer
    if not isinstance(optimizer, BsadamConfig):
        return config
    if optimizer.max_lr and not optimizer.min_lr:
        optimizer = optimizer.replace(min_lr=float(f"{optimizer.max_lr / BOUND_RATIO:.3g}"))
    elif optimizer.min_lr and not optimizer.max_lr:
        optimizer = optimizer.replace(max_lr=float(f"{optimizer.min_lr * BOUND_RATIO:.3g}"))
    return config.replace(optimizer=optimizer)


def _without_unused(config: Config, command: Command) -> Config:
    """Blank what this run ignores, so that one sweep can set it for the runs that use it."""
    optimizer = config.optimizer
    blanks: dict[str, Any] = {}
    if isinstance(optimizer, BsadamConfig | CgConfig):
        blanks["scheduler"] = None
    if command == "train" and not (isinstance(optimizer, BsadamConfig) and not optimizer.max_lr):
        blanks["range_test"] = None
    elif config.range_test is None:
        raise InputError("range_test=null leaves no way to find the bounds; remove it.")
    if config.trainer.steps:
        blanks["trainer.epochs"] = None
        if config.recipe and config.trainer.steps == config.recipe.steps:
            blanks["trainer.eval_every"] = config.trainer.eval_every or config.recipe.eval_every
    if isinstance(config.dataset, TextData):  # it has a validation split of its own
        blanks["dataset.val_fraction"] = 0.0
    if isinstance(optimizer, CgConfig) and command == "train":
        # A line search needs the true gradient of one fixed objective.
        blanks["trainer.clip_norm"] = blanks["trainer.ema"] = None
        if isinstance(config.dataset, ImageData):
            blanks["dataset.augment"] = False
    return config.with_keys(blanks)


def _with_absolute_paths(config: Config) -> Config:
    if path := getattr(config.dataset, "path", None):
        config = config.replace(dataset=config.dataset.replace(path=path.expanduser().absolute()))
    return config.replace(
        data_dir=config.data_dir.expanduser().absolute(),
        output_dir=config.output_dir.expanduser().absolute(),
    )
