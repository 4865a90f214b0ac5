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
