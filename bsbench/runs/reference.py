"""The runs of the built-in optimizers that ship with bsbench, so that users need not train them.

A run is found by its folder's name, which digests its settings, data and revisions. So a stored run
only ever stands in for the very same computation, and a search that asks for another makes that.
"""

import json
import lzma
from collections.abc import Collection
from functools import cache
from pathlib import Path

from bsbench.errors import RunError
from bsbench.runs.files import write_atomically
from bsbench.runs.folder import RunFolder
from bsbench.runs.reader import StoredRun, read_run

ARCHIVES = Path(__file__).parents[1] / "reference"  # SUITE/TASK/OPTIMIZER.json.xz
SUFFIX = ".json.xz"
REFERENCE_FOLDER = "reference"  # they are unpacked apart, so that none passes for a run made here

type Archive = dict[str, dict[str, str]]  # the texts of each run's files, by their names


def stored_optimizers(suite: str, tasks: Collection[str]) -> list[str]:
    """Return the optimizers that have runs on every one of some tasks of a suite."""
    found = {path.relative_to(ARCHIVES).parts for path in ARCHIVES.glob(f"*/*/*{SUFFIX}")}
    names = {name for *_, name in found if all((suite, task, name) in found for task in tasks)}
    return sorted(name.removesuffix(SUFFIX) for name in names)


def unpack_run(optimizer: str, wanted: RunFolder, purpose: str | None) -> StoredRun | None:
    """Return the stored run that can stand in for one that is yet to be made, if there is one."""
    if not (files := _runs_of(ARCHIVES, optimizer).get(wanted.path.name)):
        return None
    folder = RunFolder(wanted.path.parent / REFERENCE_FOLDER / wanted.path.name)
    with folder.locked(wait=-1):
        try:
            return read_run(folder)
        except RunError:  # it is not there yet, or not whole
            folder.path.mkdir(exist_ok=True)
        summary = json.loads(files["summary.json"]) | {"purpose": purpose, "reference": True}
        for name in files.keys() - {"summary.json"}:
            write_atomically(folder.path / name, files[name])
        write_atomically(folder.summary, json.dumps(summary, indent=2) + "\n")
        return read_run(folder)


def read_archive(path: Path) -> Archive:
    return json.loads(lzma.decompress(path.read_bytes()))


def write_archive(path: Path, runs: Archive) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, lzma.compress(json.dumps(runs, sort_keys=True).encode()))


@cache
def _runs_of(archives: Path, optimizer: str) -> Archive:
    paths = (path for path in archives.glob("*/*/*") if path.name == optimizer + SUFFIX)
    return {name: files for path in paths for name, files in read_archive(path).items()}
