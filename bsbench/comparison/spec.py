"""What a comparison is to do, in typed values, and the job for any of its runs."""

import hashlib
import json
import math
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from bsbench.caches import per_command_dict
from bsbench.comparison.space import (
    DECAY_IN_GRADIENT,
    DECOUPLED_DECAY,
    Space,
    is_number,
    size_of,
    usual_range,
    values_at,
)
from bsbench.config.roles import deciding_settings
from bsbench.config.schema import Config, Job, Rules
from bsbench.config.validate import validate
from bsbench.errors import InputError
from bsbench.processes import call_in_child
from bsbench.progress import note
from bsbench.runs.comparison import (
    FORMAT,
    TRIALS_FOLDER,
    ComparisonRun,
    OptimizerRecord,
    Purpose,
    Record,
    TaskRecord,
)
lazy from bsbench.custom import notebook
lazy from bsbench.custom.build import check_custom
lazy from bsbench.seeds import CPU
lazy from bsbench.tasks import make_task
lazy from bsbench.training import optimizer_spec
lazy from bsbench.training.decay import adds_decay_to_gradient
lazy from bsbench.training.optimizers import OptimizerSpec, Point
lazy from bsbench.training.schedules import EVALUATIONS_BY_DEFAULT, Budget

VAL_FRACTION = 0.2
WARM_UP = 0.05  # of the budget
NO_RATE = "rate was not found"
PROBE_SECONDS = 60.0
SHARES_TO_CHECK = [number / 16 for number in range(17)]  # which reach every value of a short list

_probed: dict[str, bool] = per_command_dict({})  # by an optimizer's settings, for all tasks


@dataclass(frozen=True)
class Candidate:
    """One optimizer on one task, before any tuning."""

    job: Job
    settings: dict[str, Any]  # the same before they were checked, which blanks the unused ones
    ranges: Space = field(default_factory=dict)  # the user's, which add to the usual ones
    pinned: frozenset[str] = frozenset()  # the settings that are not to be tuned
    may_tune: bool = True
    is_listed: bool = True  # if not, it is a stored rival that the suite adds

    @cached_property
    def optimizer(self) -> OptimizerSpec:
        return optimizer_spec(self.job.config)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the user's class, which another machine has yet to import."""
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    @property
    def rate(self) -> str | None:
        return self.optimizer.rate if self.may_tune else None

    @property
    def hides_its_rate(self) -> bool:
        """Return whether tuning may miss its rate. A range that the user gave may be for that."""
        return self.may_tune and self.optimizer.hides_its_rate and not self.ranges

    @property
    def is_tuned(self) -> bool:
        return bool(self.rate or size_of(self.space))

    @cached_property
    def has_untuned_runs(self) -> bool:
        """Return whether it can run as it comes, and would then differ from its final runs."""
        try:
            check_custom(self.job.config)
        except InputError:  # its rate has no default
            return False
        return self.is_tuned

    @cached_property
    def space(self) -> Space:
        if not self.may_tune:
            return {}
        free = {k: v for k, v in self.optimizer.arguments.items() if k not in self.pinned}
        space: Space = {k: found for k, v in free.items() if (found := usual_range(k, v))}
        if "weight_decay" in free.keys() - self.ranges.keys():
            space["weight_decay"] = (
                DECAY_IN_GRADIENT if self._decays_gradient() else DECOUPLED_DECAY
            )
        return space | {name: each for name, each in self.ranges.items() if name not in self.pinned}

    @property
    def untuned(self) -> list[str]:
        """Return the numeric settings that no search moves, and that the user has not set."""
        known = {self.optimizer.rate, *self.space, *self.pinned}
        return [
            name
            for name, value in self.optimizer.arguments.items()
            if name not in known
            and all(map(_is_finite, value if isinstance(value, list) and value else [value]))
        ]

    def _decays_gradient(self) -> bool:
        """Try it at the middle of the usual ranges. If it cannot be tried, take it as decoupled."""
        usual = {
            k: found for k, v in self.optimizer.arguments.items() if (found := usual_range(k, v))
        }
        point = values_at(usual, [0.5] * size_of(usual))  # type: ignore[arg-type]
        point |= {self.rate: self.optimizer.usual_rate} if self.rate else {}
        optimizer = self.settings["optimizer"] | self.optimizer.settings_at(point, 1)
        config = validate(self.settings | {"optimizer": optimizer}, "train")
        if (key := config.optimizer.model_dump_json()) not in _probed:
            probe = partial(adds_decay_to_gradient, config, dict(notebook.defined))
            is_users = "_target_" in optimizer
            _probed[key] = call_in_child(probe, False, PROBE_SECONDS) if is_users else probe()
        return _probed[key]


class TaskData(NamedTuple):
    """What only reading a task's data can tell."""

    budget: Budget
    val_fraction: float
    fingerprint: str


