"""Caches of what the user's code and files hold, which may change between one command and the next.

A notebook gives many commands in one process, so each of them starts by emptying these.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, cast

_clearers: list[Callable[[], None]] = []


def per_command[F: Callable](function: F, most: int | None = None) -> F:
    """Remember a function's results until the next command."""
    cached = lru_cache(most)(function)
    _clearers.append(cached.cache_clear)
    return cast(F, cached)


def per_command_dict[D: dict[Any, Any]](empty: D) -> D:
    _clearers.append(empty.clear)
    return empty


def clear() -> None:
    for clearer in _clearers:
        clearer()
