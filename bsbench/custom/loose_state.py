"""Save what a user's code keeps outside any `state_dict`, such as `self.steps` or a global.

A checkpoint has the signature of every value that has changed since the run began, and the value
too if it is plain or a tensor. A resumed run must end up with the same signatures, or start again.
"""

import hashlib
import logging
import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import Dataset

from bsbench.custom.opened_files import is_users_file

MAX_ITEMS = 10_000  # a larger container is data, and only its length is watched
MAX_DEPTH = 40
SAMPLED_ELEMENTS = 1 << 16  # of a larger tensor, which show whether it has changed
SCALARS = (bool, int, float, str, bytes, type(None))
SLASH = "\x1f"  # between the parts of a path, which may hold any other character


class Place(NamedTuple):
    holder: Any  # an object, a dict or a list
    key: Any
    value: Any
    signature: str


class LooseState:
    """This watches all that can be reached from some of the user's objects."""

    def __init__(self, roots: dict[str, Any], weights: list[Tensor], saved: Any) -> None:
        """Take the starting values. `saved` returns what the checkpoint has anyway."""
        self.roots, self.weights, self.saved = roots, weights, saved
        self.at_start = {path: place.signature for path, place in self._places().items()}

    def state_dict(self) -> dict[str, Any]:
        places = self._places()
        changed = {p: each for p, each in places.items() if each.signature != self.at_start.get(p)}
        return {
            "signatures": {path: place.signature for path, place in changed.items()},
            "values": {
                path: place.value.detach() if isinstance(place.value, Tensor) else place.value
                for path, place in changed.items()
                if place.signature.startswith(("plain", "tensor"))
            },
            "on_device": [p for p, e in changed.items() if not getattr(e.value, "is_cpu", True)],
        }

    def restore(self, state: dict[str, Any]) -> str | None:
        """Put the values back. If one cannot be, put none back, and return its name."""
        places, undoing = self._places(), []
        for path, value in state["values"].items():
            if path in places and places[path].signature == state["signatures"][path]:
                continue
            parent, _, key = path.rpartition(SLASH)
            if path in state["on_device"]:
                value = value.to(self.weights[0].device)
            with suppress(LookupError, AttributeError, TypeError, ValueError):
                old = places.get(path) or Place(places[parent].value, self._key(key), MISSING, "")
                undoing.append(_put(old, value))
        places = self._places()
        for path, signature in state["signatures"].items():
            if path not in places or places[path].signature != signature:
                for undo in reversed(undoing):
                    undo()
                return path.replace(SLASH, ".")
        return None

    def _key(self, name: str) -> Any:
        if name.startswith("#"):  # a position, whose key cannot be known
            raise KeyError(name)
        return self.weights[int(name[1:])] if name.startswith("@") else name

    def _places(self) -> dict[str, Place]:
        tensors = [each for each in tree_leaves(self.saved()) if _has_storage(each)]
        stored = {each.untyped_storage().data_ptr(): n for n, each in enumerate(tensors)}
        numbers = {id(weight): number for number, weight in enumerate(self.weights)}
        places: dict[str, Place] = {}
        first_paths: dict[int, str] = {}
        waiting = deque((name, self.roots, name, root) for name, root in self.roots.items())
        while waiting:
            path, holder, key, value = waiting.popleft()
            signature, is_whole = _signature(value, stored)
            is_shared = not isinstance(value, (*SCALARS, tuple))
            if is_shared and (first := first_paths.setdefault(id(value), path)) != path:
                signature = signature if signature.startswith("stored") else f"same as {first}"
            elif not is_whole and path.count(SLASH) < MAX_DEPTH:
                for position, (inner, inner_key, item) in enumerate(_contents(value)):
                    if id(inner_key) in numbers:
                        name = f"@{numbers[id(inner_key)]}"
                    else:  # any other key may be an address, which is new in every process
                        name = inner_key if isinstance(inner_key, str) else f"#{position}"
                    waiting.append((f"{path}{SLASH}{name}", inner, inner_key, item))
            places[path] = Place(holder, key, value, signature)
        return places


MISSING = sentinel("MISSING")


