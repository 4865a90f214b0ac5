"""Short names for tasks and groups, made of the settings that tell them apart."""

import re
from collections.abc import Sequence
from typing import Any

from bsbench.report.groups import Group, Task, bucketed, differing_keys
from bsbench.report.papers import reductions

RATES = ("optimizer.lr", "optimizer.min_lr", "optimizer.max_lr")
# Optimizers share these, so a difference between two of them has to be shown.
SHARED = ("optimizer.weight_decay", "trainer.", "accelerator", "world_size", "scheduler.name")
DIGESTS = ("data_fingerprint", "model_code", "optimizer_code")


def assignment(key: str, value: Any) -> str:
    if key in DIGESTS:
        value = str(value)[-8:]
    elif isinstance(value, float):
        value = f"{value:.10g}"
    short = key.removeprefix("optimizer.").removeprefix("trainer.").removesuffix(".name")
    return f"{short}={'none' if value is None else value}"


def task_keys(task: Task, tasks: Sequence[Task]) -> list[str]:
    """What sets a task apart from others with the same data set and model."""
    names = ("dataset.name", "model.name")
    alike = [
        t.settings for t in tasks if all(t.settings[key] == task.settings[key] for key in names)
    ]
    return differing_keys(alike)


def task_title(task: Task, tasks: Sequence[Task]) -> str:
    settings, file = task.settings, task.groups[0].runs[0].data_name
    budget = "simulations" if "dataset.folds" in settings else "trainer.epochs"
    keys = dict.fromkeys([budget, *task_keys(task, tasks)])
    details = ", ".join(assignment(key, settings[key]) for key in keys if key in settings)
    data = " ".join(filter(None, [settings["dataset.name"], file]))
    return (
        f"{data}, {settings['model.name']}, {details}{' (reduced)' if reductions(settings) else ''}"
    )


def file_names(tasks: Sequence[Task]) -> dict[Task, str]:
    def plain(task: Task) -> str:
        name = f"{task.settings['dataset.name']}-{task.settings['model.name']}".lower()
        return re.sub(r"[^a-z0-9]+", "-", name)[:60].strip("-")

    return {
        task: name if number == 1 else f"{name}_{number}"
        for name, alike in bucketed(tasks, plain).items()
        for number, task in enumerate(alike, start=1)
    }


def group_keys(task: Task) -> dict[Group, list[str]]:
    """Per group, the settings in which it differs from the task's other groups."""
    across = [
        key
        for key in dict.fromkeys(key for group in task.groups for key in group.settings)
        if key.startswith(SHARED)
        and len({g.settings[key] for g in task.groups if key in g.settings}) > 1
    ]
    keys: dict[Group, list[str]] = {}
    for family in task.families.values():
        own = differing_keys([group.settings for group in family])
        for key in own[:]:
            # What a scheduler or the range test brings along says no more than its name does.
            values = {group.settings[key] for group in family if key in group.settings}
            if key.startswith(("scheduler.", "range_test.")) and len(values) == 1:
                own.remove(key)
        keys |= {group: list(dict.fromkeys(own + across)) for group in family}
    return keys


def describe_settings(group: Group, keys: Sequence[str], with_rates: bool = True) -> str:
    settings = group.settings
    if with_rates:
        keys = [*(RATES[1:] if group.optimizer == "bsadam" else RATES[:1]), *keys]
    words = [assignment(key, settings[key]) for key in dict.fromkeys(keys) if key in settings]
    automatic = [key.removeprefix("optimizer.") for key in RATES[1:] if key not in settings]
    if "range_test.steps" in settings and any(key in keys for key in RATES[1:]):
        words.insert(0, f"automatic {'bounds' if len(automatic) == 2 else automatic[0]}")
    return ", ".join(words)


def group_labels(task: Task) -> dict[Group, str]:
    """The optimizer's name, and its settings where that is not enough."""
    labels = {}
    for group, keys in group_keys(task).items():
        alone = len(task.families[group.optimizer]) == 1
        detail = "" if alone else describe_settings(group, keys, with_rates=False)
        labels[group] = f"{group.optimizer} ({detail})" if detail else group.optimizer
    return labels
