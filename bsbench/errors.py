"""Errors that are shown as one line, without a traceback."""

import difflib
from collections.abc import Iterable
from typing import ClassVar, Literal, NamedTuple

# A `crash` is an exception that we did not expect, mostly from the user's code.
type FailureKind = Literal[
    "bad input", "out of memory", "cannot write", "died", "busy", "crash", "error"
]


class Failure(NamedTuple):
    """Why a run has no result."""

    kind: FailureKind
    message: str


class InputError(Exception):
    """Bad usage or bad input. The message names the cause and the fix."""

    kind: ClassVar[FailureKind] = "bad input"


class RunError(Exception):
    """A run cannot go on, for a reason that is not a bug. The message says what to do."""

    kind: ClassVar[FailureKind] = "error"


class WriteError(RunError):
    kind = "cannot write"


class DiedError(RunError):
    kind = "died"


class RankError(RunError):
    kind = "crash"


def suggest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """Return a sentence with the nearest valid choice, or all of them when none is near."""
    options = sorted(choices)
    nearest = difflib.get_close_matches(word, options, n=1, cutoff=0.55)
    if nearest:
        return f"Did you mean {prefix}{nearest[0]}?"
    return f"Choose from {', '.join(prefix + option for option in options)}."


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise running out of memory, which on a CPU or mps is a plain RuntimeError."""
    words = ("DefaultCPUAllocator", "MPS backend out of memory", "std::bad_alloc")
    is_named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named or (isinstance(error, RuntimeError) and any(w in str(error) for w in words))
