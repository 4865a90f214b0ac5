"""A paragraph for a paper that says how a comparison was made, written from its runs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import pandas as pd

from bsbench.report.comparison import ComparedTask, has_speedups
from bsbench.report.judge import LEVEL
from bsbench.report.labels import with_detail
from bsbench.report.proper_names import proper
from bsbench.report.wording import listed, rivals_of, stored_rivals
from bsbench.runs.comparison import BRACKET, Record


def methods(record: Record, tasks: Sequence[ComparedTask]) -> str:
    runs, rivals = pd.concat([task.runs for task in tasks]), rivals_of(record, tasks)
    seeds = len(tasks[0].record.seeds)
    fresh = f"each of {seeds} seeds" if seeds > 1 else "a seed"
    count, family = len(tasks), f"each optimizer's {len(tasks)} tasks"
    if record.tuned_once:
        count, family = count * len(rivals), f"all {count * len(rivals)} comparisons"
    correction = f", after Holm's correction over {family}" if count > 1 else ""
    where = listed([_task(task) for task in tasks])
    sentences = [
        f"We compared {_named(rivals)} with {proper(record.baseline)} on {where}.",
        *_tuning(record, tasks, runs),
        *_particulars(tasks[0]),
        f"Each optimizer had one final run on {fresh} that no trial used, with the same initial "
        "weights and data order as the others.",
        "We report the test metric at the last step, as the mean with a 95% t interval.",
        "A verdict is a two-sided paired t test against the baseline, with the variance no smaller "
        f"than the metric's resolution, at the {LEVEL:.0%} level{correction}.",
    ]
    if any(task.rows.diverged.any() for task in tasks):
        sentences.append("A run that diverged is in no mean, and in the test has the worst score.")
    if has_speedups(tasks):
        sentences += _speedups(record, tasks, runs)
    if record.untuned:
        sentences.append("The untuned runs have each optimizer's defaults, or the settings given.")
    if stored := stored_rivals(tasks):
        sentences.append(f"For {_named(stored)} we used runs that ship with bsbench.")
    return " ".join([*sentences, provenance(runs)])


def _named(optimizers: Sequence[str]) -> str:
    return listed(list(map(proper, optimizers)))


def _tuning(record: Record, tasks: Sequence[ComparedTask], runs: pd.DataFrame) -> Iterator[str]:
    trials = runs[(runs.purpose == "trial") & (runs.share == 1)]
    if trials.empty:
        yield "Nothing was tuned: each optimizer ran with its default settings, or those given."
        return
    counts = sorted({count for task in tasks for count in task.rows.trials_per_seed} - {0})
    if record.tuned_once:
        yield record.tuned_once
    else:
        size = counts[-1] if len(counts) == 1 else f"up to {counts[-1]}"
        yield f"On each task, every seed made its own search of {size} trials."
    if len(walks := trials[trials.rung.notna()]):
        free = len(walks) - BRACKET * len(walks.groupby(["task", "optimizer", "search"]))
        yield (
            "A search first bracketed the learning rate on a randomly shifted ladder of "
            "half-decades, with the other settings at the middle of their ranges. The best rate "
            f"and its two neighbours counted as trials, and {free:,} more runs in all led there."
        )
    if not record.tuned_once and trials.rung.isna().any():
        yield (
            "A Gaussian process on the ranks of the scores proposed each further trial, which had "
            "a seed of its own, and chose the trial that it expected to be best."
        )
    by_metric = [task.title for task in tasks if task.record.tune_on == "metric"]
    exception = f" (by the validation metric on {listed(by_metric)})" if by_metric else ""
    yield f"Trials were judged by the validation loss at the last step{exception}."
    yield "No trial saw the test data."
    covered = defaultdict(list)
    for name, optimizer in tasks[0].record.optimizers.items():
        points = trials.point[trials.optimizer == name]
        moved = [
            key for key in optimizer.space if len({str(point.get(key)) for point in points}) > 1
        ]
        if moved:
            covered[listed([with_detail(k, optimizer.space[k]) for k in moved])].append(name)
        if len(points) and not optimizer.rate:
            yield f"No learning rate was found in {proper(name)}, so none was tuned."
        elif not len(points) and not optimizer.description:
            yield f"Nothing was tuned for {proper(name)}."
    for ranges, names in covered.items():
        yield f"For {_named(names)} the search covered {ranges}."


def _speedups(record: Record, tasks: Sequence[ComparedTask], runs: pd.DataFrame) -> Iterator[str]:
    shares = listed([f"{share:g}" for share in sorted(set(runs.share) - {1})])
    is_retuned = ((runs.purpose == "trial") & (runs.share != 1)).any()
    yield (
        f"For speed-ups, {proper(record.baseline)} was also trained with whole schedules on "
        f"{shares} times the budget"
        f"{', with its rate bracketed again for each seed' if is_retuned else ''}. A "
        "speed-up is the number of gradient evaluations at which it reaches the other's final "
        "validation score, interpolated against their logarithm, over the number that the other "
        "used. Its 95% interval holds the budgets that a paired t test does not reject, and across "
        "tasks we give the geometric mean."
    )
    if any(task.record.timings for task in tasks) and not record.tuned_once:
        yield "For seconds, the optimizers' steps were timed in turns, in one process."


def provenance(runs: pd.DataFrame) -> str:
    def values(key: str) -> str:
        return ", ".join(sorted({str(s[key]) for s in runs.summary if key in s})) or "unknown"

    return (
        f"The runs used bsbench {values('bsbench_version')} and torch {values('torch_version')}, "
        f"on {values('hardware')}."
    )


def _at_full_budget(runs: pd.DataFrame) -> pd.DataFrame:
    return runs.query("purpose in ['trial', 'final'] and share == 1 and status != 'missing'")


def _task(task: ComparedTask) -> str:
    runs = list(_at_full_budget(task.runs).itertuples())
    if not runs:
        return task.title
    # Conjugate gradient has neither a schedule nor clipping.
    run = min(runs, key=lambda run: "scheduler.name" not in run.settings)
    settings, summary, details = run.settings, run.summary, [task.length]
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
    """Yield a sentence for each optimizer that was treated unlike the others."""
    shared = _shared_schedule(task)
    for name, optimizer in task.record.optimizers.items():
        if optimizer.description:
            yield optimizer.description
        is_unlike = _schedule(task, name) not in ("", shared)
        if is_unlike and not task.row(name).error:
            yield f"{proper(name)} kept its own schedule, or had none by design."
        if any("range_test_steps" in summary for summary in task.row(name).runs.summary):
            yield f"In each run, a range test found the bounds of {proper(name)}."
