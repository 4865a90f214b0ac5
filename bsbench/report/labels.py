"""Short names for tasks, optimizers and groups, made of the settings that tell them apart."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import yaml

from bsbench.config import CONF
from bsbench.config.roles import Settings, default_of, flatten
from bsbench.report.groups import ABSENT, FoldChoice, Group, Optimizer, Task, differing_keys
from bsbench.report.papers import reductions

BOUNDS = ("optimizer.min_lr", "optimizer.max_lr")
RATES = ("optimizer.lr", *BOUNDS)
DIGESTS = ("data_fingerprint", "task_code", "model_code", "optimizer_code")
# Of an optimizer's settings, those that mean the same to all of them.
COMMON = ("optimizer.weight_decay", "optimizer.decay_on")
# An optimizer's name shows these, and the last two are null where it has no use for them.
IN_THE_NAME = ("optimizer.name", "optimizer._target_", "optimizer_code", "scheduler", "range_test")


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
    """Of a setting that a run does not list."""
    try:
        return str(value).lower() if isinstance(value := default_of(key), bool) else value
    except KeyError:
        return "default"


def task_keys(task: Task, tasks: Sequence[Task]) -> list[str]:
    """What sets a task apart from others with the same data set and model."""
    return differing_keys([other.settings for other in _alike(task, tasks)])


def _alike(task: Task, tasks: Sequence[Task]) -> list[Task]:
    names = ("dataset.name", "model.name")
    return [t for t in tasks if all(t.settings[key] == task.settings[key] for key in names)]


def task_title(task: Task, tasks: Sequence[Task]) -> str:
    settings, reading = task.settings, task.runs[0].reading
    budget = "simulations" if settings.get("dataset.folds") else f"trainer.{task.axis}s"
    keys = [key for key in task_keys(task, tasks) if settings.get(key) is not None]
    details = [assignment(key, settings[key]) for key in dict.fromkeys([budget, *keys])]
    if "data_fingerprint" in keys:  # one file may have been read in two ways
        ways = differing_keys([other.runs[0].reading for other in _alike(task, tasks)])
        details += [assignment(k, reading[k]) for k in ways if k in reading and k != "dataset.path"]
    data = " ".join(filter(None, [settings["dataset.name"], reading["dataset.path"]]))
    title = ", ".join(filter(None, [data, settings["model.name"], *details]))
    return f"{title} (reduced)" if reductions(settings) else title


@lru_cache(maxsize=64)
def optimizer_names(task: Task) -> dict[Optimizer, str]:
    """With its class or its version, where two share a name."""
    names = {}
    for optimizer in task.families:
        namesakes = [other for other in task.families if other.name == optimizer.name]
        versions = [other for other in namesakes if other.target == optimizer.target]
        details = [optimizer.target] * (len(versions) < len(namesakes))
        if len(versions) > 1:
            details += [optimizer.version, "latest" * is_latest(task, optimizer)]
        detail = ", ".join(filter(None, details))
        names[optimizer] = f"{optimizer.name} ({detail})" if detail else optimizer.name
    return names


def is_latest(task: Task, optimizer: Optimizer) -> bool:
    runs = [
        (run.started, group.optimizer)
        for group in task.groups
        if group.optimizer[:2] == optimizer[:2]
        for run in group.runs
    ]
    return max(runs)[1] == optimizer


@lru_cache(maxsize=64)
def group_keys(task: Task) -> dict[Optimizer, list[str]]:
    """Per optimizer, the settings in which its rows differ from others or from the usual."""
    everyones = [group.settings for group in task.groups]
    across = [
        key
        for key in differing_keys(everyones)
        if (key in COMMON or not key.startswith(("optimizer", "range_test", "scheduler")))
        and not key.endswith("_revision")
    ]
    if len({each["scheduler.name"] for each in everyones if "scheduler.name" in each}) > 1:
        across.append("scheduler.name")
    keys = {}
    for optimizer, family in task.families.items():
        own = differing_keys([group.settings for group in family])
        for key in own[:]:
            # What a scheduler or the range test brings along says no more than its name does.
            values = {group.settings[key] for group in family if key in group.settings}
            is_brought = key.startswith(("scheduler.", "range_test"))
            if key.endswith("_revision") or (is_brought and len(values) == 1):
                own.remove(key)
        unusual = [key for group in family for key in _unusual(group.settings)]
        wanted = dict.fromkeys([*own, *unusual, *across])
        keys[optimizer] = [key for key in wanted if key not in IN_THE_NAME]
    # A row without a warm-up says so, beside one that has it.
    warm_ups = {key for own in keys.values() for key in own if key.startswith("scheduler.warmup")}
    return {optimizer: [*own, *sorted(warm_ups - set(own))] for optimizer, own in keys.items()}


def _unusual(settings: Settings) -> list[str]:
    """The optimizer's, its schedule's and the range test's settings that the user has changed."""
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
        files = [path for path in (CONF / group).iterdir() if path.stem == option]
        given = flatten({group: yaml.safe_load(files[0].read_bytes())}) if files else {}
    for key, value in given.items():
        given[key] = str(value).lower() if isinstance(value, bool | list) else value
        with suppress(ValueError, TypeError):  # YAML takes 1e-8 for text
            given[key] = float(given[key])
    return given


def describe_settings(task: Task, group: Group, with_rates: bool = True) -> str:
    keys, settings = group_keys(task)[group.optimizer], group.settings
    if isinstance(group, FoldChoice) and len(group.picks) > 1:
        tuned = differing_keys([pick.settings for pick in group.picks])
        picks = [
            f"{', '.join(_words(pick.settings, tuned))} ({count})"
            for pick, count in group.picks.most_common()
        ]
        rest = _words(settings, [key for key in keys if key not in tuned])
        return ", ".join([*rest, f"chosen per fold: {'; '.join(picks)}"])
    if with_rates:
        keys = [*(BOUNDS if BOUNDS[0] in settings else RATES[:1]), *keys]
    return ", ".join(_words(settings, keys))


def _words(settings: Settings, keys: Sequence[str]) -> list[str]:
    words = []
    for key in dict.fromkeys(keys):
        value, section = settings.get(key, ABSENT), key.partition(".")[0]
        if key in BOUNDS and value is None:
            is_half = any(settings.get(bound) for bound in BOUNDS)
            words.append(f"automatic {key.removeprefix('optimizer.') if is_half else 'bounds'}")
        elif value is not ABSENT:
            words += [assignment(key, value)] * (value is not None or key != "optimizer.lr")
        elif section == "trainer" or _takes(settings, key):
            words.append(assignment(key, value))
    return list(dict.fromkeys(words))


def _takes(settings: Settings, key: str) -> bool:
    """Whether a run that does not list a key has it at its default."""
    if key.startswith("optimizer."):
        return "optimizer._target_" in settings or key in COMMON
    return key == "scheduler.warmup_steps" and "scheduler.name" in settings


def group_labels(task: Task) -> dict[Group, str]:
    """The optimizer's name, and its settings if that is not enough."""
    labels = {}
    for group in task.shown:
        name = optimizer_names(task)[group.optimizer]
        alone = len(task.families[group.optimizer]) == 1 or isinstance(group, FoldChoice)
        detail = "" if alone else describe_settings(task, group, with_rates=False)
        labels[group] = f"{name} ({detail})" if detail else name
    return labels
