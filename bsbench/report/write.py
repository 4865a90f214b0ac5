"""`bsbench report`: from a folder of runs to the report's files."""

import base64
import io
import itertools
import warnings
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

import jinja2
import matplotlib

from bsbench.errors import InputError
from bsbench.progress import note
from bsbench.report.comparison import comparison_csv, comparison_sections
from bsbench.report.contents import Plot, Section, closing_sections, problem_sections, task_sections
from bsbench.report.formats import as_csv, as_latex, as_markdown, latex_text, markdown_text
from bsbench.report.groups import make_tasks, task_settings
from bsbench.report.load import Problem, Run, load_runs, provenance, without_copies
from bsbench.report.names import REGISTER, Names
from bsbench.report.standings import Board, boards_of
from bsbench.report.style import RC
from bsbench.report.tables import summary_csv
from bsbench.runs.comparison import Comparison, read_comparisons
from bsbench.runs.outcome import text_table

MAX_FIGURES = 60  # each takes about half a second
MANIFEST = ".report-files"

Files = dict[str, bytes]


def write_report(
    root: Path, out: Path, target: float | None = None, only_latest_comparison: bool = False
) -> str:
    """Returns what to print: the main tables, any verdicts, and the page's path.

    `only_latest_comparison` shortens that, and not the report.
    """
    (runs, problems), names = load_runs(root), Names(out)
    files: Files = {}
    comparisons = []
    for record, boards in _comparisons(root, runs, problems):
        comparisons.append(comparison_sections(record, boards, names))
        files.setdefault("comparison.csv", comparison_csv(boards).encode())
    others, left_out = without_copies(_outside_comparisons(runs) if comparisons else runs)
    problems += left_out
    tasks = make_tasks(others)
    results = [*itertools.chain(*comparisons), *task_sections(tasks, names, target)]
    closing = closing_sections(tasks, others, names)

    images, remarks = _draw(results + closing, problems)
    sections = [*results, *problem_sections(problems), *closing]
    files |= images | _table_files(sections)
    files |= {"summary.csv": summary_csv(tasks).encode()} if tasks or not comparisons else {}
    files[REGISTER] = names.serialised()
    remarks.insert(
        0, f"{len(runs)} runs. {provenance(runs)} Report by bsbench {version('bsbench')}."
    )
    for template, name in ("page.html", "index.html"), ("page.md", "report.md"):
        files[name] = _render(template, sections, remarks, files, bool(tasks)).encode()
    _store(files, out)

    shown = sections[:1] if only_latest_comparison else sections
    printed = [text for section in shown for text in _printed(section)]
    return "\n\n".join([*printed, f"Report: {out / 'index.html'}"])


def _comparisons(
    root: Path, runs: Sequence[Run], problems: list[Problem]
) -> list[tuple[Comparison, list[Board]]]:
    """The latest first."""
    by_path, found = {run.folder.path: run for run in runs}, []
    for path, record in read_comparisons(root):
        if isinstance(record, Comparison):
            found.append((record, boards_of(record, path.parent, by_path)))
        else:
            problems.append(Problem(path.relative_to(root).as_posix(), "damaged", str(record)))
    return sorted(found, key=lambda pair: pair[0].ended, reverse=True)


def _outside_comparisons(runs: Sequence[Run]) -> list[Run]:
    """With any run of a comparison that shares a table with one of those."""
    keys = {run: frozenset(task_settings(run).items()) for run in runs}
    wanted = {keys[run] for run in runs if "purpose" not in run.summary}
    return [run for run in runs if keys[run] in wanted]


def _table_files(sections: Sequence[Section]) -> Files:
    texts: dict[str, str] = {}
    for section in sections:
        for table in section.table, *section.more_tables:
            wide = section.spreadsheet or table if table is section.table else table
            kinds = {"md": markdown_text(table.note) + "\n", "tex": latex_text(table.note) + "\n"}
            if table.rows:
                kinds = {"md": as_markdown(table), "tex": as_latex(table)}
                kinds["csv"] = as_csv(wide.header, wide.rows)
            texts |= {f"tables/{table.name}.{kind}": text for kind, text in kinds.items()}
    return {name: text.encode() for name, text in texts.items()}


def _draw(sections: Sequence[Section], problems: list[Problem]) -> tuple[Files, list[str]]:
    # Past the limit, every section gets its first figure before any gets a second.
    ranked = [(rank, plot) for section in sections for rank, plot in enumerate(section.plots)]
    plots = [plot for _, plot in sorted(ranked, key=lambda pair: pair[0])]
    files: Files = {}
    with matplotlib.rc_context(RC), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for plot in plots[:MAX_FIGURES]:
            try:
                files |= _images(plot)
            except (OSError, ValueError, LookupError, AttributeError) as error:
                problems.append(Problem(f"figure {plot.name}", "damaged", f"not drawn: {error}"))
    if len(plots) <= MAX_FIGURES:
        return files, []
    remark = f"{MAX_FIGURES} of {len(plots)} figures are drawn. Report on a subfolder for the rest."
    note(remark)
    return files, [remark]


def _images(plot: Plot) -> Files:
    figure, files = plot.draw(), {}
    for kind, metadata in ("png", {}), ("pdf", {"CreationDate": None}):
        image = io.BytesIO()
        figure.savefig(image, format=kind, dpi=150, metadata=metadata)
        figure.set_layout_engine("none")  # laying it out once is enough
        files[f"figures/{plot.name}.{kind}"] = image.getvalue()
    return files


def _render(
    template: str, sections: Sequence[Section], remarks: list[str], files: Files, has_sweeps: bool
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bsbench.report"),
        autoescape=jinja2.select_autoescape(),
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "base64": lambda content: base64.b64encode(content).decode(),
        "text": markdown_text,
        "table": as_markdown,
    }
    return environment.get_template(template).render(
        sections=sections, remarks=remarks, files=files, has_sweeps=has_sweeps
    )


def _store(files: Files, out: Path) -> None:
    """Also removes what an earlier report wrote here and this one does not, and nothing else."""
    manifest = out / MANIFEST
    try:
        earlier = set(manifest.read_text().splitlines()) if manifest.exists() else set()
        for name in files.keys() - earlier:
            if (out / name).exists():
                raise InputError(f"{out / name} is not from a report. Choose another --out.")
        out.mkdir(parents=True, exist_ok=True)
        manifest.write_text("\n".join(sorted(earlier | files.keys())))
        for name, content in files.items():
            (out / name).parent.mkdir(exist_ok=True)
            (out / name).write_bytes(content)
        for path in [*out.glob("tables/*"), *out.glob("figures/*")]:
            name = path.relative_to(out).as_posix()
            if name in earlier and name not in files:
                path.unlink()
        manifest.write_text("\n".join(sorted(files)))
    except OSError as error:
        raise InputError(
            f"Cannot write to {out}: {error.strerror}. Choose another --out."
        ) from error


def _printed(section: Section) -> Iterator[str]:
    for table in section.printed:
        note = table.note.replace(", with the best in bold", "")
        title = f"{table.title} [tables/{table.name}]"
        yield "\n".join(filter(None, [title, text_table(table.header, table.rows), note]))
    yield from ("\n".join(lines) for lines in (section.caveats, section.lead) if lines)
