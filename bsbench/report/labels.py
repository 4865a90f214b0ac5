"""Short names for a sweep's tasks and rows, made of the settings that tell them apart."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import yaml

from bsbench.config import CONF
from bsbench.config.roles import Settings, deciding_settings, default_of, flatten
from bsbench.config.schema import Role
from bsbench.report.papers import reductions
from bsbench.runs.folder import Summary
from bsbench.runs.identity import REVISIONS
from bsbench.runs.table import axis_of, comparable, setting_role, task_settings

ABSENT = object()  # which is not the same as null
BOUNDS = ("optimizer.min_lr", "optimizer.max_lr")
RATES = ("optimizer.lr", *BOUNDS)
DIGESTS = ("data_fingerprint", "task_code", "model_code", "optimizer_code")
# These settings mean the same to every optimizer.
COMMON = ("optimizer.weight_decay", "optimizer.decay_on")
# An optimizer's name shows these, and the last two are null where it has no use for them.
IN_THE_NAME = ("optimizer.name", "optimizer._target_", "optimizer_code", "scheduler", "range_test")


class Version(NamedTuple):
    """Two classes of one name are different optimizers, and so are two versions of one class."""

    name: str
    target: str
    code: str  # the user's code, or a part of ours that has been revised since


def version_of(settings: Settings, summary: Summary) -> Version:
    codes = [f"code {settings['optimizer_code'][-8:]}"] if "optimizer_code" in settings else []
    for part, latest in REVISIONS.items():
        key = f"{part}_revision"
        if summary.get(key, latest) < latest and setting_role(key) is Role.METHOD:
            codes.append(f"{part.replace('_', ' ')} revision {summary[key]}")
    target = settings.get("optimizer._target_", "")
    return Version(settings["optimizer.name"], target, ", ".join(codes))


def differing_keys(all_settings: Iterable[Settings]) -> list[str]:
    all_settings = list(all_settings)
    keys = dict.fromkeys(key for settings in all_settings for key in settings)
    return [key for key in keys if len({each.get(key, ABSENT) for each in all_settings}) > 1]


def assignment(key: str, value: Any) -> str:
    if value is ABSENT:
        value = _default(key)
    if key in DIGESTS:
        value = str(value)[-8:]
    elif isinstance(value, float):
        value = f"{value:.10g}"
    short = key.removeprefix("optimizer.").removeprefix("trainer.").removesuffix(".name")
    return f"{short}={'null' if value is None else value}"


def _default(key: str) -> Any:
    """Return the value of a setting that a run does not list."""
    try:
        return comparable(default_of(key))
    except KeyError:
        return "default"


def task_keys(settings: Settings, tasks: Sequence[Settings]) -> list[str]:
    """Return the settings that set a task apart from others with the same data set and model."""
    return differing_keys(task_settings(other) for other in tasks if _is_alike(other, settings))


def _is_alike(one: Settings, other: Settings) -> bool:
    return all(one[key] == other[key] for key in ("dataset.name", "model.name"))


def task_titles(tasks: Sequence[pd.DataFrame]) -> list[str]:
    titles, firsts = [], [runs.iloc[0] for runs in tasks]
    for run in firsts:
        settings = run.settings
        budget = "simulations" if settings.get("dataset.folds") else f"trainer.{axis_of(settings)}s"
        keys = task_keys(settings, [other.settings for other in firsts])
        keys = [key for key in keys if settings.get(key) is not None]
        details = [assignment(key, settings[key]) for key in dict.fromkeys([budget, *keys])]
        if "data_fingerprint" in keys:  # one file may have been read in two ways
            ways = differing_keys(_reading(o) for o in firsts if _is_alike(o.settings, settings))
            details += [assignment(k, v) for k, v in _reading(run).items() if k in ways]
        file = Path(str(run.config["dataset"].get("path") or "")).name
        data = f"{settings['dataset.name']} {file}".strip()
        title = ", ".join(filter(None, [data, settings["model.name"], *details]))
        titles.append(f"{title} (reduced)" if reductions(settings) else title)
    return titles


def _reading(run: pd.Series) -> Settings:
    given = deciding_settings(run.config).items()
    return {key: comparable(value) for key, value in given if setting_role(key) is Role.READING}


def label_rows(tried: pd.DataFrame, *others: pd.DataFrame) -> list[pd.DataFrame]:
    """Add each row's `name`, a `description` of its settings, and a `label` for legends."""
    latest = tried.groupby("version", sort=False).latest.any().to_dict()
    names, keys = {}, _telling_keys(tried)
    for version in tried.version:
        namesakes = [other for other in latest if other[0] == version.name]
        edits = [other for other in namesakes if other[1] == version.target]
        details = [version.target if len(edits) < len(namesakes) else ""]
        if len(edits) > 1:
            details += [version.code, "latest" if latest[version] else ""]
        names[version] = with_detail(version.name, ", ".join(filter(None, details)))

    def texts(row: Any) -> tuple[str, str, str]:
        name, own = names[row.version], keys[row.version]
        detail = "" if row.tried == 1 or row.picks else ", ".join(_words(row.settings, own))
        return name, _description(row, own), with_detail(name, detail)

    columns = ["name", "description", "label"]
    return [
        rows.join(pd.DataFrame(map(texts, rows.itertuples()), rows.index, columns))
        for rows in (tried, *others)
    ]


