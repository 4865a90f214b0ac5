"""Errors that are shown as one line, without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """Bad usage or bad input. The message names the cause and the fix."""


class RunError(Exception):
    """A run cannot go on, for a reason that is not a bug. The message says what to do."""


def suggest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """The nearest valid choice, or all of them when none is near."""
    options = sorted(choices)
    nearest = difflib.get_close_matches(word, options, n=1, cutoff=0.55)
    if nearest:
        return f"Did you mean {prefix}{nearest[0]}?"
    return f"Choose from {', '.join(prefix + option for option in options)}."


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, and on mps, torch raises a plain RuntimeError."""
    words = ("DefaultCPUAllocator", "MPS backend out of memory", "std::bad_alloc")
    is_named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named or (isinstance(error, RuntimeError) and any(w in str(error) for w in words))
