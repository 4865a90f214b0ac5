"""`bsbench report`: from a folder of runs to the report's files."""

import base64
import io
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import jinja2
import matplotlib

from bsbench.errors import InputError
from bsbench.progress import note
from bsbench.report.contents import Plot, Section, closing_sections, problem_sections, task_sections
from bsbench.report.formats import Table, as_csv, as_latex, as_markdown, markdown_text
from bsbench.report.groups import make_tasks
from bsbench.report.load import Problem, Run, load_runs
from bsbench.report.names import REGISTER, Names
from bsbench.report.style import RC
from bsbench.report.tables import summary_csv
from bsbench.runs.outcome import text_table

MAX_FIGURES = 60  # each takes about half a second
MANIFEST = ".report-files"

Files = dict[str, bytes]


def write_report(root: Path, out: Path, target: float | None = None) -> str:
    """Returns what to print: the main tables, and the page's path."""
    (runs, problems), names = load_runs(root), Names(out)
    tasks = make_tasks(runs)
    results, closing = task_sections(tasks, names, target), closing_sections(tasks, runs, names)
    files, remarks = _draw(results + closing, problems)
    sections = [*results, *problem_sections(problems), *closing]
    for section in sections:
        for table in section.table, *section.more_tables:
            files[f"tables/{table.name}.md"] = as_markdown(table).encode()
            files[f"tables/{table.name}.tex"] = as_latex(table).encode()
            wide = section.spreadsheet or table if table is section.table else table
            files[f"tables/{table.name}.csv"] = as_csv(wide.header, wide.rows).encode()
    files["summary.csv"] = summary_csv(tasks).encode()
    files[REGISTER] = names.serialised()
    remarks.insert(0, _provenance(runs))
    for template, name in ("page.html", "index.html"), ("page.md", "report.md"):
        files[name] = _render(template, sections, remarks, files).encode()
    _store(files, out)
    printed = [_as_text(table) for section in sections for table in section.printed]
    return "\n\n".join([*printed, f"Report: {out / 'index.html'}"])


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


def _provenance(runs: Sequence[Run]) -> str:
    def values(key: str) -> str:
        return (
            ", ".join(sorted({str(run.summary[key]) for run in runs if key in run.summary}))
            or "none"
        )

    return (
        f"{len(runs)} runs. Hardware: {values('hardware')}. torch {values('torch_version')}, "
        f"results revision {values('revision')}. Report by bsbench {version('bsbench')}."
    )


def _render(template: str, sections: Sequence[Section], remarks: list[str], files: Files) -> str:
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
        sections=sections, remarks=remarks, files=files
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


def _as_text(table: Table) -> str:
    title = f"{table.title} [tables/{table.name}]"
    return "\n".join(filter(None, [title, text_table(table.header, table.rows), table.note]))
