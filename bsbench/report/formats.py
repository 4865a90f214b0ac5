"""A table as Markdown, CSV and LaTeX. Whatever a cell holds stays text."""

import csv
import io
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from bsbench.report.proper_names import proper

NAMING_COLUMNS = ("Optimizer", "Against")
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
INTERVAL = re.compile(r"(\S+× )?\[[^],]+, [^],]+\]|(\w+ )?\S+×|\S+ ± \S+( [▲▼])?|(\d+[▲?▼] ?)+")
LATEX_COLUMNS = 66  # about the characters in a line of a 10-point article
LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # or \\ takes them as its own
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "×": r"$\times$",
    "±": r"$\pm$",
    "▲": r"$\bigtriangleup$",
    "▼": r"$\bigtriangledown$",
}

type Cells = dict[str, str]  # one row of a table, by heading


@dataclass(frozen=True)
class Table:
    name: str  # of its files; empty if another table's CSV has its columns
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    bold: frozenset[tuple[int, str]] = frozenset()  # cells, by row and heading
    caption: str = ""  # if it is meant for a paper

    @classmethod
    def of(cls, name: str, title: str, rows: Sequence[Cells], note: str = "", **more: Any) -> Self:
        """Make a table from a dict per row, without the columns that are empty."""
        names = dict.fromkeys(key for row in [max(rows, key=len), *rows] for key in row)
        header = [name for name in names if any(row.get(name) for row in rows)]
        cells = [[row.get(column, "") for column in header] for row in rows]
        return cls(name, title, header, cells, note, **more)

    def only(self, columns: Sequence[str]) -> Self:
        places = [self.header.index(column) for column in columns if column in self.header]
        header, *rows = ([line[place] for place in places] for line in [self.header, *self.rows])
        return replace(self, header=header, rows=rows)

    def for_a_paper(self, note: str, budget: str) -> Self:
        return replace(self, note=note, caption=f"{budget} {note}")

    def for_readers(self) -> Self:
        """Return it with the optimizers' proper names, where commands and CSV files have ours."""
        has_names = [heading in NAMING_COLUMNS for heading in self.header]
        rows = [
            [
                proper(cell) if is_name else cell
                for cell, is_name in zip(row, has_names, strict=True)
            ]
            for row in self.rows
        ]
        respelt = proper if self.header[:1] == ["Task"] else str
        bold = frozenset((row, respelt(heading)) for row, heading in self.bold)
        return replace(self, header=list(map(respelt, self.header)), rows=rows, bold=bold)

    def marked(self, plain: Callable[[str], str], bold: str) -> list[list[str]]:
        """Return the rows in one format, given its escaping and its way to write bold."""
        return [
            [
                bold.replace("…", plain(cell)) if (number, name) in self.bold else plain(cell)
                for name, cell in zip(self.header, row, strict=True)
            ]
            for number, row in enumerate(self.rows)
        ]

    @property
    def numeric(self) -> list[bool]:
        """Return, for each column, whether it is aligned to the right."""
        columns = zip(*self.rows, strict=True)
        return [all(NUMBER.fullmatch(cell) for cell in column if cell) for column in columns]


def markdown_text(text: str) -> str:
    # An underscore inside a word and brackets without a target are not markup.
    markup = r"[\\`*<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])|(?<=:)/(?=/)|(?<=www)\."
    return re.sub(markup, r"\\\g<0>", _one_line(text))


def as_markdown(table: Table) -> str:
    rule = ["---:" if numeric else "---" for numeric in table.numeric]
    header, rows = map(markdown_text, table.header), table.marked(markdown_text, "**…**")
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, rule, *rows])


def as_csv(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    def inert(cell: Any) -> Any:
        if cell != cell:  # NaN is left empty
            return None
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if is_formula and not NUMBER.fullmatch(cell) else cell

    text = io.StringIO()
    csv.writer(text).writerows(map(inert, line) for line in [header, *rows])
    return text.getvalue().replace("\r\n", "\n")


def as_latex(table: Table) -> str:
    """Return a tabular for the booktabs package, under its title and note as comments."""

    widths = _latex_widths(table)
    columns, headings = "", []
    for heading, numeric, (width, wraps) in zip(table.header, table.numeric, widths, strict=True):
        side = "r" if numeric else "l"
        columns += f"p{{{width / 2:.1f}em}}" if wraps else side
        lines = textwrap.wrap(_one_line(heading), max(width, 1), break_long_words=False)
        stacked = r"\\".join(map(latex_text, lines))
        headings.append(rf"\shortstack[{side}]{{{stacked}}}" if len(lines) > 1 else stacked)

    def line(cells: list[str]) -> str:
        # A paragraph in a narrow cell cannot be justified.
        ragged = [
            rf"\raggedright {cell}" if wraps else cell
            for cell, (_, wraps) in zip(cells, widths, strict=True)
        ]
        return " & ".join(ragged) + (r" \tabularnewline" if widths[-1][1] else r" \\")

    comments = [f"% {_one_line(text).replace('^', ' ')}" for text in (table.title, table.note)]
    body = [line(headings), r"\midrule", *map(line, table.marked(latex_text, r"\textbf{…}"))]
    start, end = rf"\begin{{tabular}}{{@{{}}{columns}@{{}}}}", r"\end{tabular}"
    lines = [start, r"\toprule", *body, r"\bottomrule", end]
    return "\n".join([*comments, *(_floating(table, lines) if table.caption else lines), ""])


def _floating(table: Table, tabular: list[str]) -> list[str]:
    """Make a tabular a float with its caption, unless it is put inside a float or a box."""
    width = sum(max(map(len, column)) for column in zip(*table.rows, strict=True))
    size = r"\footnotesize" if width <= LATEX_COLUMNS else r"\scriptsize"
    return [
        r"\ifinner\def\bsbenchend{}\else\begin{table*}\def\bsbenchend{\end{table*}}%",
        rf"\centering\caption{{{latex_text(table.caption)}}}\label{{tab:{table.name}}}%",
        rf"\medskip{size}\setlength{{\tabcolsep}}{{3pt}}\fi",
        *tabular[:-1],
        rf"{tabular[-1]}\bsbenchend",
    ]


def latex_text(text: str) -> str:
    escaped = _one_line(text).translate(str.maketrans(LATEX))
    return re.sub(r"(?<![\w=])-(?=\d)", "$-$", escaped)


def _latex_widths(table: Table) -> list[tuple[int, bool]]:
    """Return each column's width in characters, and whether it must wrap to fit a page."""
    columns = list(zip(*table.rows, strict=True))
    words = [max(map(len, heading.split())) for heading in table.header]
    widths = [max(word, *map(len, cells)) for word, cells in zip(words, columns, strict=True)]
    least = [
        width
        if all(NUMBER.fullmatch(c) or INTERVAL.fullmatch(c) for c in cells if c)
        else max(word, *(len(part) for cell in cells for part in cell.split()))
        for width, word, cells in zip(widths, words, columns, strict=True)
    ]
    fitted, room = list(widths), LATEX_COLUMNS - 2.4 * (len(widths) - 1)
    while sum(fitted) > room and fitted != least:
        fitted[max(range(len(fitted)), key=lambda place: fitted[place] - least[place])] -= 1
    spare = max(int(room - sum(fitted)) // len(fitted), 0)  # lets a heading stay on one line
    return [(fit + spare, fit < width) for fit, width in zip(fitted, widths, strict=True)]


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())
