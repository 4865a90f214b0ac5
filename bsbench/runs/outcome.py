"""How a job ended, in words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bsbench.runs.folder import RESULT_STATUSES, Summary


@dataclass(frozen=True)
class Outcome:
    # finished, skipped, diverged, no_bounds, failed, busy, interrupted or not started
    status: str
    folder: str = ""
    summary: Summary = field(default_factory=dict)
    error: str = ""
    bad_input: bool = False

    @property
    def ok(self) -> bool:
        """That Bsadam cannot learn a task is a result, unless bounds are all that was asked for."""
        wants_bounds = self.summary.get("command") == "lr-range-test"
        has_result = self.status == "skipped" or self.status in RESULT_STATUSES
        return has_result and (not wants_bounds or "max_lr" in self.summary)

    @property
    def result(self) -> str:
        return self.error or describe_result(self.summary)


def describe_result(summary: Summary) -> str:
    if summary.get("status") == "failed":
        return str(summary.get("error"))
    if summary.get("status") == "no_bounds":
        return str(summary.get("finding"))
    if summary.get("status") == "diverged":
        epoch = summary.get("diverged_epoch")
        return f"diverged in epoch {epoch}" if epoch else "a network diverged"
    if summary.get("command") == "lr-range-test" and "max_lr" in summary:
        return f"min_lr {summary['min_lr']:g}, max_lr {summary['max_lr']:g}"
    parts = [describe_scores(summary)]
    if summary.get("success_rate") is not None:
        parts.append(f"goal met {summary['success_rate']:.1%}")
        parts.append(f"median {summary['median_evaluations']:g} evaluations")
    if summary.get("stop_reason") in ("stationary", "line_search_failed"):
        parts.append(f"{summary['stop_reason']} after {summary['epoch']} iterations")
    if summary.get("status") != "finished" and summary.get("progress"):
        parts.insert(0, summary["progress"])
    text = ", ".join(filter(None, parts))
    return f"{text} (reduced)" if text and summary.get("reduced") else text


def describe_scores(row: Mapping[str, Any]) -> str:
    scores = []
    for split in ("val", "test"):
        if row.get(f"{split}_accuracy") is not None:
            scores.append(f"{split} accuracy {row[f'{split}_accuracy']:.2%}")
        elif f"{split}_perplexity" in row:
            perplexity = row[f"{split}_perplexity"] or float("inf")  # JSON has null for inf
            scores.append(f"{split} perplexity {perplexity:{'.2f' if perplexity < 1e6 else '.3g'}}")
    return ", ".join(scores)


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
