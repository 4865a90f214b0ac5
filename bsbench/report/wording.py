"""A comparison in sentences: its verdict, what qualifies that, and its methods."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from bsbench.report.comparison import ComparedTask, overall_speedups
from bsbench.report.judge import LEVEL, MIN_PAIRS
from bsbench.report.speedup import Speedup, usable_shares
from bsbench.runs.comparison import Record

MORE_TRIALS = 4  # to suggest where a rate is not bracketed


def _rivals(record: Record, tasks: Sequence[ComparedTask]) -> list[str]:
    return [name for name in tasks[0].record.optimizers if name != record.baseline]


def verdict_lines(record: Record, tasks: list[ComparedTask]) -> Iterator[str]:
    is_tuned = any(len(task.row(record.baseline).trials) for task in tasks)
    against = f"tuned {record.baseline}" if is_tuned else record.baseline
    for rival in _rivals(record, tasks):
        counts = Counter(task.row(rival).verdict for task in tasks)
        parts = [
            f"{word} on {counts[word]}" for word in ("better", "unclear", "worse") if counts[word]
        ]
        parts[0] += " task" if parts[0].endswith(" 1") else " tasks"
        line = f"{rival} against {against}: {', '.join(parts)}"
        if overall := overall_speedups(tasks, rival, record.baseline):
            in_steps, in_seconds, count = overall
            line += f"; {factor(in_steps)} its speed in steps{bracket(in_steps)}"
            line += f", {factor(in_seconds)} in seconds{bracket(in_seconds)}"
            if count < len(tasks):
                line += f", on {count} of the tasks"
        yield f"{line}."


def factor(speedup: Speedup) -> str:
    return f"{speedup.bound} {_ratio(speedup.value)}×".strip()


def bracket(speedup: Speedup) -> str:
    """Return a speed-up's interval, or nothing if it is only a bound or has a single seed."""
    low, high = speedup.interval
    if speedup.bounds or not high > low * (1 + 1e-9):
        return ""
    under, over = (f"{word} " if word in speedup.open_ends else "" for word in ("under", "over"))
    return f" [{under}{_ratio(low)}, {over}{_ratio(high)}]"


def _ratio(value: float) -> str:
    return f"{value:.1f}" if value >= 0.95 else f"{value:.2g}" if value < 0.095 else f"{value:.2f}"


def caveats(record: Record, tasks: Sequence[ComparedTask]) -> Iterator[str]:
    for task in tasks:
        for row in task.rows.itertuples():
            if remark := ", and ".join(_remarks(task, row)):
                yield f"{row.optimizer} on {task.title}: {remark.removesuffix('.')}."
        if task.ladder and not usable_shares(task.ladder):
            yield (
                f"There is no speed-up on {task.title}: {record.baseline} does not clearly gain "
                "from more steps there."
            )
    for row in map(tasks[0].row, _rivals(record, tasks)):
        has_lost = any(task.row(row.optimizer).verdict == "worse" for task in tasks)
        if has_lost and row.rate and not row.space and tasks[0].row(record.baseline).space:
            yield f"Only {row.optimizer}'s rate was tuned. List its other settings under `search:`."
    if len(record.seeds) < MIN_PAIRS:
        yield f"A verdict needs {MIN_PAIRS} seeds."
    if not all(row.error or row.bracketed for task in tasks for row in task.rows.itertuples()):
        more = f"compare.trials={record.trials + MORE_TRIALS}"
        yield f"To go on tuning: {command_line(record, more)}"


def command_line(record: Record, change: str = "") -> str:
    """Return the command that repeats a comparison, perhaps with one override changed."""
    if any("__main__." in word for word in record.command):  # no command can name such a class
        return "call bsbench.compare again" + (f" with {change}" if change else "")
    key = change.partition("=")[0]
    kept = [word for word in record.command if not word.startswith(f"{key}=")]
    return shlex.join(["bsbench", "compare", *kept, *filter(None, [change])])


def _remarks(task: ComparedTask, row: Any) -> Iterator[str]:
    if row.error:
        yield f"no result. {row.error}"
        return
    for summary in task.runs.summary[task.runs.optimizer == row.optimizer]:
        if summary.get("command") == "lr-range-test" and summary["status"] == "no_bounds":
            yield f"in its range test, {summary['finding']}"
    if crashed := row.trials.failure.count():
        yield f"{crashed} trial(s) at a high rate crashed, which counts as diverging"
    if row.runs.empty:
        yield "every trial diverged"
    elif not row.bracketed:
        yield "the trials ended before its best rate was bracketed, so there is no verdict"
    if row.diverged:
        yield f"it diverged on {row.diverged} of {len(row.runs)} seeds"


