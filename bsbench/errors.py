"""Errors that are shown as one line, without a traceback."""

import difflib
import signal
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from traceback import StackSummary
from typing import ClassVar, Literal, NamedTuple

STDLIB = sysconfig.get_path("stdlib")
# As it is put by CUDA and mps, the CPU's allocators, and cuBLAS, cuDNN, cuSOLVER and cuFFT.
OUT_OF_MEMORY = (
    *("out of memory", "defaultcpuallocator", "std::bad_alloc"),
    *("_alloc_failed", "_allocation_failed"),
)

# A `crash` is an exception that we did not expect, mostly from the user's code.
type FailureKind = Literal[
    "bad input", "out of memory", "cannot write", "died", "stalled", "busy", "crash", "error"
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


def blamed_line(stack: StackSummary) -> str:
    """Return the innermost line that is neither ours, torch's nor Python's, or else the last."""
    for frame in reversed(stack):
        path = Path(frame.filename)
        is_pythons = path.is_relative_to(STDLIB) and "site-packages" not in path.parts
        if not (is_pythons or path.is_relative_to(Path(__file__).parent) or "torch" in path.parts):
            break
    else:
        frame = stack[-1]
    code = f": {frame.line}" if frame.line else ""
    return f"{Path(frame.filename).name}, line {frame.lineno}{code}"


def cause_of_death(exit_code: int | None) -> str:
    """Finish a sentence that begins with a process."""
    if exit_code is None or exit_code >= 0:
        return f"ended with exit status {exit_code}"
    name = signal.Signals(-exit_code).name if -exit_code in signal.Signals else str(-exit_code)
    hints = {
        "SIGKILL": ", as happens when memory runs out",
        "SIGVTALRM": ", for making no progress",
    }
    return f"was killed by {name}{hints.get(name, '')}"


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise running out of memory, which most libraries report as a plain RuntimeError."""
    is_named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named or (
        isinstance(error, RuntimeError) and any(w in str(error).lower() for w in OUT_OF_MEMORY)
    )
