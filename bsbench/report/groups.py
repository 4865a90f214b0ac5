"""Which runs may be averaged, which may be compared, and which settings are chosen."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from bsbench.report.load import Run, Settings
from bsbench.report.statistics import Interval, mean_interval

# Runs are compared only if they agree in these: the same data, model, budget and code.
TASK_KEYS = (
    "dataset.",
    "data_fingerprint",
    "model.",
    "model_code",
    "simulations",
    "trainer.epochs",
    "trainer.batch_size",
    "trainer.error_goal",
    "trainer.precision",
    "revision",
    "study_revision",
)

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Group:
    """Runs that differ in nothing but the seed."""

    runs: list[Run]

    @property
    def settings(self) -> Settings:
        return self.runs[0].settings

    @property
    def optimizer(self) -> str:
        return self.settings["optimizer.name"]

    @cached_property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished"]

    @property
    def diverged(self) -> int:
        """Also counts the seeds on which Bsadam found no bounds: a result, and the worst one."""
        return sum(run.status in ("diverged", "no_bounds") for run in self.runs)

    @cached_property
    def networks(self) -> pd.DataFrame:
        """Of a cross-validation: every trained network, by seed, simulation and fold."""
        return pd.concat({run.seed: run.networks for run in self.finished})

    def final(self, column: str) -> pd.Series:
        """The last epoch's values, indexed so that equal labels had the same start and data."""
        if self.finished and "dataset.folds" in self.settings and column in self.networks:
            return self.networks[column]
        values = {r.seed: r.metrics[column].iat[-1] for r in self.finished if column in r.metrics}
        return pd.Series(values, dtype=float)

    def curves(self, column: str) -> pd.DataFrame:
        """[epoch, seed]. A run that stopped early keeps its last value."""
        return pd.DataFrame({run.seed: run.metrics[column] for run in self.finished}).ffill()

    def costs(self, column: str) -> pd.Series:
        """Per network; infinite where it missed the error goal."""
        return self.networks[column].where(self.networks["status"] == "goal_met", math.inf)


@dataclass(frozen=True, eq=False)
class Task:
    """Groups that may be compared."""

    settings: Settings
    groups: list[Group]

    @property
    def score(self) -> str:
        return "perplexity" if "dataset.window" in self.settings else "accuracy"

    @property
    def metric(self) -> str:
        return f"test_{self.score}"

    @property
    def sign(self) -> int:
        """Times this, higher is better."""
        return 1 if self.score == "accuracy" else -1

    @property
    def has_validation(self) -> bool:
        has_own_split = any("val_rows" in run.summary for run in self.groups[0].runs)
        return has_own_split or bool(self.settings.get("dataset.val_fraction"))

    @property
    def has_goal(self) -> bool:
        return "trainer.error_goal" in self.settings

    @property
    def overlap(self) -> float:
        if "dataset.folds" not in self.settings:
            return 0.0
        training_share = 1 - self.settings.get("dataset.val_fraction", 0)
        return 1 / ((self.settings["dataset.folds"] - 1) * training_share)

    def estimate(self, group: Group, column: str | None = None) -> Interval:
        return mean_interval(group.final(column or self.metric), self.overlap)

    def difference(self, group: Group, other: Group) -> Interval:
        """Paired, over the seeds that both have."""
        pairs = group.final(self.metric).align(other.final(self.metric), join="inner")
        return mean_interval(pairs[0] - pairs[1], self.overlap)

    @cached_property
    def ranking(self) -> list[Group]:
        """Best first, by validation data if there is any. Groups without a result come last."""
        column = f"val_{self.score}" if self.has_validation else self.metric

        def merit(group: Group) -> tuple[bool, bool, float]:
            mean = self.sign * self.estimate(group, column).mean
            # The mean of a group that diverged leaves its worst seeds out.
            return bool(group.finished), not group.diverged, np.nan_to_num(mean, nan=-math.inf)

        return sorted(self.groups, key=merit, reverse=True)

    @cached_property
    def families(self) -> dict[str, list[Group]]:
        """Each optimizer's groups, best first."""
        return bucketed(self.ranking, lambda group: group.optimizer)

    @cached_property
    def shown(self) -> list[Group]:
        """Each optimizer's best settings on validation data. With none, nothing is chosen."""
        if not self.has_validation:
            return self.ranking
        return [family[0] for family in self.families.values()]

    def rival(self, group: Group) -> Group | None:
        others = (g for g in self.shown if g.optimizer != group.optimizer and g.finished)
        return next(others, None) if group.finished else None

    def edges(self, group: Group) -> list[str]:
        """The settings in which a chosen group lies at an end of the grid that was tried."""
        family = self.families[group.optimizer]
        if not (self.has_validation and group is family[0] and group.finished):
            return []
        edges = []
        for key in differing_keys([member.settings for member in family]):
            tried = {m.settings[key] for m in family if key in m.settings}
            value = group.settings.get(key)
            is_grid = key.startswith("optimizer.") and isinstance(value, float) and len(tried) > 1
            if is_grid and value and value in (min(tried), max(tried)):  # nothing lies below zero
                edges.append(key)
        return edges


def task_settings(run: Run) -> Settings:
    return {key: value for key, value in run.settings.items() if key.startswith(TASK_KEYS)}


def make_tasks(runs: Iterable[Run]) -> list[Task]:
    trainings = [run for run in runs if run.summary.get("command") != "lr-range-test"]
    for key in "trainer.epochs", "simulations":  # a full task comes before its reduced forms
        trainings.sort(key=lambda run: run.settings.get(key, 1), reverse=True)
    trainings.sort(key=lambda run: (run.settings["dataset.name"], run.settings["model.name"]))
    tasks = []
    for members in bucketed(trainings, lambda run: frozenset(task_settings(run).items())).values():
        members.sort(key=lambda run: run.seed)
        seeds = bucketed(members, lambda run: frozenset(run.settings.items()))
        tasks.append(Task(task_settings(members[0]), [Group(same) for same in seeds.values()]))
    return tasks


def bucketed(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    buckets = defaultdict(list)
    for item in items:
        buckets[key(item)].append(item)
    return dict(buckets)


def differing_keys(all_settings: Sequence[Settings]) -> list[str]:
    keys = dict.fromkeys(key for settings in all_settings for key in settings)
    return [key for key in keys if len({settings.get(key) for settings in all_settings}) > 1]