def methods(record: Record, tasks: Sequence[ComparedTask]) -> str:
    rivals, baseline, seeds = _rivals(record, tasks), record.baseline, record.seeds
    fresh = f"{len(seeds)} fresh seeds ({seeds[0]} to {seeds[-1]})" if seeds[1:] else "a fresh seed"
    by_metric = [task.title for task in tasks if task.record.tune_on == "metric"]
    exception = f" (by the validation metric on {_listed(by_metric)})" if by_metric else ""
    count = len(rivals) * len(tasks)
    correction = f" after Holm's correction over all {count} comparisons" if count > 1 else ""
    sentences = [
        f"We compared {_listed(rivals)} with {baseline} on {_listed(list(map(_task, tasks)))}.",
        f"On each task, each optimizer had up to {record.trials} tuning runs at seed "
        f"{record.tuning_seed}, judged by the validation loss at the last step{exception}; no "
        "tuning run saw the test data.",
        "The learning rate started at the optimizer's default, moved by half-decades, in longer "
        "strides while it improved, until a worse rate lay on both sides, and was then refined "
        "by bisection.",
        *_particulars(tasks[0]),
        f"The chosen settings were run on {fresh}, with the same initial weights and data order "
        "for every optimizer.",
        "We report the test metric at the last step, as the mean with a 95% t interval.",
        "A verdict is a two-sided paired t test against the baseline, with the variance no "
        f"smaller than the metric's resolution, at the {LEVEL:.0%} level{correction}.",
    ]
    if any(task.ladder for task in tasks):
        sentences.append(
            f"For speed-ups, {baseline} was also trained with whole schedules on budgets from a "
            "quarter to four times as long, as far as needed, without retuning. A speed-up is the "
            "number of gradient evaluations at which it reaches the other's final validation "
            "score, interpolated against their logarithm, over the number that the other used. "
            "We give the geometric mean over tasks, with a 95% bootstrap interval over seeds."
        )
    return " ".join([*sentences, provenance(pd.concat([task.runs for task in tasks]))])


def provenance(runs: pd.DataFrame) -> str:
    def values(key: str) -> str:
        return ", ".join(sorted({str(s[key]) for s in runs.summary if key in s})) or "unknown"

    return (
        f"The runs used bsbench {values('bsbench_version')} and torch {values('torch_version')}, "
        f"on {values('hardware')}."
    )


def _at_full_budget(runs: pd.DataFrame) -> pd.DataFrame:
    return runs.query("purpose in ['trial', 'final'] and status != 'missing'")


def _task(task: ComparedTask) -> str:
    runs = list(_at_full_budget(task.runs).itertuples())
    if not runs:
        return task.title
    # Conjugate gradient has neither a schedule nor clipping.
    run = min(runs, key=lambda run: "scheduler.name" not in run.settings)
    settings, summary, size = run.settings, run.summary, run.settings["trainer.batch_size"]
    details = [
        f"{task.record.steps:,} steps " + (f"at batch size {size}" if size else "on all rows")
    ]
    if "val_rows" in summary:
        unit = "tokens" if "dataset.window" in settings else "examples"
        sizes = [f"{summary[f'{split}_rows']:,}" for split in ("train", "val", "test")]
        details.append("{} training, {} validation and {} test ".format(*sizes) + unit)
    if schedule := _shared_schedule(task):
        details.append(schedule)
    if clip := settings.get("trainer.clip_norm"):
        details.append(f"gradients clipped at norm {clip:g}")
    if settings["trainer.precision"] != "fp32":
        details.append(settings["trainer.precision"])
    return f"{task.title} ({'; '.join(details)})"


def _schedule(task: ComparedTask, optimizer: str) -> str:
    settings: dict = next(
        iter(_at_full_budget(task.runs[task.runs.optimizer == optimizer]).settings), {}
    )
    if "scheduler.name" not in settings:
        return ""
    warm_up = settings.get("scheduler.warmup_steps")
    after = f" after {warm_up} warm-up steps" if warm_up else ""
    return f"{settings['scheduler.name']} schedule{after}"


def _shared_schedule(task: ComparedTask) -> str:
    schedules = filter(None, (_schedule(task, name) for name in task.record.optimizers))
    return min(schedules, key=lambda schedule: "constant" in schedule, default="")


def _particulars(task: ComparedTask) -> Iterator[str]:
    """Yield a sentence for whatever was not the same for all optimizers."""
    optimizers, shared = task.record.optimizers, _shared_schedule(task)
    if also := [f"{name} ({', '.join(o.space)})" for name, o in optimizers.items() if o.space]:
        yield f"Remaining runs alternated between the rate and other settings for {_listed(also)}."
    for name, optimizer in optimizers.items():
        if optimizer.description:
            yield optimizer.description
        elif not optimizer.rate:
            yield f"{name} takes no learning rate, so none was tuned."
        elif _schedule(task, name) != shared and not task.row(name).error:
            yield f"{name} kept its own schedule, or had none by design."


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
