"""A table as Markdown, CSV and LaTeX. Whatever a cell holds stays text."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # or \\ takes them as its own
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""

    def without_empty_columns(self) -> "Table":
        kept = [i for i in range(len(self.header)) if any(row[i] for row in self.rows)]
        header, *rows = ([line[i] for i in kept] for line in [self.header, *self.rows])
        return Table(self.name, self.title, header, rows, self.note)

    @property
    def numeric(self) -> list[bool]:
        """Per column, whether to align it right."""
        columns = zip(*self.rows, strict=True)
        return [all(NUMBER.fullmatch(cell) for cell in column if cell) for column in columns]


def markdown_text(text: str) -> str:
    # An underscore inside a word and brackets without a target are not markup.
    markup = r"[\\`*<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])|(?<=:)/(?=/)|(?<=www)\."
    return re.sub(markup, r"\\\g<0>", _one_line(text))


def as_markdown(table: Table) -> str:
    rule = ["---:" if numeric else "---" for numeric in table.numeric]
    header, *rows = (list(map(markdown_text, line)) for line in [table.header, *table.rows])
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, rule, *rows])


def as_csv(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    def inert(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if is_formula and not NUMBER.fullmatch(cell) else cell

    text = io.StringIO()
    csv.writer(text).writerows(map(inert, line) for line in [header, *rows])
    return text.getvalue().replace("\r\n", "\n")


def as_latex(table: Table) -> str:
    """A tabular for the booktabs package, under its title and note as comments."""

    def line(cells: list[str]) -> str:
        escaped = (_one_line(cell).translate(str.maketrans(LATEX)) for cell in cells)
        return re.sub(r"(?<![\w=])-(?=\d)", "$-$", " & ".join(escaped)) + r" \\"

    columns = "".join("r" if numeric else "l" for numeric in table.numeric)
    comments = [f"% {_one_line(text).replace('^', ' ')}" for text in (table.title, table.note)]
    body = [line(table.header), r"\midrule", *map(line, table.rows)]
    start, end = (
        [rf"\begin{{tabular}}{{{columns}}}", r"\toprule"],
        [r"\bottomrule", r"\end{tabular}"],
    )
    return "\n".join([*comments, *start, *body, *end, ""])


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())
