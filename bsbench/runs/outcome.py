"""How a job ended and where runs stand, in words."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bsbench.errors import Failure, RunError
from bsbench.runs.comparison import TRIALS_FOLDER
from bsbench.runs.folder import RESULT_STATUSES, Row, Summary
from bsbench.runs.reader import read_runs
from bsbench.runs.reference import REFERENCE_FOLDER


@dataclass(frozen=True)
class Outcome:
    # finished, skipped, stored, diverged, no_bounds, failed, busy, interrupted or not started
    status: str
    folder: str = ""
    summary: Summary = field(default_factory=dict)
    failure: Failure | None = None
    is_tuning: bool = False  # the user asked for a validation split

    @property
    def error(self) -> str:
        return self.failure.message if self.failure else ""

    @property
    def is_bad_input(self) -> bool:
        return self.failure is not None and self.failure.kind == "bad input"

    @property
    def ok(self) -> bool:
        """Return whether it has a result. Finding no bounds is one, unless they were the aim."""
        wants_bounds = self.summary.get("command") == "lr-range-test"
        has_result = self.status in ("skipped", "stored", *RESULT_STATUSES)
        return has_result and (not wants_bounds or "max_lr" in self.summary)

    @property
    def result(self) -> str:
        return " ".join(self.error.split()) or describe_result(self.summary, self.is_tuning)


def describe_result(summary: Summary, is_tuning: bool = False) -> str:
    if summary.get("status") == "failed":
        return " ".join(str(summary.get("error")).split())
    if summary.get("status") == "no_bounds":
        return str(summary.get("finding"))
    if summary.get("status") == "diverged":
        if epoch := summary.get("diverged_epoch"):
            return f"diverged in epoch {epoch}"
        step = summary.get("diverged_step")
        return f"diverged by step {step}" if step else "a network diverged"
    if summary.get("command") == "lr-range-test" and "max_lr" in summary:
        return f"min_lr {summary['min_lr']:g}, max_lr {summary['max_lr']:g}"
    parts = [describe_scores(summary, summary.get("metric", "loss"), is_tuning)]
    if summary.get("success_rate") is not None:
        parts.append(f"goal met {summary['success_rate']:.1%}")
        parts.append(f"median {summary['median_evaluations']:g} evaluations")
    if summary.get("stop_reason") in ("stationary", "line_search_failed"):
        parts.append(f"{summary['stop_reason']} after {summary['epoch']} iterations")
    if summary.get("status") != "finished" and summary.get("progress"):
        parts.insert(0, summary["progress"])
    text = ", ".join(filter(None, parts))
    return f"{text} (reduced)" if text and summary.get("reduced") else text


def describe_scores(row: Row, metric: str, is_tuning: bool) -> str:
    """Return the held-out scores in words. Whoever is tuning is shown no test score."""
    splits = [split for split in ("val", "test") if f"{split}_{metric}" in row]
    return ", ".join(
        f"{split} {metric} {_score(metric, row[f'{split}_{metric}'])}"
        for split in splits[: 1 if is_tuning else 2]
    )


def _score(metric: str, value: float | None) -> str:
    if value is None or not math.isfinite(value):  # JSON has null for those
        return "not finite"
    if metric == "accuracy" and value <= 1:
        return f"{value:.2%}"
    return f"{value:.2f}" if metric == "perplexity" and value < 1e6 else f"{value:.5g}"


def list_runs(root: Path) -> str:
    """Return the table that `bsbench runs` prints."""
    rows, trials = [], 0
    for name, run in read_runs(root):
        is_apart = Path(name).parent.name in (TRIALS_FOLDER, REFERENCE_FOLDER)
        if is_apart and getattr(run, "summary", {}).get("purpose"):
            trials += 1
        elif isinstance(run, RunError):
            rows.append([name, "damaged", str(run)])
        else:
            is_tuning = bool(run.config["dataset"].get("val_fraction"))
            rows.append([name, run.status, describe_result(run.summary, is_tuning)])
    lines = (
        [text_table(["run", "status", "result"], rows), tally(row[1] for row in rows)]
        if rows
        else []
    )
    if trials:
        lines.append(
            f"{trials} trials and stored runs are not listed. Name their folder to see them."
        )
    return "\n".join(lines) or f"No runs in {root}."


def tally(statuses: Iterable[str]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(statuses).items())


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(
        "  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines
    )
