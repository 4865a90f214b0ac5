"""The published evidence: the logs in results/logs, and all that is built from them."""

import argparse
import io
import re
import tarfile
import tempfile
from pathlib import Path

from PIL import Image

from bsbench.errors import RunError
from bsbench.report.write import write_report
from bsbench.runs.comparison import Record, read_comparisons
from bsbench.runs.files import write_atomically
from bsbench.runs.folder import RunFolder, find_runs
from bsbench.runs.reader import has_result

RESULTS = Path(__file__).resolve().parents[1] / "results"
SUFFIX = ".tar.xz"
LOG_KINDS = (".yaml", ".json", ".csv")
FOLDER_KEY = re.compile(r"^(data_dir|output_dir)[:=].*$", re.MULTILINE)
# What stands between these two comments is replaced by the table STUDY/NAME of a report.
TABLE = re.compile(r"(<!-- table: ([\w-]+)/([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
FIGURE = re.compile(r"\]\((?:results/)?figures/([\w-]+)/([\w-]+\.png)\)")

Files = dict[str, bytes]


def add(runs: Path, results: Path) -> Path:
    """Put a folder's finished runs into the archive of its name, beside those already there."""
    study = runs.resolve().name
    logs = _logs(runs)
    if not logs:
        raise RunError(f"{runs} holds no finished run.")
    archive = results / "logs" / f"{study}{SUFFIX}"
    files = _unpacked(archive) if archive.exists() else {}
    files |= {f"{study}/{name}": content for name, content in logs.items()}
    archive.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(archive, _packed(files))
    return archive


def logs_of(run: RunFolder) -> dict[Path, bytes]:
    """Return a run's files, without its checkpoint, its picture, or its machine's folders."""
    files = {path: path.read_bytes() for path in run.own_files if path.suffix in LOG_KINDS}
    return files | {run.config: FOLDER_KEY.sub(r"\1: null", files[run.config].decode()).encode()}


def _logs(runs: Path) -> Files:
    files: dict[Path, bytes] = {}
    for folder in filter(has_result, find_runs(runs)):
        files |= logs_of(folder)
    for path, record in read_comparisons(runs):
        if not isinstance(record, Record):
            raise RunError(f"{path}: {record}")
        if not record.ended:
            continue
        record.command = [word for word in record.command if not FOLDER_KEY.match(word)]
        files[path] = record.model_dump_json(indent=1).encode()
    return {path.relative_to(runs).as_posix(): content for path, content in files.items()}


def _packed(files: Files) -> bytes:
    """Without dates and owners, so that the same logs always give the same bytes."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:xz") as archive:
        for name in sorted(files, key=lambda name: (Path(name).name, name)):  # like beside like
            member = tarfile.TarInfo(name)
            member.size = len(files[name])
            archive.addfile(member, io.BytesIO(files[name]))
    return packed.getvalue()


def _unpacked(path: Path) -> Files:
    with tarfile.open(path) as archive:
        return {each.name: file.read() for each in archive if (file := archive.extractfile(each))}


def build(results: Path) -> None:
    """Each archive's report, and the tables and figures that the page takes from those."""
    for path in sorted(results.glob(f"logs/*{SUFFIX}")):
        study = path.name.removesuffix(SUFFIX)
        with tempfile.TemporaryDirectory() as scratch, tarfile.open(path) as archive:
            archive.extractall(scratch, filter="data")
            printed = write_report(Path(scratch, study), results / "reports" / study)
        print(printed.splitlines()[-1])
    _refresh_page(results)


def _refresh_page(results: Path) -> None:
    def with_table(match: re.Match[str]) -> str:
        start, study, name, end = match.groups()
        table = (results / "reports" / study / "tables" / f"{name}.md").read_text("utf-8")
        return f"{start}{table.strip()}\n{end}"

    page = results / "README.md"
    text = TABLE.sub(with_table, page.read_text("utf-8"))
    write_atomically(page, text)
    for study, name in FIGURE.findall(text):
        figure = Image.open(results / "reports" / study / "figures" / name).convert("RGB")
        (results / "figures" / study).mkdir(parents=True, exist_ok=True)
        small = figure.quantize(256, Image.Quantize.FASTOCTREE)
        small.save(results / "figures" / study / name, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--add",
        type=Path,
        metavar="FOLDER",
        help="store its finished runs in the archive of the same name, and build nothing",
    )
    runs = parser.parse_args().add
    if runs:
        print(add(runs, RESULTS))
    else:
        build(RESULTS)


if __name__ == "__main__":
    main()