def _put(place: Place, value: Any) -> Any:
    """Set a value, and return a function that undoes that."""
    holder, key, old, signature = place
    is_alike = isinstance(value, Tensor) and signature.startswith("tensor")
    if is_alike and (old.shape, old.dtype) == (value.shape, value.dtype):
        undo = partial(old.data.copy_, old.detach().clone())
        old.data.copy_(value)  # in place, since something else may hold a view of it
        return undo
    if isinstance(holder, dict | list | deque):
        put, remove = holder.__setitem__, holder.__delitem__
    else:
        put, remove = partial(setattr, holder), partial(delattr, holder)
    put(key, deepcopy(value))
    return partial(remove, key) if old is MISSING else partial(put, key, old)


def _signature(value: Any, stored: dict[int, int]) -> tuple[str, bool]:
    """Return a text that is equal for equal values in any process, and whether it tells it all."""
    if isinstance(value, Tensor):
        address = value.untyped_storage().data_ptr() if _has_storage(value) else None
        if address in stored:
            return f"stored {stored[address]} {value.storage_offset()}", False
        sample = value.detach().to_dense().flatten()[:: value.numel() // SAMPLED_ELEMENTS + 1]
        return f"tensor {tuple(value.shape)} {_digest(tensor_bytes(sample))}", False
    if _is_plain(value):
        return f"plain {_digest(repr(value).encode())}", True
    if isinstance(value, np.ndarray | np.generic):
        flat = np.ravel(value)[:: value.size // SAMPLED_ELEMENTS + 1]
        return f"array {value.shape} {value.dtype.hasobject or _digest(flat.tobytes())}", True
    if (state := _generator_state(value)) is not None:
        return f"generator {_digest(state)}", True
    if isinstance(value, dict | list | tuple | deque | set):
        return f"{len(value)} items", len(value) > MAX_ITEMS or isinstance(value, set)
    return type(value).__name__, isinstance(value, Dataset | logging.Logger)


def _contents(value: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Yield what a value holds, each with its holder and its key there."""
    if isinstance(value, dict):
        yield from ((value, key, item) for key, item in list(value.items()))
    elif isinstance(value, list | tuple | deque):
        yield from ((value, number, item) for number, item in enumerate(value))
    elif isinstance(value, MethodType):
        yield from ((value, name, getattr(value, name)) for name in ("__self__", "__func__"))
    elif isinstance(value, CellType):
        with suppress(ValueError):
            yield value, "cell_contents", value.cell_contents
    elif isinstance(value, FunctionType):
        yield from _attributes(value)
        if hasattr(value, "__wrapped__"):
            yield value, "__wrapped__", value.__wrapped__
        if is_users_file(value.__code__.co_filename):
            yield value, "__closure__", value.__closure__
            yield value, "__defaults__", value.__defaults__
            scope = value.__globals__
            yield from ((scope, n, scope[n]) for n in value.__code__.co_names if n in scope)
    elif isinstance(value, type | ModuleType):
        module = sys.modules.get(value.__module__) if isinstance(value, type) else value
        name, file = getattr(module, "__name__", ""), getattr(module, "__file__", None)
        if name == "__main__" or (file and is_users_file(file)):
            yield from _attributes(value)
    else:
        yield from _attributes(value)
        yield from ((value, f"class {each.__name__}", each) for each in type(value).__mro__[:-1])


def _attributes(holder: Any) -> Iterator[tuple[Any, str, Any]]:
    for name, item in list(getattr(holder, "__dict__", {}).items()):
        if not (name.startswith("__") and name.endswith("__")):
            yield holder, name, item


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return len(value) <= MAX_ITEMS and all(type(item) in SCALARS for item in value)
    return type(value) in SCALARS


def _generator_state(value: Any) -> bytes | None:
    match value:
        case torch.Generator():
            return tensor_bytes(value.get_state())
        case np.random.Generator():
            return repr(value.bit_generator.state).encode()
        case np.random.RandomState():
            return repr([np.asarray(part).tolist() for part in value.get_state()]).encode()
        case random.Random():
            return repr(value.getstate()).encode()
    return None


def _has_storage(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and value.numel() > 0


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def tensor_bytes(tensor: Tensor) -> bytes:
    flat = tensor.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().tobytes()