@dataclass(frozen=True)
class TaskSpec:
    """A task, with the budget, warm-up and validation split that all optimizers share on it."""

    name: str
    candidates: dict[str, Candidate]
    rules: Rules
    sets_warm_up: bool = False  # if not, it gets the usual one

    @cached_property
    def data(self) -> TaskData:
        config = next(iter(self.candidates.values())).job.config
        with closing(make_task(config, CPU)) as task:
            if "val" not in task.splits:
                config = config.with_keys({"dataset.val_fraction": VAL_FRACTION})
        with closing(make_task(config, CPU)) as task:
            if description := task.describe()[0]:
                note(description)
            train = task.splits["train"]
            budget = Budget.of(
                config.trainer, train.batch_count(config.trainer.batch_size or train.size)
            )
            return TaskData(budget, config.dataset.val_fraction, task.fingerprint)

    @property
    def warm_up(self) -> float:
        """Return the warm-up as a share of the budget."""
        if not self.sets_warm_up:
            return WARM_UP
        given, budget = next(iter(self.candidates.values())).settings["scheduler"], self.data.budget
        return (
            given["warmup_steps"] or given["warmup_epochs"] * budget.steps_per_epoch
        ) / budget.steps

    @cached_property
    def seeds(self) -> list[int]:
        first = next(iter(self.candidates.values())).job.config.seed + 1
        return list(range(first, first + self.rules.seeds))

    def check(self) -> None:
        """Refuse any range whose ends an optimizer's settings or signature would not take."""
        for name, each in self.candidates.items():
            if (rate := each.optimizer.rate) in each.ranges:
                raise InputError(f"{name}: remove the range of {rate}. It is tuned without one.")
            start = {each.rate: each.optimizer.usual_rate} if each.rate else {}
            for share in SHARES_TO_CHECK:
                point = start | values_at(each.space, [share] * size_of(each.space))
                check_custom(self.job(self.run(name, 0, "trial", 0, point)).config)

    def run(
        self, optimizer: str, search: int, purpose: Purpose, seed: int, point: Point, **more: Any
    ) -> ComparisonRun:
        own = {"task": self.name, "optimizer": optimizer, "search": search, "purpose": purpose}
        return ComparisonRun(**own, seed=seed, point=point, **more)  # type: ignore[arg-type]

    def job(self, run: ComparisonRun) -> Job:
        """Return the job for a run. On any share of the budget, it has a whole schedule."""
        candidate, budget = self.candidates[run.optimizer], self.data.budget
        base, optimizer = candidate.settings, candidate.optimizer
        steps = max(round(run.share * budget.steps), 1)
        warm_up = {"warmup_steps": round(self.warm_up * steps), "warmup_epochs": 0.0}
        epochs = base["optimizer"].get("max_passes") or budget.steps / budget.steps_per_epoch

        is_scored = run.purpose in ("final", "untuned")
        trainer = base["trainer"] | {"score_test": "last" if is_scored else False}
        every = candidate.job.config.trainer.eval_every
        if optimizer.is_full_batch:  # it gets as many examples' gradients as the others
            steps, every = math.ceil(run.share * epochs), None
        if optimizer.is_full_batch or run.share != 1:
            trainer["steps"] = steps
        every = every or math.ceil(steps / EVALUATIONS_BY_DEFAULT)
        changes: dict[str, Any] = {
            "seed": run.seed,
            "dataset": base["dataset"] | {"val_fraction": self.data.val_fraction},
            "optimizer": base["optimizer"] | optimizer.settings_at(run.point, run.share * epochs),
            "scheduler": base["scheduler"] | warm_up,
            "trainer": trainer | {"eval_every": every if is_scored else steps},
        }
        if run.purpose != "final":
            changes["output_dir"] = candidate.job.config.output_dir / TRIALS_FOLDER
        config, reference = validate(base | changes, "train"), self.rules.reference
        return replace(candidate.job, config=config, purpose=run.purpose, takes_reference=reference)


@dataclass(frozen=True)
class ComparisonSpec:
    name: str  # unless the rules have one
    tasks: list[TaskSpec]
    baseline: str
    launcher: dict[str, Any] = field(default_factory=dict)  # as Hydra's `hydra.launcher`
    command: list[str] = field(default_factory=list)  # the arguments that repeat it
    stored: list[str] = field(default_factory=list)  # optimizers whose runs bsbench should have

    @property
    def rules(self) -> Rules:
        """Return the first task's rules, whose trials, seeds and name hold for every task."""
        return self.tasks[0].rules

    @property
    def jobs(self) -> list[Job]:
        """Return each optimizer's untuned job on each task."""
        return [each.job for task in self.tasks for each in task.candidates.values()]

    @property
    def output_dir(self) -> Path:
        return self.jobs[0].config.output_dir

    def record(self) -> Record:
        tasks, digests = {}, []
        for task in self.tasks:
            optimizers = {}
            for name, each in task.candidates.items():
                optimizers[name] = OptimizerRecord(
                    rate=each.rate,
                    space={key: str(values) for key, values in each.space.items() if values.size},
                    untuned=each.untuned if each.may_tune else [],
                    description=each.optimizer.description,
                    objection=NO_RATE if each.hides_its_rate else "",
                    is_listed=each.is_listed,
                )
                what = [task.name, task.data.fingerprint, task.warm_up, task.rules.tune_on]
                ranges = repr([each.ranges, sorted(each.pinned)])
                digests.append(_digest(each.job.config, name, self.baseline, ranges, *what))
            if task.rules.speedup:
                digests.append(f"speed-ups on {task.name}")
            steps, tune_on = task.data.budget.steps, task.rules.tune_on
            tasks[task.name] = TaskRecord(
                tune_on=tune_on, steps=steps, seeds=task.seeds, optimizers=optimizers
            )
        return Record(
            format=FORMAT,
            name=self.rules.name or self.name,
            command=self.command,
            baseline=self.baseline,
            trials=self.rules.trials,
            tasks=tasks,
            digests=digests,
        )


def _digest(config: Config, *more: Any) -> str:
    content = json.dumps([deciding_settings(config.plain()), *more], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def _is_finite(value: Any) -> bool:
    return is_number(value) and math.isfinite(value)
