"""Builds a user's model and optimizer once on the CPU, to see what their code does and reads."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from bsbench.caches import per_command_dict
from bsbench.config.schema import Config, CustomOptimizer, Lstm
from bsbench.custom.build import check_custom
from bsbench.custom.conventions import takes_closure, takes_schedule
from bsbench.custom.opened_files import with_files_read
from bsbench.errors import InputError
from bsbench.optim.combined import MatrixSplit, auxiliary_groups
from bsbench.progress import quietly
from bsbench.seeds import CPU, aside
from bsbench.tasks import make_task
from bsbench.training.objective import run_once
from bsbench.training.parameters import Parameters
from bsbench.training.schedules import Budget, has_rate
from bsbench.watchdog import watchdog


@dataclass
class Rehearsal:
    files_read: dict[str, list[str]] = field(default_factory=dict)  # by group
    takes_schedule: bool | None = True  # None if that is in doubt
    has_auxiliary: bool = False  # whether Adam trains all but the hidden matrices
    in_groups: dict[str, Any] = field(default_factory=dict)  # each setting's first value
    revised: list[str] = field(default_factory=list)  # more parts of bsbench that its runs use
    has_rate: bool = True
    rate: float | None = None  # the one that it started with


_rehearsals: dict[str, Rehearsal] = per_command_dict({})


def rehearse(config: Config, build_optimizer: Callable) -> Rehearsal:
    """Return what building them shows. One rehearsal serves all the seeds and rates of a sweep."""
    rates = {"optimizer": {"lr", "weight_decay", "takes_schedule", "auxiliary_lr_ratio"}}
    key = config.model_dump_json(include={"task", "dataset", "model", "optimizer"}, exclude=rates)
    key += str(getattr(config.optimizer, "lr", None) is None)
    if key not in _rehearsals:
        check_custom(config)
        _rehearsals[key] = _rehearse(config, build_optimizer)
    return _rehearsals[key]


def _rehearse(config: Config, build_optimizer: Callable) -> Rehearsal:
    seen = Rehearsal()
    with aside(0), quietly(), closing(make_task(config, CPU)) as task:
        model, files = with_files_read(partial(_on_the_cpu, task.model, 0))
        seen.files_read["task" if config.task else "model"] = files
        if not isinstance(config.optimizer, CustomOptimizer) or model is None:
            return seen
        parameters = Parameters(model, partial(run_once, task, model))
        build = partial(_on_the_cpu, build_optimizer, parameters, Budget.of(config.trainer, 1))
        with watchdog(config.optimizer.name, config.trainer.stall_seconds):
            optimizer, seen.files_read["optimizer"] = with_files_read(build)
    if optimizer is not None:
        groups, is_recurrent = optimizer.param_groups, isinstance(config.model, Lstm)
        seen.takes_schedule, seen.has_rate = takes_schedule(optimizer), has_rate(optimizer)
        seen.has_auxiliary = seen.has_rate and bool(auxiliary_groups(optimizer))
        seen.in_groups = {k: v for group in groups[::-1] for k, v in group.items() if k != "params"}
        seen.rate = float(groups[0]["lr"]) if seen.has_rate else None
        if takes_closure(optimizer) and (any(True for _ in model.buffers()) or is_recurrent):
            seen.revised.append("closure")
        if seen.has_auxiliary and not isinstance(optimizer, MatrixSplit):
            seen.revised.append("marked_groups")
    return seen


def _on_the_cpu(build: Any, *arguments: Any) -> Any:
    """Return None if it fails, as the code may need a GPU. If it is broken, the run shows how."""
    try:
        return build(*arguments)
    except InputError:
        raise
    except Exception:
        return None
