"""`bsbench runs`: where every run in a folder stands."""

from collections import Counter
from pathlib import Path

from bsbench.errors import RunError
from bsbench.runs.folder import RunFolder, Summary, find_runs
from bsbench.runs.outcome import describe_result, text_table


def current_status(folder: RunFolder, summary: Summary) -> str:
    """The summary's status, or `died` if that says running and no process holds the lock."""
    if summary["status"] == "running" and not folder.is_live():
        status = folder.read_summary().get("status", "running")  # it may have just ended
        return "died" if status == "running" else status
    return summary["status"]


def list_runs(root: Path) -> str:
    rows = []
    for folder in find_runs(root):
        name = folder.path.name if folder.path == root else str(folder.path.relative_to(root))
        try:
            summary = folder.read_summary()
            if not summary:
                raise RunError("summary.json is missing")
            rows.append([name, current_status(folder, summary), describe_result(summary)])
        except (RunError, KeyError, TypeError, ValueError) as error:
            rows.append([name, "damaged", str(error)])
    if not rows:
        return f"No runs in {root}."
    return f"{text_table(['run', 'status', 'result'], rows)}\n{tally([row[1] for row in rows])}"


def tally(statuses: list[str]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(statuses).items())
