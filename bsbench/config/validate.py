"""From a composed config to a checked `Config`, with one line for whatever is wrong."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import platformdirs
from pydantic import ValidationError

from bsbench.config.pairs import models_for
from bsbench.config.schema import (
    BsadamConfig,
    CgConfig,
    Config,
    Custom,
    ImageData,
    TableData,
    TextData,
)
from bsbench.errors import InputError, suggest

Command = Literal["train", "lr-range-test"]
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


def default_data_dir() -> Path:
    return platformdirs.user_cache_path("bsbench")


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def unknown_key(key: str, settings: Mapping[str, Any]) -> str:
    known = [k for k in flatten(settings) if k != key and not k.startswith((f"{key}.", "recipe."))]
    group, _, leaf = key.rpartition(".")
    section = settings.get(group)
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
        case "path_type":
            return f"{key}={value} is not read as a path; write it as {key}=./{value}"
    return f"{key}={value} is not valid: {error['msg'].replace('Input should', 'it must')}."


def _check_combination(config: Config) -> None:
    dataset, trainer = config.dataset, config.trainer
    if not isinstance(config.model, Custom) and config.model.name not in models_for(dataset):
        raise InputError(
            f"model={config.model.name} cannot be trained on dataset={dataset.name}. "
            f"Choose from {', '.join(models_for(dataset))}."
        )
    if isinstance(dataset, TableData):
        if trainer.precision != "fp32" or trainer.compile:
            raise InputError("trainer.precision and trainer.compile do not apply to tables.")
        return
    only_for_tables = {
        f"simulations={config.simulations}": config.simulations > 1,
        "trainer.batch_size=null": trainer.batch_size is None,
        "trainer.error_goal": trainer.error_goal is not None,
    }
    for setting, used in only_for_tables.items():
        if used:
            raise InputError(
                f"{setting} is for cross-validated tables, not dataset={dataset.name}."
            )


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
    is_bsadam = isinstance(optimizer, BsadamConfig)
    if is_bsadam or isinstance(optimizer, CgConfig):
        config = config.replace(scheduler=None)
    lacks_bound = isinstance(optimizer, BsadamConfig) and not optimizer.max_lr
    if command == "train" and not lacks_bound:
        config = config.replace(range_test=None)
    elif config.range_test is None:
        raise InputError("range_test=null leaves no way to find the bounds; remove it.")
    if isinstance(config.dataset, TextData):  # it has a validation split of its own
        config = config.replace(dataset=config.dataset.replace(val_fraction=0.0))
    if isinstance(optimizer, CgConfig) and command == "train":
        # A line search needs the true gradient of one fixed objective.
        config = config.replace(trainer=config.trainer.replace(clip_norm=None))
        if isinstance(config.dataset, ImageData):
            config = config.replace(dataset=config.dataset.replace(augment=False))
    return config


def _with_absolute_paths(config: Config) -> Config:
    if path := getattr(config.dataset, "path", None):
        config = config.replace(dataset=config.dataset.replace(path=path.expanduser().absolute()))
    return config.replace(
        data_dir=config.data_dir.expanduser().absolute(),
        output_dir=config.output_dir.expanduser().absolute(),
    )
