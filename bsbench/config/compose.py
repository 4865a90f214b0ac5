"""Hydra's part: command-line overrides to composed settings, or to one line saying why not."""

import pickle
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from hydra import initialize_config_dir
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.completion_plugin import CompletionPlugin
from hydra.plugins.config_source import ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import (
    ConfigAttributeError,
    ConfigKeyError,
    MissingMandatoryValue,
    OmegaConfBaseException,
)
from yaml import YAMLError

from bsbench.config import CONF, PUBLISHED
from bsbench.config.roles import flatten
from bsbench.config.schema import CustomOptimizer
from bsbench.config.validate import unknown_key
from bsbench.errors import InputError, suggest

CONFIG_NAME = "config"
CUSTOM_GROUPS = ("task", "model", "optimizer", "scheduler")

# What naming only one of a pair implies.
IMPLIED_MODEL = {
    **dict.fromkeys(["cifar10", "cifar100"], "resnet34"),
    **dict.fromkeys(["ptb", "text"], "lstm"),
    "image_folder": "cnn",
}
IMPLIED_DATASET = {
    **dict.fromkeys(["resnet8", "resnet34", "densenet121", "senet34"], "cifar10"),
    **dict.fromkeys(["lstm", "transformer"], "ptb"),
    "autoencoder": "mnist",
}

# Of Hydra's own settings, those that we honour or that it fills in itself.
HONOURED = (
    *("launcher.", "sweeper.params", "searchpath", "job.name"),
    *("runtime.", "overrides.", "job.override_dirname"),
)
INSTEAD = {
    "run.dir": "Set output_dir.",
    "sweep.": "Set output_dir.",
    "job.env_": "Export the variable in your shell.",
    "sweeper.": "List the values, with -m.",
    "mode": "Add -m to sweep.",
}


class UsersFolder(SearchPathPlugin):
    """This makes Hydra look in the folder of `--config-dir`, and then at the published rivals."""

    path: Path | None = None

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.path:
            search_path.append("command-line", f"file://{self.path.absolute()}")
        search_path.append("published", f"file://{PUBLISHED}")


