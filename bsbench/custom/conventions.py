"""Tell from a built optimizer how its authors mean it to be used."""

import inspect
import os
import re
import socket
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any

from torch import distributed
from torch.optim import Optimizer

from bsbench.config.schema import CustomOptimizer
from bsbench.custom.targets import signature_of
from bsbench.errors import InputError, suggest
from bsbench.optim.combined import parts_of

SCHEDULE_FREE = re.compile(r"(?i:schedule_?free)|\bSF[A-Z]")
FOR_THE_LOOP = re.compile(r"^update_|^(?!get|is_|has_|reset|zero|_).*(hessian|curvature|fisher)")


def takes_closure(optimizer: Optimizer, settings: Any = None) -> bool:
    """Return whether its step insists on a closure, or its settings ask for one."""
    closure = signature_of(parts_of(optimizer)[0].step).parameters.get("closure")
    insists = closure is not None and closure.default is closure.empty
    return insists or getattr(settings, "closure", False)


def parts_with_modes(optimizer: Optimizer) -> list[Any]:
    """Return the parts that have `train()` and `eval()`, to be scored at other weights."""
    return [
        part
        for part in parts_of(optimizer)
        if all(callable(getattr(part, mode, None)) for mode in ("train", "eval"))
    ]


def is_named_schedule_free(target: Any) -> bool:
    """Return whether a class, one of its bases or a function says that it is schedule-free."""
    return any(
        SCHEDULE_FREE.search(f"{getattr(each, '__module__', '')}.{getattr(each, '__name__', '')}")
        for each in getattr(target, "__mro__", [target])
    )


def takes_schedule(optimizer: Optimizer) -> bool | None:
    """Return None if that is in doubt, as averaging the weights needs modes too."""
    if any(is_named_schedule_free(type(part)) for part in parts_of(optimizer)):
        return False
    steps = [inspect.unwrap(type(part).step) for part in parts_with_modes(optimizer)]
    return True if all(step.__module__.startswith("torch.optim") for step in steps) else None


def check_extra_calls(optimizer: Optimizer, settings: CustomOptimizer) -> None:
    """Refuse to run without a method that its authors' training loop must be meant to call."""
    asked, parts = settings.call_every or {}, parts_of(optimizer)
    methods = {name: part for part in parts for name in dir(type(part)) if _is_plain(part, name)}
    for name in asked.keys() - methods.keys():
        raise InputError(
            f"optimizer.call_every: {settings.name} has no method {name} that takes no arguments. "
            + suggest(name, (each for each in methods if not each.startswith("_")))
        )
    for name, part in methods.items():
        if FOR_THE_LOOP.search(name) and name not in {*asked, *_names_used_by(type(part))}:
            raise InputError(
                f"{settings.name} has a method {name}, which its step never calls. To have it "
                f"called after every tenth backward pass, add 'optimizer.call_every={{{name}:10}}'"
                ". If it needs no calling, give 0 in place of 10."
            )


def _is_plain(part: Any, name: str) -> bool:
    """Return whether this is a method that can be called without arguments."""
    if not inspect.isfunction(inspect.getattr_static(type(part), name, None)):
        return False
    try:
        signature_of(getattr(part, name)).bind()
    except TypeError:
        return False
    return True


def _names_used_by(cls: type) -> Iterator[str]:
    members = (member for base in cls.__mro__ for member in vars(base).values())
    waiting = [inspect.unwrap(each).__code__ for each in members if inspect.isfunction(each)]
    for code in waiting:
        yield from code.co_names
        waiting += [each for each in code.co_consts if isinstance(each, CodeType)]


@cache
def offer_process_group() -> None:
    """Make a process group of one when an optimizer first asks for the group, if there is none.

    Making it beforehand would send every optimizer that merely checks down its distributed path.
    """
    c10d = distributed.distributed_c10d
    default_group = c10d._get_default_group

    def on_demand() -> Any:
        if not distributed.is_initialized():
            os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])  # loopback
            distributed.init_process_group(
                "gloo", store=distributed.HashStore(), rank=0, world_size=1
            )
        return default_group()

    c10d._get_default_group = on_demand
