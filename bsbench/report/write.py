"""`bsbench report`: from a folder of runs to the report's files."""

import base64
import itertools
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

import jinja2
import pandas as pd

from bsbench.errors import InputError
from bsbench.progress import note
from bsbench.report.claims import claims_sections
from bsbench.report.comparison import compared_tasks
from bsbench.report.comparison_tables import choices_csv, comparison_csv, comparison_sections
from bsbench.report.edits import edit_tables
from bsbench.report.formats import Table, as_csv, as_latex, as_markdown, latex_text, markdown_text
from bsbench.report.images import draw_all
from bsbench.report.methods import provenance
from bsbench.report.names import REGISTER, Names, slug
from bsbench.report.sections import Section
from bsbench.report.style import palette
from bsbench.report.sweep import analyse
from bsbench.report.sweep_tables import (
    range_test_sections,
    rates_sections,
    summary_csv,
    sweep_section,
)
from bsbench.report.wording import command_line
from bsbench.runs.outcome import describe_result, text_table
from bsbench.runs.table import Store, read_store

MAX_FIGURES = 60  # each takes about half a second
MANIFEST = ".report-files"
REMOVABLE = ("tables/*", "figures/*", "panels/*/*", "*.csv")

type Files = dict[str, bytes]
type Problems = list[list[str]]  # each is a run, its status and the detail


def write_report(
    root: Path, out: Path, target: float | None = None, latest: str = "", store: Store | None = None
) -> str:
    """Write the report, and return what to print: the main tables, any verdicts, and its path.

    Given the name of the `latest` comparison, it prints only that one's verdict.
    """
    store, names = store or read_store(root), Names(out)
    if store.runs.empty and not (store.damaged or store.records):
        raise InputError(f"There are no runs in {root}. Name the output_dir of your runs.")
    problems = [[name, "damaged", cause] for name, cause in store.damaged.items()]
    compared, files = _comparisons(store, root, names, problems)

    runs = _sweep_runs(store, problems)
    is_probe = runs.summary.map(lambda each: each.get("command") == "lr-range-test").astype(bool)
    tasks = analyse(runs[~is_probe])
    colours, of_tasks = palette(runs.optimizer), names.of_tasks(tasks)
    swept = [sweep_section(task, of_tasks[task], names, colours, target) for task in tasks]
    closing = [*range_test_sections(runs[is_probe], names), *rates_sections(tasks)]
    closing += claims_sections(tasks)

    images, remarks = _draw([*compared, *swept, *closing], problems)
    table = Table("problems", "Runs that are in no mean", ["Run", "Status", "Detail"], problems)
    sections = [
        *compared,
        *swept,
        *([Section(table, printed=[table])] if problems else []),
        *closing,
    ]
    files |= images | _table_files(sections) | {REGISTER: names.serialised()}
    if tasks or not store.records:
        files["summary.csv"] = summary_csv(tasks).encode()
    made = (
        f"{len(store.runs)} runs. {provenance(store.runs)} Report by bsbench {version('bsbench')}."
    )
    for template, name in ("page.html", "index.html"), ("page.md", "report.md"):
        files[name] = _render(template, sections, [made, *remarks], files, bool(tasks)).encode()
    _store(files, out)

    shown = [s for s in compared if s.comparison == latest][:1] or sections
    printed = [text for section in shown for text in _printed(section)]
    return "\n\n".join([*printed, f"Report: {out / 'index.html'}"])


def _comparisons(
    store: Store, root: Path, names: Names, problems: Problems
) -> tuple[list[Section], Files]:
    """Return the finished comparisons' sections, the latest first, and their CSV files."""
    parts, files = [], {}
    for folder, record in reversed(store.records):  # the oldest gets a name that two would share
        if not record.ended:
            advice = f"It has no verdict yet. To finish it: {command_line(record)}"
            problems.append([f"comparison {record.name}", "unfinished", advice])
            continue
        tasks = compared_tasks(record, folder, store.runs)
        owner = ("comparison", record.name, *folder.relative_to(root).parts)
        name = names.of(slug(f"comparison-{record.name}"), owner)
        edits = list(edit_tables(record, folder, store.runs, tasks, name))
        parts.append(comparison_sections(record, tasks, edits, names, name, owner))
        files[f"{name}.csv"] = files["comparison.csv"] = comparison_csv(record, tasks).encode()
        files[f"{name}-choices.csv"] = files["choices.csv"] = choices_csv(tasks).encode()
    return list(itertools.chain(*reversed(parts))), files


