"""Hydra's part: command-line overrides to composed settings, or to one line saying why not."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from bsbench.config.pairs import implied_overrides
from bsbench.config.validate import unknown_key
from bsbench.errors import InputError, suggest

CONFIG_NAME = "config"
_PACKAGE = Path(__file__).parents[1]
# A wheel has conf/ inside the package, a checkout beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
LAUNCHER_EXTRAS = {"joblib": "parallel", "submitit_slurm": "slurm", "submitit_local": "slurm"}


class Composer:
    def __init__(self, config_dir: Path | None = None) -> None:
        search_path = create_config_search_path(f"file://{CONF}")
        if config_dir is not None:
            if not config_dir.is_dir():
                raise InputError(f"--config-dir {config_dir} is not a folder.")
            anchor = SearchPathQuery(provider="schema")
            search_path.prepend("command-line", f"file://{config_dir.absolute()}", anchor)
        GlobalHydra.instance().clear()
        self.hydra = Hydra.create_main_hydra2("bsbench", search_path)
        self.loader = self.hydra.config_loader

    def parse(self, words: Sequence[str]) -> list[Override]:
        parser = OverridesParser.create(config_loader=self.loader)
        overrides = []
        for word in words:
            try:
                overrides += parser.parse_overrides([word])
            except HydraException:
                key, equals, value = word.partition("=")
                fix = f"Quote the value: {quoted(key, value)}" if equals else "Write KEY=VALUE."
                raise InputError(f"Cannot read {word}. {fix}") from None
        return overrides

    def choices(self, overrides: Sequence[str]) -> dict[str, Any]:
        """The options that were asked for, on the command line or by an experiment."""
        with self._one_line_errors(overrides):
            defaults = self.loader.compute_defaults_list(CONFIG_NAME, list(overrides), RunMode.RUN)
        return defaults.overrides.override_choices

    def with_implied_pair(self, overrides: Sequence[str]) -> list[str]:
        choices = self.choices(overrides)
        return [*implied_overrides(choices.get("dataset"), choices.get("model")), *overrides]

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        with self._one_line_errors(overrides):
            return self.hydra.compose_config(CONFIG_NAME, list(overrides), RunMode.RUN)

    def is_group(self, key: str) -> bool:
        return bool(self.loader.get_group_options(key))

    @contextmanager
    def _one_line_errors(self, overrides: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except MissingConfigException as error:
            group, _, option = str(error.missing_cfg_file).rpartition("/")
            if extra := LAUNCHER_EXTRAS.get(option):
                fix = f"In bsbench's folder, run: pip install '.[{extra}]'"
                raise InputError(f"That launcher is not installed. {fix}") from None
            advice = suggest(option, self.loader.get_group_options(group))
            raise InputError(f"There is no {group}={option}. {advice}") from None
        except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
            raise InputError(self._explain(error, overrides)) from None

    def _explain(self, error: Exception, overrides: Sequence[str]) -> str:
        unknown = re.match(r"Could not override '(.+?)'\.\n", str(error))
        if unknown and not self.is_group(unknown[1]):
            groups = [word for word in overrides if self.is_group(word.partition("=")[0])]
            settings = cast(dict, OmegaConf.to_container(self.compose(groups)))
            if not unknown[1].startswith("hydra."):
                del settings["hydra"]
            return unknown_key(unknown[1], settings | {"experiment": None})
        return " ".join(f"{error} {error.__cause__ or ''}".split())


def settings_of(composed: DictConfig) -> dict[str, Any]:
    """A job's settings as plain values, without Hydra's own or an experiment's grids."""
    keys = [str(key) for key in composed if key not in ("hydra", "grids", "parts")]
    try:
        job = OmegaConf.masked_copy(composed, keys)
        settings = cast(dict, OmegaConf.to_container(job, resolve=True, throw_on_missing=True))
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} is required; add {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    for group in "optimizer", "model":
        if isinstance(settings[group], dict) and "_target_" in settings[group]:
            _complete_custom(settings, group, composed.hydra.runtime.choices[group])
    return settings


def _complete_custom(settings: dict[str, Any], group: str, option: str) -> None:
    """So that an option file of the user's needs nothing but a `_target_`."""
    section = settings[group]
    class_name = str(section["_target_"]).rpartition(".")[2]
    name = section.get("name") or (class_name if option == "custom" else option)
    ours = {path.stem for path in (CONF / group).iterdir()}
    section["name"] = f"custom-{name}" if name in ours else name  # it must not pass for ours
    if group == "optimizer":
        section.setdefault("weight_decay", settings["recipe"]["weight_decay"])


def quoted(key: str, value: str) -> str:
    """An override as it must be typed into a shell for Hydra to take the value as plain text."""
    escaped = value.replace('"', '\\"')
    return shlex.quote(f'{key}="{escaped}"')
