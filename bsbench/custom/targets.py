"""Importing what `_target_` names, and checking the arguments meant for it."""

import difflib
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable
from functools import cache
from inspect import Parameter
from pathlib import Path
from typing import Any

from bsbench.custom.opened_files import recording
from bsbench.errors import InputError, suggest

Target = Callable[..., Any]


@cache
def load_target(key: str, name: str) -> Target:
    """An error inside the user's own module is left to show its traceback."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    importlib.invalidate_caches()
    first, *rest = name.split(".")
    # Bytecode goes by a file's size and second, so it could outlive a quick edit.
    writes_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        found = _module(first)
        if found is None:
            raise InputError(
                f"{key}={name}: there is no {first}.py in this folder, and no such package."
            )
        for part in rest:
            inner = getattr(found, part, None)
            if inner is None and hasattr(found, "__path__"):
                inner = _module(f"{found.__name__}.{part}")
            if inner is None:
                raise InputError(
                    f"{key}={name}: there is no {part}. {suggest(part, _offers(found))}"
                )
            found = inner
    finally:
        sys.dont_write_bytecode = writes_bytecode
    if not callable(found):
        raise InputError(f"{key}={name} is not a class. {suggest(name, _offers(found))}")
    return found


def _module(name: str) -> Any:
    try:
        with recording():
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        return None


def _offers(holder: Any) -> list[str]:
    names = [n for n, value in vars(holder).items() if callable(value) and not n.startswith("_")]
    return names + [module.name for module in pkgutil.iter_modules(getattr(holder, "__path__", []))]


def named_parameters(target: Target) -> dict[str, Parameter]:
    """Also those that **kwargs hands on: to a base class, or to the class that a factory makes."""
    signature = inspect.signature(target)
    found = dict(signature.parameters)
    if takes_any_keyword(target):
        made = target if inspect.isclass(target) else signature.return_annotation
        for base in made.__mro__ if inspect.isclass(made) else ():
            if base.__name__ not in ("Optimizer", "Module", "object"):
                for name, parameter in inspect.signature(base).parameters.items():
                    if parameter.default is not Parameter.empty:
                        found.setdefault(name, parameter)
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    return {name: parameter for name, parameter in found.items() if parameter.kind not in variadic}


def takes_any_keyword(target: Target) -> bool:
    parameters = inspect.signature(target).parameters.values()
    return any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)


def check_arguments(group: str, target: Target, given: Iterable[str], ours: Iterable[str]) -> None:
    """`ours` are the parameters that bsbench fills in."""
    given, ours = set(given), set(ours)
    accepted = {name: p for name, p in named_parameters(target).items() if name not in ours}
    listed = ", ".join(
        name if p.default is Parameter.empty else f"{name}={p.default!r}"
        for name, p in accepted.items()
    )
    accepts = f"It accepts: {' '.join(listed.split()) or 'no arguments'}."
    title = getattr(target, "__name__", group)
    for name in sorted(given - accepted.keys()):
        # Many classes swallow whatever they are given, which would hide a misspelling.
        if not takes_any_keyword(target) or difflib.get_close_matches(name, accepted, cutoff=0.7):
            raise InputError(f"{title} takes no {group}.{name}. {accepts}")
    for name, parameter in accepted.items():
        if parameter.default is Parameter.empty and name not in given:
            plus = "" if (group, name) == ("optimizer", "lr") else "+"
            raise InputError(f"{title} needs {plus}{group}.{name}=VALUE. {accepts}")
