"""Classes and functions that no module holds, such as a notebook's. They go by `__main__.NAME`.

Other processes get them pickled. With no file to hash, their identity is a digest of their bytecode
and of every value that they use.
"""

import dis
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from bsbench.caches import per_command_dict
from bsbench.config.schema import Definition
from bsbench.custom.loose_state import tensor_bytes
from bsbench.errors import InputError

MAIN = "__main__"
# These are part of every class, and do not change what it does.
CLASS_NOISE = {
    "__dict__",
    "__weakref__",
    "__doc__",
    "__firstlineno__",
    "_abc_impl",
    "__slotnames__",
}

defined: dict[str, Definition] = per_command_dict({})  # by dotted name


def dotted_name(target: Callable) -> str:
    """Return the name that a command would take for a class or function, and keep any without."""
    name = getattr(getattr(target, "func", target), "__name__", "")  # a partial has its function's
    if module := _home(target):
        packages = (module.rsplit(".", cut)[0] for cut in range(module.count("."), -1, -1))
        names = target.__qualname__
        return next(f"{each}.{names}" for each in packages if _lookup(each, names) is target)
    if not callable(target) or not name.isidentifier():
        raise InputError(f"{target!r} must be a class, a function made with def, or a name.")
    modules: set[str] = set()
    try:
        pickled = cloudpickle.dumps(target)
        digest = hashlib.sha256(repr(list(_describe(target, modules, {}))).encode()).hexdigest()
    except Exception as error:
        raise InputError(
            f"{name} cannot be sent to another process ({error}). Make that value inside one of "
            "its methods, or move the code to a file."
        ) from error
    definition = Definition(pickled, digest, sorted(modules))
    if defined.setdefault(f"{MAIN}.{name}", definition).digest != digest:
        raise InputError(f"Two different things are called {name}. Rename one of them.")
    return f"{MAIN}.{name}"


def _lookup(module: str, qualified_name: str) -> Any:
    found = sys.modules.get(module)
    for part in qualified_name.split("."):
        found = getattr(found, part, None)
    return found


def _home(value: Any) -> str | None:
    """Return the module from which another process can import a class or function."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (isinstance(module, str) and isinstance(name, str)) or module == MAIN:
        return None
    return module if _lookup(module, name) is value else None


def _describe(value: Any, modules: set[str], seen: dict[int, tuple[int, Any]]) -> Iterator[Any]:
    """Yield what a value consists of, the same in every process, and note the modules it uses."""
    if isinstance(value, str | bytes | int | float | complex | None) or value is ...:
        yield value
    elif module := value.__name__ if isinstance(value, ModuleType) else _home(value):
        modules.add(module.partition(".")[0])
        yield module, getattr(value, "__qualname__", "")
    elif id(value) in seen:
        yield "again", seen[id(value)][0]
    elif isinstance(value, set | frozenset):  # whose order differs between processes
        yield sorted(repr(list(_describe(item, modules, dict(seen)))) for item in value)
    else:
        seen[id(value)] = len(seen), value  # which keeps its id from being used again
        parts = _parts(value, modules)
        yield type(value).__name__, len(parts)
        for part in parts:
            yield from _describe(part, modules, seen)


def _parts(value: Any, modules: set[str]) -> list[Any]:
    match value:
        case type():
            members = {
                # On first use torch wraps `step`, also one that is inherited.
                name: member.__wrapped__ if getattr(member, "hooked", False) is True else member
                for name, member in vars(value).items()
                if name not in CLASS_NOISE and not name.startswith("__annotat")
            }
            inherited = [getattr(base, "step", None) for base in value.__bases__]
            if members.get("step") in [*inherited, *map(inspect.unwrap, filter(None, inherited))]:
                members.pop("step", None)
            return [value.__name__, value.__bases__, members]
        case FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            parts = [value.__code__, value.__defaults__, value.__kwdefaults__, cells]
            if (home := value.__globals__.get("__name__", MAIN)) != value.__module__:
                return [*parts, sys.modules.get(home)]  # a library's wrapper, such as no_grad's
            scope = value.__globals__
            modules |= {name.partition(".")[0] for name in _names(value.__code__, "IMPORT_NAME")}
            used = _names(value.__code__, "LOAD_GLOBAL", "LOAD_NAME")
            return [*parts, {name: scope[name] for name in sorted(used) if name in scope}]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget, value.fset]
        case torch.Tensor():  # whose pickle holds its address
            digest = hashlib.sha256(tensor_bytes(value)).digest()
            return [str(value.dtype), tuple(value.shape), digest]
        case tuple() | list():
            return list(value)
        case dict():
            return [part for item in value.items() for part in item]
    try:
        reduced = value.__reduce_ex__(4)
    except TypeError:
        return [cloudpickle.dumps(value)]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _names(code: CodeType, *operations: str) -> set[str]:
    names = {each.argval for each in dis.get_instructions(code) if each.opname in operations}
    inner = (_names(each, *operations) for each in code.co_consts if isinstance(each, CodeType))
    return names.union(*inner)