def _sweep_runs(store: Store, problems: Problems) -> pd.DataFrame:
    """Return each run of a sweep once, and list the runs that are in no mean.

    A comparison's run counts only on a task that a sweep has too, since that may have skipped it.
    """
    runs, kept = store.runs, dict[tuple, tuple]()
    is_swept = runs.task.isin(runs.task[runs.role == ""])
    if not store.records and (count := (~is_swept).sum()):
        advice = "Run its `bsbench compare` again to get a verdict."
        problems.append([f"{count} runs of a comparison", "unfinished", advice])
    for run in runs[is_swept].itertuples():
        key = run.summary.get("command"), run.seed, run.group
        if run.status != "finished":
            problems.append([run.run, run.status, describe_result(run.summary, True)])
        if key not in kept or kept[key][0] != "finished":
            kept[key] = run.status, run.run, run.Index
        elif run.status == "finished":
            problems.append([run.run, "duplicate", f"counted once, as {kept[key][1]}"])
    return runs.loc[[index for _, _, index in kept.values()]]


def _table_files(sections: Sequence[Section]) -> Files:
    texts: dict[str, str] = {}
    for section in sections:
        for table in filter(lambda each: each.name, [section.table, *section.more_tables]):
            wide = section.spreadsheet or table if table is section.table else table
            kinds = {"md": markdown_text(table.note) + "\n", "tex": latex_text(table.note) + "\n"}
            if table.rows:
                kinds = {
                    "md": as_markdown(table.for_readers()),
                    "tex": as_latex(table.for_readers()),
                }
                kinds["csv"] = as_csv(wide.header, wide.rows)
            texts |= {f"tables/{table.name}.{kind}": text for kind, text in kinds.items()}
    return {name: text.encode() for name, text in texts.items()}


def _draw(sections: Sequence[Section], problems: Problems) -> tuple[Files, list[str]]:
    # Past the limit, every section gets its first figure before any gets a second.
    ranked = [(rank, plot) for section in sections for rank, plot in enumerate(section.plots)]
    plots = [plot for _, plot in sorted(ranked, key=lambda pair: pair[0])]
    files: Files = {}
    for plot, drawn in zip(plots, draw_all(plots[:MAX_FIGURES]), strict=False):
        if isinstance(drawn, str):
            problems.append([f"figure {plot.name}", "damaged", f"not drawn: {drawn}"])
        else:
            files |= drawn
    if len(plots) <= MAX_FIGURES:
        return files, []
    remark = f"{MAX_FIGURES} of {len(plots)} figures are drawn. Report on a subfolder for the rest."
    note(remark)
    return files, [remark]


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
    """Write the files, and remove those that only an earlier report wrote here."""
    manifest = out / MANIFEST
    try:
        earlier = set(manifest.read_text().splitlines()) if manifest.exists() else set()
        for name in files.keys() - earlier:
            if (out / name).exists():
                raise InputError(f"{out / name} is not from a report. Choose another --out.")
        out.mkdir(parents=True, exist_ok=True)
        manifest.write_text("\n".join(sorted(earlier | files.keys())))
        for name, content in files.items():
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (out / name).write_bytes(content)
        for path in [path for pattern in REMOVABLE for path in out.glob(pattern)]:
            name = path.relative_to(out).as_posix()
            if name in earlier and name not in files:
                path.unlink()
                if path.parent.parent == out / "panels" and not any(path.parent.iterdir()):
                    path.parent.rmdir()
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
