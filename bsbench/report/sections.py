"""The parts that a report is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field

from bsbench.report.formats import Table
from bsbench.report.style import Chart


@dataclass(frozen=True)
class Plot:
    name: str  # of its files
    caption: str
    draw: Callable[[], Chart]


@dataclass(frozen=True)
class Section:
    table: Table  # with no rows, its note is a paragraph
    more_tables: list[Table] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)  # the most telling first
    folded: bool = False
    lead: list[str] = field(default_factory=list)  # paragraphs that state its result
    caveats: list[str] = field(default_factory=list)  # paragraphs that qualify those
    comparison: str | None = None  # the name of the one that it opens
    for_a_paper: list[Table] = field(default_factory=list)
    printed: list[Table] = field(default_factory=list)  # for the terminal
    spreadsheet: Table | None = None  # its table's CSV, where that has more columns
