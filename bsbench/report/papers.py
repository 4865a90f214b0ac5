"""The papers' tasks and claims, and how runs measure up to the papers' scale."""

from pathlib import Path
from typing import Any

import yaml

from bsbench.config.roles import Settings

PAPERS = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
LIMITS = ("dataset.limit_train", "dataset.limit_test")


def matches(settings: Settings, wanted: Settings) -> bool:
    return all(settings.get(key) == value for key, value in wanted.items())


def paper_task(settings: Settings) -> dict[str, Any] | None:
    return next((task for task in PAPERS["tasks"] if matches(settings, task["is"])), None)


def reductions(settings: Settings) -> list[str]:
    """Return the ways in which a task is smaller than the whole data set, or the paper's."""
    ways = [f"{key}={settings[key]}" for key in LIMITS if settings.get(key)]
    for key, full in (paper_task(settings) or {}).get("scale", {}).items():
        if settings[key] is None:
            ways.append(f"{settings['trainer.steps']} steps for the paper's {full} epochs")
        elif settings[key] < full:
            ways.append(f"{settings[key]} of the paper's {full} {key.rpartition('.')[2]}")
    return ways
