"""A comparison's verdict in sentences, and what qualifies it."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from bsbench.report.comparison import ComparedTask, overall_speedups, was_tuned
from bsbench.report.judge import MIN_PAIRS, NO_EFFECT
from bsbench.report.speedup import Speedup, usable
from bsbench.runs.comparison import Record

MARKS = {"better": "▲", "worse": "▼"}


def rivals_of(record: Record, tasks: Sequence[ComparedTask]) -> list[str]:
    return [name for name in tasks[0].record.optimizers if name != record.baseline]


def verdict_lines(record: Record, tasks: list[ComparedTask]) -> Iterator[str]:
    is_tuned = was_tuned(tasks, record.baseline)
    against = f"tuned {record.baseline}" if is_tuned else record.baseline
    for rival in rivals_of(record, tasks):
        if not tasks[0].record.optimizers[rival].is_listed:
            continue
        counts = Counter(task.row(rival).verdict for task in tasks)
        parts = [
            f"{word} on {counts[word]}" for word in ("better", "unclear", "worse") if counts[word]
        ]
        parts[0] += " task" if parts[0].endswith(" 1") else " tasks"
        line = f"{rival} against {against}: {', '.join(parts)}"
        if overall := overall_speedups(tasks, rival, record.baseline):
            in_steps, in_seconds, count = overall
            line += f"; {factor(in_steps)} its speed in steps{bracket(in_steps)}"
            if in_seconds:
                line += f", {factor(in_seconds)} in seconds{bracket(in_seconds)}"
            if count < len(tasks):
                line += f", on {count} of the tasks"
        yield f"{line}."


def budget(record: Record, tasks: Sequence[ComparedTask]) -> str:
    """Return a sentence that says what each optimizer got."""
    lengths = [f"{task.length} on {task.title}" for task in tasks]
    trials, seeds = max(max(task.rows.trials_per_seed) for task in tasks), tasks[0].record.seeds
    tuning = f"tuned with {trials} trials" if trials else "with no tuning"
    if trials and not record.tuned_once:
        tuning = f"each {tuning} of its own"
    return (
        f"The budget is {listed(lengths)}, for {len(seeds)} seed{'s' * (len(seeds) > 1)}, {tuning}."
    )


def factor(speedup: Speedup) -> str:
    return f"{speedup.bound} {_ratio(speedup.value)}×".strip()


def bracket(speedup: Speedup, below: str = "under ", above: str = "over ") -> str:
    """Return a speed-up's interval, or nothing if it is only a bound or has a single seed."""
    low, high = speedup.low, speedup.high
    if speedup.bounds or not high > low * (1 + 1e-9):
        return ""
    under = below if "under" in speedup.open_ends else ""
    over = above if "over" in speedup.open_ends else ""
    return f" [{under}{_ratio(low)}, {over}{_ratio(high)}]"


def _ratio(value: float) -> str:
    return f"{value:.1f}" if value >= 0.95 else f"{value:.2g}" if value < 0.095 else f"{value:.2f}"


def caveats(record: Record, tasks: Sequence[ComparedTask]) -> Iterator[str]:
    for task in tasks:
        for row in task.rows.itertuples():
            is_listed = task.record.optimizers[row.optimizer].is_listed
            if (is_listed or row.error) and (remark := ", and ".join(_remarks(task, row))):
                yield f"{row.optimizer} on {task.title}: {remark.removesuffix('.')}."
        if len(task.ladder) and usable(task.ladder).empty:
            yield (
                f"There is no speed-up on {task.title}: {record.baseline} does not clearly gain "
                "from more steps there."
            )
    optimizers = tasks[0].record.optimizers.items()
    if stored := stored_rivals(tasks):
        yield (
            f"Stored runs, which ship with bsbench, were used for {listed(stored)}. To make them "
            "here instead, add compare.reference=false."
        )
    if untuned := [
        f"{listed(each.untuned)} of {name}"
        for name, each in optimizers
        if each.untuned and each.is_listed
    ]:
        yield (
            f"These were not tuned: {'; '.join(untuned)}. To tune one, give it a range, as in "
            "'+optimizer.NAME=interval(0.1,0.9)'."
        )
    if record.tuned_once:
        yield (
            "One search served all of these seeds, so the verdicts do not allow for the luck of "
            f"tuning. For verdicts that do: {command_line(record)}"
        )
    if len(tasks[0].record.seeds) < MIN_PAIRS:
        yield f"A verdict needs {MIN_PAIRS} seeds."


def stored_rivals(tasks: Sequence[ComparedTask]) -> list[str]:
    """Return the optimizers for which any run that ships with bsbench stood in."""
    pairs = (
        pair for task in tasks for pair in zip(task.runs.optimizer, task.runs.summary, strict=True)
    )
    stored = {name for name, summary in pairs if summary.get("reference")}
    return [name for name in tasks[0].record.optimizers if name in stored]


def command_line(record: Record) -> str:
    """Return the command that repeats a comparison."""
    if any("__main__." in word for word in record.command):  # no command can name such a class
        return "call bsbench.compare again"
    return shlex.join(["bsbench", "compare", *record.command])


def _remarks(task: ComparedTask, row: Any) -> Iterator[str]:
    if row.error:
        yield f"no result. {row.error}"
        return
    own = task.runs[(task.runs.optimizer == row.optimizer) & (task.runs.status == "no_bounds")]
    if len(own):
        yield f"in its range test, {own.summary.iat[0]['finding']}"
    if crashed := row.trials.failure.count():
        yield f"{crashed} trial(s) crashed, which counts as diverging"
    if row.objection:
        without = "If it has no rate, set optimizer.has_rate=false"
        advice = f"Give it an argument lr, or a range for the argument that is its rate. {without}"
        if row.objection == NO_EFFECT:
            advice = f"Check that its step uses lr, and that no setting turns that off. {without}"
        elif row.rate:
            advice = f"Set another optimizer.{row.rate} to start from"
        yield f"its {row.objection}, so there is no verdict. {advice}"
    if row.diverged:
        yield f"it diverged on {row.diverged} of {len(row.runs)} seeds"
    if row.in_steps and row.in_steps.left_out:
        yield f"its speed-up leaves out {row.in_steps.left_out} seed(s) on which a run diverged"


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
