"""List the ways in which a text file could be split into cells, the plainest first."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import clevercsv

from bsbench.data.csv_numbers import looks_numeric

DELIMITERS = [",", ";", "\t", "|", " "]
RARE_DELIMITERS = [":", "~", "^"]
BARE_TABS = re.compile(r'((?<!\S)"(?:[^"\\]|\\.)*+")|\t+')  # group 1 skips quoted text
OPENING_LINES, OPENING_CHARACTERS = 50, 200_000

Line = tuple[int, list[str]]  # its number in the file, and its cells


class QuoteError(Exception):
    pass


class Dialect(NamedTuple):
    delimiter: str
    is_aligned: bool = False  # consecutive delimiters count as one
    quote: str = '"'
    escape: str | None = None
    strict: bool = True  # nothing stands between a closing quote and the next delimiter

    def lines(self, text: str) -> Iterator[Line]:
        """Yield the number and the stripped cells of every line that is not empty."""
        if self.is_aligned and "\t" in text:
            text = BARE_TABS.sub(lambda found: found[1] or self.delimiter, text)
        source: Iterator[str] = io.StringIO(text, newline=None)
        if self.is_aligned:
            source = (line.strip() + "\n" for line in source)
        if self.escape:  # R escapes quotes, and leaves other backslashes as they are
            lone = re.compile(rf"""(\\[\\"'\n{re.escape(self.delimiter)}])|\\""")
            source = (lone.sub(lambda found: found[1] or "\\\\", line) for line in source)
        options: dict[str, Any] = {"quotechar": self.quote, "escapechar": self.escape}
        options["skipinitialspace"] = self.is_aligned or self.delimiter != " "
        reader, number = (
            csv.reader(source, delimiter=self.delimiter, strict=self.strict, **options),
            1,
        )
        try:
            for cells in reader:
                if reader.line_num > number and self._has_swallowed_rows(cells):
                    raise csv.Error("a quote is left open")
                if any(cells := list(map(str.strip, cells))):
                    yield number, cells
                number = reader.line_num + 1
        except csv.Error as error:
            raise QuoteError(
                f"line {number}: {error}. Check its quotes, or set dataset.delimiter."
            ) from None

    def _has_swallowed_rows(self, cells: list[str]) -> bool:
        """Return whether a stray quote has merged several rows into one that looks whole."""
        rows = [part.split(self.delimiter) for part in self.delimiter.join(cells).split("\n")]
        if any(len(row) != len(cells) for row in rows):
            return not self.strict and any("\n" in c and self.delimiter in c for c in cells)
        kinds = [
            set(map(looks_numeric, filter(None, column))) for column in zip(*rows, strict=True)
        ]
        return all(len(kind) < 2 for kind in kinds)


def delimiters(text: str, given: str | None) -> list[str]:
    """Return the delimiters to try, the likeliest first."""
    if given:
        return [{"tab": "\t", "space": " "}.get(given, given)]
    found = clevercsv.Detector().detect(_opening(text), DELIMITERS)
    others = [each for each in DELIMITERS + RARE_DELIMITERS if each in _opening(text)]
    return list(dict.fromkeys([(found and found.delimiter) or " ", *others]))


def dialects(text: str, delimiter: str) -> Iterator[Dialect]:
    """Yield the dialects that are worth trying on this text, the likeliest first."""
    opening = _opening(text)
    plain = Dialect(delimiter, strict=False)
    sample = [cells for _, cells in _until_trouble(plain.lines(opening))]

    alignments = [False, True] if delimiter in " \t" else [False]
    columns = itertools.zip_longest(*sample, fillvalue="")
    has_tabs = "" in BARE_TABS.findall(opening)
    if delimiter == " " and (has_tabs or not all(map(any, columns))):
        alignments.reverse()  # an empty column suggests that spaces are padding
    quotes = ['"', "'"] if "'" in text else ['"']
    words = [cell for cells in sample for cell in cells if cell and not looks_numeric(cell)]
    if '"' not in opening and words and all(w[0] == w[-1] == "'" for w in words):
        quotes.reverse()
    escapes = [None, "\\"] if "\\" in text else [None]
    if '"' not in opening.replace('\\"', "") and re.search(
        rf'\\["{re.escape(delimiter)}]', opening
    ):
        escapes.reverse()
    for strict, quote, escape, is_aligned in itertools.product(
        [True, False], quotes, escapes, alignments
    ):
        yield Dialect(delimiter, is_aligned, quote, escape, strict)


def _opening(text: str) -> str:
    lines = filter(str.strip, text[:OPENING_CHARACTERS].splitlines())
    return "\n".join(itertools.islice(lines, OPENING_LINES))


def _until_trouble(lines: Iterator[Line]) -> Iterator[Line]:
    try:
        yield from lines
    except QuoteError:
        return
