"""Importing what `_target_` names, and checking the arguments meant for it."""

import difflib
import importlib
import inspect
import pickle
import pkgutil
import sys
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from inspect import Parameter
from pathlib import Path
from typing import Any

from bsbench.caches import per_command
from bsbench.config.schema import Custom
from bsbench.custom import notebook
from bsbench.custom.opened_files import recording
from bsbench.errors import InputError, suggest
from bsbench.processes import command_environment

Target = Callable[..., Any]


@per_command
def load_target(key: str, name: str) -> Target:
    """Import a class or function. An error inside the user's module shows its own traceback."""
    command_environment()
    if name in notebook.defined:
        return pickle.loads(notebook.defined[name].pickled)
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


def instantiated(key: str, value: Any) -> Any:
    """Build every nested `_target_` in a value, with `_partial_` and `_args_` as in Hydra."""
    if isinstance(value, list):
        return [instantiated(key, item) for item in value]
    if not isinstance(value, dict):
        return value
    inner = {name: instantiated(f"{key}.{name}", item) for name, item in value.items()}
    if "_target_" not in inner:
        return inner
    target = load_target(f"{key}._target_", inner.pop("_target_"))
    is_partial, positional = inner.pop("_partial_", False), inner.pop("_args_", [])
    return partial(target, *positional, **inner) if is_partial else target(*positional, **inner)


def class_named(key: str, value: Any) -> Target | None:
    """Return the class that a value names, unless the value is text such as a file's name."""
    parts = value.split(".") if isinstance(value, str) else []
    if len(parts) < 2 or not all(map(str.isidentifier, parts)) or Path(value).exists():
        return None
    try:
        found = load_target(key, value)
    except InputError:
        if key.endswith("optimizer"):  # which can only be a class, so this is a misspelling
            raise
        return None
    return found if inspect.isclass(found) else None


def section_targets(group: str, section: Custom) -> list[str]:
    """Return the names of all the code that a section refers to, its own first."""
    return [section.target, *_targets_in(group, section.arguments)]


def _targets_in(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from [item] if name == "_target_" else _targets_in(f"{key}.{name}", item)
    elif key.startswith("optimizer.") and class_named(key, value):
        yield value


def signature_of(target: Target) -> inspect.Signature:
    """Return a signature, even if its annotations name what only a type checker imports."""
    return inspect.signature(target, annotation_format=Format.FORWARDREF)


def named_parameters(target: Target) -> dict[str, Parameter]:
    """Return its parameters, and those that **kwargs hands to a base class or to what it makes."""
    signature = signature_of(target)
    found = dict(signature.parameters)
    if takes_any_keyword(target):
        made = target if inspect.isclass(target) else signature.return_annotation
        for base in made.__mro__ if inspect.isclass(made) else ():
            if base.__name__ not in ("Optimizer", "Module", "object"):
                for name, parameter in signature_of(base).parameters.items():
                    if parameter.default is not Parameter.empty:
                        found.setdefault(name, parameter)
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    return {name: parameter for name, parameter in found.items() if parameter.kind not in variadic}


def takes_any_keyword(target: Target) -> bool:
    parameters = signature_of(target).parameters.values()
    return any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)


def check_arguments(group: str, target: Target, given: Iterable[str], ours: Iterable[str]) -> None:
    """Refuse unknown and missing arguments. `ours` are the parameters that bsbench fills in."""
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
