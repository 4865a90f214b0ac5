"""Parse numbers as people write them, such as 1,5 and 1.234,5 and $1,234.50 and 12 %."""

import re

import numpy as np
import pandas as pd
from numpy.typing import NDArray

MISSING = ("", "?")
# In a column of text these may be real categories, so they are missing among numbers only.
MISSING_NUMBERS = {*MISSING, "na", "n/a", "#n/a", "nan", "null", "none", "-", "–", "—", "."}
THOUSANDS = {".": ",", ",": "."}  # by decimal mark

_BARE = str.maketrans({**dict.fromkeys("$€£¥%'’\u00a0\u202f"), "−": "-"})
_NUMERIC = re.compile(r"[+-]?[.,]?\d[\d.,]*([eE][+-]?\d+)?")
_THOUSANDS_GAP = re.compile(r"(?<=\d) (?=\d{3}(?!\d))")
_WRITTEN = {
    mark: re.compile(rf"[+-]?(\d*|[1-9]\d{{0,2}}([{other}]\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?")
    for mark, other in THOUSANDS.items()
}


def looks_numeric(cell: str) -> bool:
    return bool(_NUMERIC.fullmatch(_bare(cell)))


def plain_numbers(cells: NDArray) -> NDArray:
    """Parse plainly written numbers quickly. Any other cell becomes NaN."""
    numbers = np.asarray(pd.to_numeric(cells, errors="coerce"), dtype=float)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def written_number(cell: str, mark: str) -> float:
    """Parse a number that has this decimal mark. Any other cell becomes NaN."""
    text = _bare(cell)
    if not (_NUMERIC.fullmatch(text) and _WRITTEN[mark].fullmatch(text)):
        return np.nan
    number = float(text.replace(THOUSANDS[mark], "").replace(",", "."))
    return number if np.isfinite(number) else np.nan


def decimal_marks(cells: NDArray) -> set[str]:
    """Return the decimal marks that these cells prove. 1,25 proves a comma; 1,234 does not."""
    marks = set()
    for mark, other in THOUSANDS.items():
        texts = (_bare(cell) for cell in cells if mark in cell or cell.count(other) > 1)
        if any(_WRITTEN[mark].fullmatch(t) and not _WRITTEN[other].fullmatch(t) for t in texts):
            marks.add(mark)
    return marks


def _bare(cell: str) -> str:
    """Strip currency signs, percent signs and spaces between thousands, and turn (1) into -1."""
    text = _THOUSANDS_GAP.sub("", cell.translate(_BARE).strip())
    return f"-{text[1:-1].strip()}" if text[:1] == "(" and text[-1:] == ")" else text
