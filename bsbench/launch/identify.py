"""What only a job's machine can tell: its data's content, and what the user's code is and does."""

from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from bsbench.config.schema import Config, Custom, CustomOptimizer, Job, PlainSchedule
from bsbench.custom.build import check_custom
from bsbench.custom.fingerprint import code_facts
from bsbench.custom.opened_files import with_files_read
from bsbench.custom.optimizer import OptimizerCall
from bsbench.custom.targets import targets_in
from bsbench.errors import InputError
from bsbench.runs.identity import Facts
from bsbench.seeds import CPU, aside
from bsbench.tasks import make_task
from bsbench.training.objective import run_once
from bsbench.training.optimizers import build_optimizer
from bsbench.training.parameters import Parameters
from bsbench.training.schedules import Budget, has_rate, is_schedule_free


@dataclass
class Rehearsal:
    """What building the user's model and optimizer showed."""

    files_read: dict[str, list[str]] = field(default_factory=dict)  # by group
    is_schedule_free: bool = False
    has_rate: bool = True
    rate: float | None = None  # the one that it started with


_rehearsals: dict[str, Rehearsal] = {}


def content_facts(config: Config) -> Facts:
    check_custom(config)  # before any data is read
    facts = {"data_fingerprint": make_task(config, CPU).fingerprint}
    for group in "task", "model", "optimizer":
        if isinstance(section := getattr(config, group), Custom):
            files = rehearse(config).files_read.get(group, [])
            facts |= code_facts(
                group, [section.target, *targets_in(group, section.arguments)], files
            )
    return facts


def with_own_schedule(job: Job, by_class: bool = False) -> Job:
    """The default decay would spoil a schedule-free optimizer, and one with a schedule of its own.

    `by_class` goes by the optimizer's class alone, and so needs no data.
    """
    config, optimizer = job.config, job.config.optimizer
    if not (config.scheduler and isinstance(optimizer, CustomOptimizer)):
        return job
    if job.names_scheduler and not optimizer.own_schedule:
        return job
    call = OptimizerCall(optimizer)
    seen = Rehearsal() if by_class else rehearse(config)
    if optimizer.own_schedule or call.lengths or not seen.has_rate:
        constant = PlainSchedule(name="constant", warmup_epochs=0.0)
    elif is_schedule_free(call.target) or seen.is_schedule_free:
        warm_up = config.scheduler.model_dump(include={"warmup_epochs", "warmup_steps"})
        constant = PlainSchedule(name="constant", **warm_up)
    else:
        return job
    return replace(job, config=config.replace(scheduler=constant))


def rehearse(config: Config) -> Rehearsal:
    """On the CPU, and once for all the seeds and rates of a sweep."""
    rates = {"optimizer": {"lr", "weight_decay"}}
    key = config.model_dump_json(include={"task", "dataset", "model", "optimizer"}, exclude=rates)
    key += str(getattr(config.optimizer, "lr", None) is None)
    if key not in _rehearsals:
        check_custom(config)
        _rehearsals[key] = _rehearse(config)
    return _rehearsals[key]


def _rehearse(config: Config) -> Rehearsal:
    seen = Rehearsal()
    with aside(0), closing(make_task(config, CPU)) as task:
        model, files = with_files_read(partial(_on_the_cpu, task.model, 0))
        seen.files_read["task" if config.task else "model"] = files
        if not isinstance(config.optimizer, CustomOptimizer) or model is None:
            return seen
        parameters = Parameters(model, partial(run_once, task, model))
        build = partial(
            _on_the_cpu, build_optimizer, config, parameters, Budget.of(config.trainer, 1)
        )
        optimizer, seen.files_read["optimizer"] = with_files_read(build)
    if optimizer is not None:
        seen.is_schedule_free, seen.has_rate = is_schedule_free(optimizer), has_rate(optimizer)
        seen.rate = float(optimizer.param_groups[0]["lr"]) if seen.has_rate else None
    return seen


def _on_the_cpu(build: Any, *arguments: Any) -> Any:
    """The code may need a GPU. If it is broken instead, the run itself will show how."""
    try:
        return build(*arguments)
    except InputError:
        raise
    except Exception:
        return None
