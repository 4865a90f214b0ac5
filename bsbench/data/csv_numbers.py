"""Parse numbers as people write them, such as 1,5 and 1.234,5 and $1,234.50 and 12 %."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

MISSING = ("", "?")
# In a column of text these may be real categories, so they are missing among numbers only.
MISSING_NUMBERS = {*MISSING, "na", "n/a", "#n/a", "nan", "null", "none", "-", "–", "—", "."}

_BARE = str.maketrans({**dict.fromkeys("$€£¥%'’\u00a0\u202f"), "−": "-"})
_NUMERIC = re.compile(r"[+-]?[.,]?\d[\d.,]*([eE][+-]?\d+)?")
_THOUSANDS_GAP = re.compile(r"(?<=\d) (?=\d{3}(?!\d))")
_WRITTEN_WITH = {
    decimal: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{other}]\d{{3}})+)([{decimal}]\d*)?([eE][+-]?\d+)?"
    )
    for decimal, other in (".,", ",.")
}


def bare(cell: str) -> str:
    """Strip currency signs, percent signs and spaces between thousands, and turn (1) into -1."""
    text = _THOUSANDS_GAP.sub("", cell.translate(_BARE).strip())
    return f"-{text[1:-1].strip()}" if text[:1] == "(" and text[-1:] == ")" else text


def looks_numeric(cell: str) -> bool:
    return bool(_NUMERIC.fullmatch(bare(cell)))


def plain_numbers(cells: NDArray) -> NDArray:
    """Parse plainly written numbers quickly. Any other cell becomes NaN."""
    numbers = np.asarray(pd.to_numeric(cells, errors="coerce"), dtype=float)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks that these cells prove. 1,25 proves a comma; 1,234 does not."""
    marks = set()
    for text in map(bare, cells):
        fits = [mark for mark, pattern in _WRITTEN_WITH.items() if pattern.fullmatch(text)]
        if len(fits) == 1:
            marks.add(fits[0])
    return marks


def written_number(cell: str, decimal: str) -> float:
    text = bare(cell)
    if not (_NUMERIC.fullmatch(text) and _WRITTEN_WITH[decimal].fullmatch(text)):
        return np.nan
    number = float(text.replace("," if decimal == "." else ".", "").replace(",", "."))
    return number if np.isfinite(number) else np.nan
