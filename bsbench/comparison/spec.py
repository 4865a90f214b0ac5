"""What a comparison is to do, in typed values, and the job for any of its runs."""

import hashlib
import json
import math
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from bsbench.config.roles import deciding_settings
from bsbench.config.schema import Command, Config, Job, Rules
from bsbench.config.validate import validate
from bsbench.errors import InputError
from bsbench.progress import note
from bsbench.runs.comparison import ComparisonRun, OptimizerRecord, Purpose, Record, TaskRecord
lazy from bsbench.custom.build import check_custom
lazy from bsbench.seeds import CPU
lazy from bsbench.tasks import make_task
lazy from bsbench.training import optimizer_spec
lazy from bsbench.training.optimizers import OptimizerSpec, Point
lazy from bsbench.training.schedules import EVALUATIONS_BY_DEFAULT, Budget

VAL_FRACTION = 0.2
WARM_UP = 0.05  # of the budget


@dataclass(frozen=True)
class Candidate:
    """One optimizer on one task, before any tuning."""

    job: Job
    settings: dict[str, Any]  # the same before they were checked, which blanks the unused ones
    pinned: frozenset[str] = frozenset()  # the optimizer's settings that are not to be tuned

    @cached_property
    def optimizer(self) -> OptimizerSpec:
        return optimizer_spec(self.job.config)

    @cached_property
    def space(self) -> dict[str, list]:
        return {k: values for k, values in self.optimizer.space.items() if k not in self.pinned}

    @cached_property
    def start(self) -> Point:
        """Return the first point of its search. A rate of None is left to the range test."""
        tuned = filter(None, [self.optimizer.rate, *self.space])
        return {name: self.optimizer.defaults.get(name) for name in tuned}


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

    def check(self) -> None:
        """Refuse any value that a search could try and an optimizer would not take."""
        for name, each in self.candidates.items():
            if (rate := each.optimizer.rate) in each.space:
                raise InputError(f"{name}: remove {rate} from its search. It needs no list.")
            for other in [
                {},
                *({k: value} for k, values in each.space.items() for value in values),
            ]:
                check_custom(self.job(self.run(name, "trial", 0, each.start | other)).config)

    def run(
        self, optimizer: str, purpose: Purpose, seed: int, point: Point, **more: Any
    ) -> ComparisonRun:
        return ComparisonRun(
            task=self.name, optimizer=optimizer, purpose=purpose, seed=seed, point=point, **more
        )

    def job(self, run: ComparisonRun) -> Job:
        """Return the job for a run. On any share of the budget, it has a whole schedule."""
        candidate, budget = self.candidates[run.optimizer], self.data.budget
        base, optimizer = candidate.settings, candidate.optimizer
        steps = max(round(run.share * budget.steps), 1)
        warm_up = {"warmup_steps": round(self.warm_up * steps), "warmup_epochs": 0.0}
        epochs = base["optimizer"].get("max_passes") or budget.steps / budget.steps_per_epoch
        # A value that is the class's own is left to it, as a plain run would leave it.
        point = {
            k: v for k, v in run.point.items() if k == optimizer.rate or v != candidate.start[k]
        }

        trainer = base["trainer"] | {"score_test": "last" if run.purpose == "final" else False}
        every = candidate.job.config.trainer.eval_every
        if optimizer.is_full_batch:  # it gets as many examples' gradients as the others
            steps, every = math.ceil(run.share * epochs), None
        if optimizer.is_full_batch or run.share != 1:
            trainer["steps"] = steps
        every = every or math.ceil(steps / EVALUATIONS_BY_DEFAULT)
        changes = {
            "seed": run.seed,
            "dataset": base["dataset"] | {"val_fraction": self.data.val_fraction},
            "optimizer": base["optimizer"] | optimizer.settings_at(point, run.share * epochs),
            "scheduler": base["scheduler"] | warm_up,
            "trainer": trainer | {"eval_every": every if run.purpose == "final" else steps},
        }
        command: Command = "lr-range-test" if run.purpose == "range test" else "train"
        config = validate(base | changes, command)
        return replace(candidate.job, command=command, config=config, purpose=run.purpose)


@dataclass(frozen=True)
class ComparisonSpec:
    name: str  # unless the rules have one
    tasks: list[TaskSpec]
    baseline: str
    launcher: dict[str, Any] = field(default_factory=dict)  # as Hydra's `hydra.launcher`
    command: list[str] = field(default_factory=list)  # the arguments that repeat it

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

    @cached_property
    def tuning_seed(self) -> int:
        return self.jobs[0].config.seed

    @property
    def seeds(self) -> list[int]:
        return [self.tuning_seed + 1 + number for number in range(self.rules.seeds)]

    def record(self) -> Record:
        tasks, digests = {}, []
        for task in self.tasks:
            optimizers = {}
            for name, each in task.candidates.items():
                rate, description = each.optimizer.rate, each.optimizer.description
                optimizers[name] = OptimizerRecord(
                    rate=rate, space=each.space, description=description
                )
                what = [
                    task.name,
                    task.data.fingerprint,
                    task.warm_up,
                    task.rules.tune_on,
                    each.space,
                ]
                digests.append(_digest(each.job.config, name, self.baseline, *what))
            if task.rules.speedup:
                digests.append(f"speed-ups on {task.name}")
            tasks[task.name] = TaskRecord(
                tune_on=task.rules.tune_on, steps=task.data.budget.steps, optimizers=optimizers
            )
        return Record(
            name=self.rules.name or self.name,
            command=self.command,
            baseline=self.baseline,
            trials=self.rules.trials,
            tuning_seed=self.tuning_seed,
            seeds=self.seeds,
            tasks=tasks,
            digests=digests,
        )


def _digest(config: Config, *more: Any) -> str:
    content = json.dumps([deciding_settings(config.plain()), *more], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:16]