class Composer:
    def __init__(self, config_dir: Path | None = None) -> None:
        if config_dir is not None and not config_dir.is_dir():
            raise InputError(f"--config-dir {config_dir} is not a folder.")
        self.config_dir = UsersFolder.path = config_dir
        Plugins.instance().register(UsersFolder)
        GlobalHydra.instance().clear()
        with initialize_config_dir(str(CONF), "bsbench", version_base="1.3"):
            self.loader = GlobalHydra.instance().config_loader()
        UsersFolder.path = None
        # Our own pool of workers, under the name by which Hydra's users know such a launcher.
        pool = {"_target_": "JoblibLauncher", "n_jobs": -1}
        ConfigStore.instance().store("joblib", pool, group="hydra/launcher")
        OmegaConf.register_new_resolver("per_device", _per_device, replace=True)
        OmegaConf.register_new_resolver("gpus", _gpus, replace=True)
        # Hydra is slow, and a sweep asks it the same things again and again.
        self._parser = OverridesParser.create(config_loader=self.loader)
        self._parsed: dict[str, Override] = {}
        self._groups: dict[str, bool] = {}
        self._bases: dict[tuple[str, ...], bytes] = {}

    def parse(self, word: str) -> Override:
        if word not in self._parsed:
            try:
                [self._parsed[word]] = self._parser.parse_overrides([word])
            except HydraException:
                key, equals, value = word.partition("=")
                fix = f"Quote the value: {quoted(key, value)}" if equals else "Write KEY=VALUE."
                raise InputError(f"Cannot read {word}. {fix}") from None
        return self._parsed[word]

    def is_group(self, key: str) -> bool:
        if key not in self._groups:
            self._groups[key] = "." not in key and bool(self.loader.get_group_options(key))
        return self._groups[key]

    def choices(self, overrides: Sequence[str]) -> dict[str, Any]:
        """Return the options that were asked for, on the command line or by an experiment."""
        with self._one_line_errors(overrides):
            defaults = self.loader.compute_defaults_list(CONFIG_NAME, list(overrides), RunMode.RUN)
        return defaults.overrides.override_choices

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        """Return the whole config, with Hydra's own settings and what the overrides imply."""
        overrides = self.spelt_out(overrides)
        with self._one_line_errors(overrides):
            return self.loader.load_configuration(CONFIG_NAME, overrides, RunMode.RUN)

    def as_yaml(self, overrides: Sequence[str], only_hydra: bool, resolve: bool) -> str:
        """Return the composed config with Hydra's own settings, or only those."""
        composed = self.compose(overrides)
        HydraConfig.instance().set_config(composed)  # which `${hydra:...}` refers to
        with self._one_line_errors(overrides):
            if resolve:
                with read_write(composed.hydra):
                    OmegaConf.resolve(composed)
        return OmegaConf.to_yaml({"hydra": composed.hydra} if only_hydra else composed)

    def read_option(self, group: str, option: str) -> Any:
        """Return the content of an option's file as plain values."""
        path = f"{group}/{option}"
        return OmegaConf.to_container(self._source(path).load_config(path).config)

    def _source(self, path: str) -> ConfigSource:
        return next(source for source in self.loader.get_sources() if source.is_config(path))

    def complete(self, action: str, shell: str) -> None:
        """Print a shell's completions (`query`), or its script to `install` or `uninstall` them."""
        for plugin in Plugins.instance().discover(CompletionPlugin):
            if issubclass(plugin, CompletionPlugin) and plugin.provides() == shell:
                arguments = [CONFIG_NAME] if action == "query" else []
                getattr(plugin(self.loader), action)(*arguments)

    def spelt_out(self, overrides: Sequence[str]) -> list[str]:
        options, values = self._split(overrides)
        choices = self.choices(options)
        dataset, model = choices.get("dataset"), choices.get("model")
        if choices.get("task"):
            options = ["dataset=task", "model=task", *options]
        elif model is None and dataset in IMPLIED_MODEL:
            options = [f"model={IMPLIED_MODEL[dataset]}", *options]
        elif dataset is None and model in IMPLIED_DATASET:
            options = [f"dataset={IMPLIED_DATASET[model]}", *options]
        return options + values

    def settings(self, overrides: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return a job's settings as plain values, and the options that were asked for."""
        options, values = self._split(overrides)
        config, choices = self._base(options)
        with self._one_line_errors(overrides):
            for override in map(self.parse, values):
                if not override.is_hydra_override():
                    _apply(override, config)
        settings = resolved(config)
        for group in CUSTOM_GROUPS:
            if isinstance(settings[group], dict) and "_target_" in settings[group]:
                _complete_custom(settings, group, choices.get(group, "custom"))
        return settings, choices

    def _base(self, options: Sequence[str]) -> tuple[DictConfig, dict[str, Any]]:
        """Return a new copy of the config that some options compose, and the choices made."""
        if tuple(options) not in self._bases:
            composed = self.compose(options)
            keys = [str(key) for key in composed if key not in ("hydra", "grids", "parts")]
            base = OmegaConf.masked_copy(composed, keys)
            OmegaConf.set_struct(base, True)
            self._bases[tuple(options)] = pickle.dumps((base, self.choices(options)))
        return pickle.loads(self._bases[tuple(options)])  # the quickest deep copy

    def takers_of_arguments(self, optimizers: Sequence[str]) -> list[str]:
        """Return which of some `optimizer=` overrides an argument with a plus is for.

        Those are the user's classes. Only if there are none, it is for our options that name one.
        """
        sections = {word: self._base(self._split([word])[0])[0].optimizer for word in optimizers}
        classes = [word for word, section in sections.items() if "_target_" in list(section)]
        return [word for word in classes if not self._is_published(word)] or classes

    def _is_published(self, override: str) -> bool:
        [option, *_], _ = self._split([override])
        return self._source(option.replace("=", "/")).provider == "published"

    def names_decay(self, overrides: Sequence[str], settings: dict[str, Any]) -> bool:
        """Return false if a user's optimizer has only the weight decay that the recipe gives."""
        if "_target_" not in settings["optimizer"] or any(
            "recipe.weight_decay" in w for w in overrides
        ):
            return True
        marked, _ = self.settings([*overrides, "recipe.weight_decay=-1"])
        return marked["optimizer"]["weight_decay"] != -1

    def check_hydra_settings(self, composed: DictConfig, overrides: Sequence[str]) -> None:
        """Refuse any of Hydra's settings that would be ignored."""
        typed = [word.lstrip("+~") for word in overrides if word.lstrip("+~").startswith("hydra")]
        if not typed and not self.config_dir:
            return
        theirs, ours = (
            flatten(cast(dict, OmegaConf.to_container(config.hydra)))
            for config in (composed, self.compose([]))
        )
        changed = [k for k, v in theirs.items() if v != ours.get(k) and not k.startswith(HONOURED)]
        if changed:
            raise ignored(changed[0])

    def _split(self, overrides: Sequence[str]) -> tuple[list[str], list[str]]:
        """Split overrides into options and values, with our shorthands spelt out."""
        options, values, targets = [], [], list[str]()
        for word in overrides:
            override = self.parse(word)
            key, value = override.key_or_group, override.value()
            section, _, name = key.partition(".")
            is_field = name in CustomOptimizer.model_fields or name.startswith("call_every.")
            if key in CUSTOM_GROUPS and _is_dotted_name(value) and not self._offers(key, value):
                options.append(f"{key}=custom")
                targets = [*targets, f"{key}._target_={value}"]
            elif self.is_group(key) and not isinstance(value, dict):
                options.append(word)
                targets = [target for target in targets if not target.startswith(f"{key}.")]
            elif section == "optimizer" and is_field and word[0] != "~":
                values.append(f"++{word.lstrip('+')}")  # an option file need not list these
            else:
                values.append(word)
        keys = {self.parse(word).key_or_group for word in values}
        if "trainer.epochs" in keys and "trainer.steps" not in keys:  # over a recipe's steps
            values.append("trainer.steps=null")
        return options, targets + values

    def _offers(self, group: str, option: Any) -> bool:
        key = f"{group}={option}"
        if key not in self._groups:
            self._groups[key] = option in self.loader.get_group_options(group)
        return self._groups[key]

    @contextmanager
    def _one_line_errors(self, overrides: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except MissingConfigException as error:
            group, _, option = str(error.missing_cfg_file).rpartition("/")
            if option.startswith("submitit_"):
                fix = "In bsbench's folder, run: pip install '.[slurm]'"
                raise InputError(f"That launcher is not installed. {fix}") from None
            advice = suggest(option, self.loader.get_group_options(group))
            if group == "hydra/sweeper":
                advice = INSTEAD["sweeper."]
            elif group == "task":
                advice = "Name a class of your own, as in task=mine.MyTask."
            raise InputError(f"There is no {group}={option}. {advice}") from None
        except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
            raise InputError(self._explain(error, overrides)) from None

    def _explain(self, error: Exception, overrides: Sequence[str]) -> str:
        unknown = re.match(r"Could not override '(.+?)'\.\n", str(error))
        if unknown and not self.is_group(unknown[1]):
            settings = cast(dict, OmegaConf.to_container(self.compose(self._split(overrides)[0])))
            if not unknown[1].startswith("hydra."):
                del settings["hydra"]
            return unknown_key(unknown[1], settings | {"experiment": None})
        return " ".join(f"{error} {error.__cause__ or ''}".split())


def ignored(key: str) -> InputError:
    advice = next((text for start, text in INSTEAD.items() if key.startswith(start)), "")
    return InputError(
        f"bsbench runs its jobs itself, and would ignore hydra.{key}. {advice}".strip()
    )


def resolved(node: DictConfig) -> dict[str, Any]:
    try:
        return cast(dict, OmegaConf.to_container(node, resolve=True, throw_on_missing=True))
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} is required; add {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from None


def quoted(key: str, value: str) -> str:
    """Return an override as it must be typed into a shell for its value to be plain text."""
    return shlex.quote(f"{key}={hydra_text(value)}")


def hydra_text(value: str) -> str:
    """Return a text in Hydra's quotes."""
    return QuotedString(value, Quote.double).with_quotes()


def _apply(override: Override, config: DictConfig) -> None:
    """Set or delete one value, as Hydra would. Composing every job afresh is far slower."""
    key, value = override.key_or_group, override.value()
    if override.package is not None:
        raise InputError(f"Cannot read {override.input_line}: {key} is not a group of options.")
    is_plain = not (override.is_add() or override.is_delete())
    present = None if is_plain else OmegaConf.select(config, key)
    if override.is_delete():
        if present is None or value not in (None, present):
            raise InputError(f"{override.input_line} matches no setting, so none can be deleted.")
        section, _, name = key.rpartition(".")
        with open_dict(config):
            del OmegaConf.select(config, section)[name]
    elif override.is_add() and present is not None and not isinstance(value, dict | list):
        raise InputError(f"{key} is a setting already. Remove the plus from {override.input_line}")
    else:
        try:
            OmegaConf.update(config, key, value, force_add=str(override.input_line)[0] == "+")
        except ConfigAttributeError, ConfigKeyError:
            known = cast(dict, OmegaConf.to_container(config))
            raise InputError(unknown_key(key, known | {"experiment": None})) from None


def _is_dotted_name(value: Any) -> bool:
    return isinstance(value, str) and "." in value


def _complete_custom(settings: dict[str, Any], group: str, option: str) -> None:
    """Fill in a section, so that an option file needs nothing but a `_target_`."""
    section = settings[group]
    class_name = str(section["_target_"]).rpartition(".")[2]
    name = section.get("name") or (class_name if option == "custom" else option)
    listed = CONF / ("dataset" if group == "task" else group) / f"{name}.yaml"
    is_ours = listed.name in {path.name for path in listed.parent.glob("*")}  # with its case
    section["name"] = f"custom-{name}" if is_ours else name  # it must not pass for ours
    if group == "optimizer":
        section.setdefault("weight_decay", settings["recipe"]["weight_decay"])


def _per_device(amount: int, *, _root_: DictConfig) -> int:
    """Scale a launcher's setting by the number of devices. A table runs in one process."""
    return amount * (1 if "folds" in _root_.dataset else _root_.trainer.devices)


def _gpus(*, _root_: DictConfig) -> int | None:
    accelerator = _root_.trainer.accelerator
    on_cpu = accelerator == "cpu" or (accelerator == "auto" and "folds" in _root_.dataset)
    return None if on_cpu else _per_device(1, _root_=_root_)