def with_detail(name: str, detail: str) -> str:
    return f"{name} ({detail})" if detail else name


def _telling_keys(tried: pd.DataFrame) -> dict[Version, list[str]]:
    """Return, per optimizer, the settings in which its rows differ from others or the usual."""
    everyones = list(tried.settings)
    across = [
        key
        for key in differing_keys(everyones)
        if (key in COMMON or not key.startswith(("optimizer", "range_test", "scheduler")))
        and not key.endswith("_revision")
    ]
    if len({each["scheduler.name"] for each in everyones if "scheduler.name" in each}) > 1:
        across.append("scheduler.name")
    keys = {}
    for optimizer, family in tried.groupby("version", sort=False).settings:
        own = differing_keys(family)
        for key in own[:]:
            # What a scheduler or the range test brings along says no more than its name does.
            values = {settings[key] for settings in family if key in settings}
            is_brought = key.startswith(("scheduler.", "range_test"))
            if key.endswith("_revision") or (is_brought and len(values) == 1):
                own.remove(key)
        unusual = [key for settings in family for key in _unusual(settings)]
        wanted = dict.fromkeys([*own, *unusual, *across])
        keys[optimizer] = [key for key in wanted if key not in IN_THE_NAME]
    # A row without a warm-up says so, beside one that has it.
    warm_ups = {key for own in keys.values() for key in own if key.startswith("scheduler.warmup")}
    return {optimizer: [*own, *sorted(warm_ups - set(own))] for optimizer, own in keys.items()}


def _unusual(settings: Settings) -> list[str]:
    """Return the optimizer's, the schedule's and the range test's keys that the user changed."""
    usual = _defaults("config", None) | {"scheduler.name": "step", "optimizer.closure": "false"}
    for group in "optimizer", "scheduler":
        usual = _defaults(group, settings.get(f"{group}.name")) | usual
    usual["optimizer.descent_weight"] = 1.0
    return [
        key
        for key, value in settings.items()
        if key.startswith(("optimizer.", "scheduler.", "range_test."))
        and key not in (*BOUNDS, "optimizer.weight_decay")
        and not (key == "optimizer.lr" and "optimizer.max_lr" not in settings)
        and value != usual.get(key, ABSENT)
    ]


@cache
def _defaults(group: str, option: str | None) -> Settings:
    if group == "config":
        given = flatten(
            {"range_test": yaml.safe_load((CONF / "config.yaml").read_bytes())["range_test"]}
        )
    else:
        files = [path for path in CONF.glob(f"**/{group}/*") if path.stem == option]
        given = flatten({group: yaml.safe_load(files[0].read_bytes())}) if files else {}
    for key, value in given.items():
        given[key] = str(value).lower() if isinstance(value, bool | list) else value
        with suppress(ValueError, TypeError):  # YAML takes 1e-8 for text
            given[key] = float(given[key])
    return given


def _description(row: Any, keys: list[str]) -> str:
    settings = row.settings
    if len(row.picks) > 1:
        tuned = differing_keys(pick["settings"] for pick, _ in row.picks)
        picks = [f"{', '.join(_words(pick['settings'], tuned))} ({n})" for pick, n in row.picks]
        rest = _words(settings, [key for key in keys if key not in tuned])
        return ", ".join([*rest, f"chosen per fold: {'; '.join(picks)}"])
    rates = BOUNDS if BOUNDS[0] in settings else RATES[:1]
    return ", ".join(_words(settings, [*rates, *keys]))


def _words(settings: Settings, keys: Sequence[str]) -> list[str]:
    words = []
    for key in dict.fromkeys(keys):
        value, section = settings.get(key, ABSENT), key.partition(".")[0]
        if key in BOUNDS and value is None:
            is_half = any(settings.get(bound) for bound in BOUNDS)
            words.append(f"automatic {key.removeprefix('optimizer.') if is_half else 'bounds'}")
        elif value is not ABSENT:
            if value is not None or key != "optimizer.lr":
                words.append(assignment(key, value))
        elif section == "trainer" or _takes(settings, key):
            words.append(assignment(key, value))
    return list(dict.fromkeys(words))


def _takes(settings: Settings, key: str) -> bool:
    """Return whether a run that does not list a key has it at its default."""
    if key.startswith("optimizer."):
        return "optimizer._target_" in settings or key in COMMON
    return key == "scheduler.warmup_steps" and "scheduler.name" in settings
