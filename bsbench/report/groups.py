"""Which runs may be averaged, which may be compared, and which settings are chosen."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bsbench.config.roles import Settings
from bsbench.config.schema import Role
from bsbench.report.load import Run, axis_of, role
from bsbench.report.statistics import MIN_PAIRS, Interval, mean_interval
from bsbench.runs.folder import Metric
from bsbench.runs.identity import REVISIONS

ABSENT = object()  # which is not the same as null
ROUNDING = 1e-6  # of a score: what a change in the order of a sum can do to it


class Optimizer(NamedTuple):
    """Two classes of one name are different optimizers, and so are two versions of one."""

    name: str
    target: str
    version: str  # of the user's code, or of a part of ours that has been revised since


@dataclass(frozen=True, eq=False)
class Group:
    """Runs that differ in nothing but the seed."""

    runs: list[Run]

    @property
    def settings(self) -> Settings:
        return self.runs[0].settings

    @cached_property
    def optimizer(self) -> Optimizer:
        settings, summary = self.settings, self.runs[0].summary
        versions = (
            [f"code {settings['optimizer_code'][-8:]}"] if "optimizer_code" in settings else []
        )
        for part, latest in REVISIONS.items():
            key = f"{part}_revision"
            if summary.get(key, latest) < latest and role(key) is Role.METHOD:
                versions.append(f"{part.replace('_', ' ')} revision {summary[key]}")
        target = settings.get("optimizer._target_", "")
        return Optimizer(settings["optimizer.name"], target, ", ".join(versions))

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
        """The last values, indexed so that equal labels had the same start and data."""
        if self.finished and self.finished[0].networks is not None and column in self.networks:
            return self.networks[column]
        values = {r.seed: r.metrics[column].iat[-1] for r in self.finished if column in r.metrics}
        return pd.Series(values, dtype=float)

    def curves(self, column: str) -> pd.DataFrame:
        """[epoch or step, seed]. A run that stopped early keeps its last value."""
        return pd.DataFrame({run.seed: run.metrics[column] for run in self.finished}).ffill()

    def costs(self, column: str) -> pd.Series:
        """Per network; infinite where it missed the error goal."""
        return self.networks[column].where(self.networks["status"] == "goal_met", math.inf)


@dataclass(frozen=True, eq=False)
class FoldChoice(Group):
    """Each fold's network with the settings that its own validation rows prefer.

    One fold's validation rows are another's test rows, so they must not be pooled. The runs are
    those of the settings that were picked most often.
    """

    picked: pd.DataFrame
    picks: Counter[Group]

    @cached_property
    def networks(self) -> pd.DataFrame:
        return self.picked


@dataclass(frozen=True, eq=False)
class Task:
    """Groups that may be compared."""

    settings: Settings
    groups: list[Group]

    @cached_property
    def runs(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs]

    @cached_property
    def metric(self) -> Metric:
        return next((run.metric for run in self.runs if run.metric), Metric("loss", False))

    @property
    def sign(self) -> int:
        """Times this, higher is better."""
        return 1 if self.metric.higher_is_better else -1

    @property
    def axis(self) -> str:
        return axis_of(self.settings)

    def column(self, split: str) -> str:
        return f"{split}_{self.metric.name}"

    def has(self, column: str) -> bool:
        finished = [run for group in self.groups for run in group.finished]
        return bool(finished) and all(column in run.metrics for run in finished)

    @cached_property
    def scale(self) -> int:
        """Accuracies are shown in percent, unless a user's task has already made them that."""
        is_share = all((run.summary.get("test_accuracy") or 0) <= 1 for run in self.runs)
        return 100 if self.metric.name == "accuracy" and is_share else 1

    @cached_property
    def typical_score(self) -> float:
        """The size of the best row's, which sets how many digits are shown."""
        score = abs(self.shown[0].final(self.column(self.headline)).mean())
        return score * self.scale if math.isfinite(score) else 1.0

    @cached_property
    def has_validation(self) -> bool:
        return bool(self.settings.get("dataset.val_fraction")) or self.has(self.column("val"))

    @cached_property
    def headline(self) -> str:
        """The split that a table shows. While the user is tuning, test scores stay out of sight."""
        if self.settings.get("trainer.score_test") == "false":
            return "val" if self.has_validation else "train"
        if not self.settings.get("dataset.val_fraction"):
            return "test"
        could_be_judged = any(len(g.final(self.column("val"))) >= MIN_PAIRS for g in self.chosen)
        return "test" if could_be_judged else "val"

    @property
    def has_goal(self) -> bool:
        return bool(self.settings.get("trainer.error_goal") and self.settings.get("dataset.folds"))

    @property
    def overlap(self) -> float:
        if not self.settings.get("dataset.folds"):
            return 0.0
        training_share = 1 - self.settings.get("dataset.val_fraction", 0)
        return 1 / ((self.settings["dataset.folds"] - 1) * training_share)

    def resolution(self, column: str, values: pd.Series) -> float:
        """One example's share, if the score counts examples."""
        split, summary = column.partition("_")[0], self.runs[0].summary
        summary = next((run.summary for run in self.runs if "rows" in run.summary), summary)
        rows = summary.get(f"{split}_rows", 0)
        if folds := self.settings.get("dataset.folds"):
            rows = min(
                summary.get("rows", 0) / folds, self.settings["dataset.limit_test"] or math.inf
            )
        counts = rows * values.to_numpy(float) / (100 if values.max() > 1 else 1)
        is_count = column.endswith("accuracy") or np.allclose(counts, counts.round(), 0, 1e-3)
        if rows and is_count and not column.endswith(("loss", "perplexity")):
            return (100 if values.max() > 1 else 1) / rows
        return ROUNDING * float(values.abs().max())

    def estimate(self, group: Group, split: str | None = None) -> Interval:
        column = self.column(split or self.headline)
        values = group.final(column)
        return mean_interval(values, self.overlap, self.resolution(column, values))

    def paired(self, column: str, ours: pd.Series, theirs: pd.Series) -> Interval:
        """The difference, over the seeds or networks that both have."""
        if not (len(ours) and len(theirs)):
            return mean_interval([])
        ours, theirs = ours.align(theirs, join="inner")
        resolution = self.resolution(column, pd.concat([ours, theirs]))
        return mean_interval(ours - theirs, self.overlap, resolution)

    def difference(self, group: Group, other: Group) -> Interval:
        column = self.column(self.headline)
        return self.paired(column, group.final(column), other.final(column))

    @cached_property
    def families(self) -> dict[Optimizer, list[Group]]:
        """Each optimizer's groups, one per setting that was tried."""
        return bucketed(self.groups, lambda group: group.optimizer)

    @cached_property
    def choices(self) -> dict[Optimizer, Group | None]:
        """Each optimizer's one setting, or its best on validation data, if that can be told."""
        return {optimizer: self._choose(family) for optimizer, family in self.families.items()}

    @cached_property
    def chosen(self) -> list[Group]:
        """With all the settings of an optimizer for which none could be chosen."""
        options = ([c] if (c := self.choices[o]) else f for o, f in self.families.items())
        return [group for groups in options for group in groups]

    @cached_property
    def shown(self) -> list[Group]:
        """The same, best first."""
        return self.ranked(self.chosen, self.headline)

    def ranked(self, groups: Iterable[Group], split: str) -> list[Group]:
        def merit(group: Group) -> tuple[bool, bool, float]:
            mean = self.sign * group.final(self.column(split)).mean()
            # The mean of a group that diverged leaves its worst seeds out.
            return bool(group.finished), not group.diverged, np.nan_to_num(mean, nan=-math.inf)

        return sorted(groups, key=merit, reverse=True)

    def rival(self, group: Group) -> Group | None:
        others = (g for g in self.shown if g.optimizer != group.optimizer and g.finished)
        return next(others, None) if group.finished else None

    def trials(self, group: Group) -> int:
        tried = [g for g in self.families[group.optimizer] if g.finished or g.diverged]
        return max(len(tried), 1)

    def edges(self, group: Group) -> list[str]:
        """The settings in which a chosen group lies at an end of the grid that was tried."""
        family = self.families[group.optimizer]
        if group is not self.choices[group.optimizer] or not group.finished:
            return []
        edges = []
        for key in differing_keys([member.settings for member in family]):
            tried = {v for m in family if isinstance(v := m.settings.get(key), int | float)}
            value = group.settings.get(key)
            is_grid = key.startswith("optimizer.") and isinstance(value, float) and len(tried) > 1
            if is_grid and value and value in (min(tried), max(tried)):  # nothing lies below zero
                edges.append(key)
        return edges

    def _choose(self, family: list[Group]) -> Group | None:
        if len(family) == 1:
            return family[0]
        finished = [group for group in family if group.finished]
        candidates = [group for group in finished if not group.diverged] or finished
        if not self.has_validation or not candidates:
            return None
        # In the order of their settings, so that no tie goes by a folder's name.
        candidates.sort(key=lambda group: sorted(map(str, group.settings.items())))
        scores = [self.sign * group.final(self.column("val")) for group in candidates]
        shared = reduce(pd.Index.intersection, (score.index for score in scores))
        if shared.empty:  # a lucky seed could pass for a good setting
            return None
        merits = np.nan_to_num([score[shared] for score in scores], nan=-math.inf)
        # The loss settles a tie.
        losses = [group.final("val_loss").reindex(shared).fillna(0) for group in candidates]
        if candidates[0].finished[0].networks is None or len(candidates) == 1:
            return candidates[np.lexsort((np.mean(losses, 1), -merits.mean(1)))[0]]
        best = np.lexsort((np.array(losses), -merits), axis=0)[0]
        picked = [group.networks.loc[shared[best == n]] for n, group in enumerate(candidates)]
        picks = Counter(candidates[n] for n in best)
        return FoldChoice(picks.most_common(1)[0][0].runs, pd.concat(picked).loc[shared], picks)


def task_settings(run: Run) -> Settings:
    return {key: value for key, value in run.settings.items() if role(key) is Role.TASK}


def make_tasks(runs: Iterable[Run]) -> list[Task]:
    trainings = [run for run in runs if run.summary.get("command") != "lr-range-test"]
    for key in "trainer.steps", "trainer.epochs", "simulations":  # full before reduced
        trainings.sort(key=lambda run: run.settings.get(key) or 0, reverse=True)
    trainings.sort(key=lambda run: (run.settings["dataset.name"], run.settings["model.name"]))
    tasks = []
    for members in bucketed(trainings, lambda run: frozenset(task_settings(run).items())).values():
        members.sort(key=lambda run: run.seed)
        seeds = bucketed(members, lambda run: frozenset(run.settings.items()))
        tasks.append(Task(task_settings(members[0]), [Group(same) for same in seeds.values()]))
    return tasks


def bucketed[T](items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    buckets = defaultdict(list)
    for item in items:
        buckets[key(item)].append(item)
    return dict(buckets)


def differing_keys(all_settings: Sequence[Settings]) -> list[str]:
    keys = dict.fromkeys(key for settings in all_settings for key in settings)
    return [key for key in keys if len({each.get(key, ABSENT) for each in all_settings}) > 1]
