"""Builds a user's model and optimizer once on the CPU, to see what their code does and reads."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from bsbench.caches import per_command_dict
from bsbench.config.schema import Config, CustomOptimizer
from bsbench.custom.build import check_custom
from bsbench.custom.opened_files import with_files_read
from bsbench.errors import InputError
from bsbench.seeds import CPU, aside
from bsbench.tasks import make_task
from bsbench.training.objective import run_once
from bsbench.training.parameters import Parameters
from bsbench.training.schedules import Budget, has_rate, is_schedule_free
from bsbench.watchdog import watchdog


@dataclass
class Rehearsal:
    files_read: dict[str, list[str]] = field(default_factory=dict)  # by group
    is_schedule_free: bool = False
    has_rate: bool = True
    rate: float | None = None  # the one that it started with


_rehearsals: dict[str, Rehearsal] = per_command_dict({})


def rehearse(config: Config, build_optimizer: Callable) -> Rehearsal:
    """Return what building them shows. One rehearsal serves all the seeds and rates of a sweep."""
    rates = {"optimizer": {"lr", "weight_decay"}}
    key = config.model_dump_json(include={"task", "dataset", "model", "optimizer"}, exclude=rates)
    key += str(getattr(config.optimizer, "lr", None) is None)
    if key not in _rehearsals:
        check_custom(config)
        _rehearsals[key] = _rehearse(config, build_optimizer)
    return _rehearsals[key]


def _rehearse(config: Config, build_optimizer: Callable) -> Rehearsal:
    seen = Rehearsal()
    with aside(0), closing(make_task(config, CPU)) as task:
        model, files = with_files_read(partial(_on_the_cpu, task.model, 0))
        seen.files_read["task" if config.task else "model"] = files
        if not isinstance(config.optimizer, CustomOptimizer) or model is None:
            return seen
        parameters = Parameters(model, partial(run_once, task, model))
        build = partial(_on_the_cpu, build_optimizer, parameters, Budget.of(config.trainer, 1))
        with watchdog(config.optimizer.name, config.trainer.stall_seconds):
            optimizer, seen.files_read["optimizer"] = with_files_read(build)
    if optimizer is not None:
        seen.is_schedule_free, seen.has_rate = is_schedule_free(optimizer), has_rate(optimizer)
        seen.rate = float(optimizer.param_groups[0]["lr"]) if seen.has_rate else None
    return seen


def _on_the_cpu(build: Any, *arguments: Any) -> Any:
    """Return None if it fails, as the code may need a GPU. If it is broken, the run shows how."""
    try:
        return build(*arguments)
    except InputError:
        raise
    except Exception:
        return None
