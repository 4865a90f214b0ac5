"""A comparison in sentences: its verdict, what qualifies that, and its methods."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from bsbench.report.speedup import Speedup, geometric_mean, usable_rungs
from bsbench.report.standings import Board, Standing
from bsbench.report.statistics import MIN_PAIRS
from bsbench.report.verdicts import LEVEL
from bsbench.runs.comparison import Comparison

MORE_TRIALS = 4  # to suggest where a rate is not bracketed


def verdict_lines(boards: Sequence[Board]) -> Iterator[str]:
    baseline = boards[0].baseline
    against = f"{'tuned ' * any(board.baseline.trials for board in boards)}{baseline.name}"
    for place, rival in enumerate(boards[0].rivals):
        counts = Counter(board.rivals[place].verdict.word for board in boards)
        parts = [
            f"{word} on {counts[word]}" for word in ("better", "unclear", "worse") if counts[word]
        ]
        parts[0] += " task" if parts[0].endswith(" 1") else " tasks"
        line = f"{rival.name} against {against}: {', '.join(parts)}"
        if overall := overall_speedups(boards, place):
            in_steps, in_seconds, tasks = overall
            line += f"; {factor(in_steps)} its speed in steps{bracket(in_steps)}"
            line += f", {factor(in_seconds)} in seconds{bracket(in_seconds)}"
            line += f", on {tasks} of the tasks" * (tasks < len(boards))
        yield f"{line}."


def overall_speedups(boards: Sequence[Board], place: int) -> tuple[Speedup, Speedup, int] | None:
    """In steps and in seconds, over the tasks on which both were tuned, and how many those are."""
    measured = [
        (rival.in_steps, rival.in_seconds)
        for board in boards
        for rival in [board.rivals[place]]
        if rival.in_steps and rival.in_seconds and rival.is_tuned and board.baseline.is_tuned
    ]
    if not measured:
        return None
    in_steps, in_seconds = map(geometric_mean, zip(*measured, strict=True))
    return in_steps, in_seconds, len(measured)


def factor(speedup: Speedup) -> str:
    return f"{speedup.bound} {_ratio(speedup.value)}×".strip()


def bracket(speedup: Speedup) -> str:
    """Nothing for a bound, or for a single seed."""
    low, high = speedup.interval
    if speedup.bounds or not high > low * (1 + 1e-9):
        return ""
    under, over = (f"{word} " * (word in speedup.open_ends) for word in ("under", "over"))
    return f" [{under}{_ratio(low)}, {over}{_ratio(high)}]"


def _ratio(value: float) -> str:
    return f"{value:.1f}" if value >= 0.95 else f"{value:.2g}" if value < 0.095 else f"{value:.2f}"


def caveats(comparison: Comparison, boards: Sequence[Board]) -> Iterator[str]:
    lacks_trials = False
    for board in boards:
        for each in board.standings:
            if remark := ", and ".join(_remarks(each)):
                yield f"{each.name} on {board.name}: {remark.removesuffix('.')}."
            lacks_trials |= not (each.error or each.entry.is_bracketed)
        if board.ladder_scores and not usable_rungs(board.ladder_scores):
            yield (
                f"There is no speed-up on {board.name}: {board.baseline.name} does not clearly "
                "gain from more steps there."
            )
    for place, each in enumerate(boards[0].rivals):
        has_lost = any(board.rivals[place].verdict.word == "worse" for board in boards)
        if has_lost and each.entry.rate and not each.entry.lists and boards[0].baseline.entry.lists:
            yield f"Only {each.name}'s rate was tuned. List its other settings under `search:`."
    if len(comparison.seeds) < MIN_PAIRS:
        yield f"A verdict needs {MIN_PAIRS} seeds."
    if lacks_trials:
        kept = [word for word in comparison.command if not word.startswith("compare.trials=")]
        more = f"compare.trials={comparison.trials + MORE_TRIALS}"
        yield f"To go on tuning: {shlex.join(['bsbench', 'compare', *kept, more])}"


def _remarks(standing: Standing) -> Iterator[str]:
    entry, finals = standing.entry, standing.finals
    if standing.error:
        yield f"no result. {standing.error}"
        return
    if standing.range_test and standing.range_test.status == "no_bounds":
        yield f"in its range test, {standing.range_test.summary['finding']}"
    if crashed := sum(trial.crashed for trial in entry.trials):
        yield f"{crashed} trial(s) at a high rate crashed, which counts as diverging"
    if not finals.runs:
        yield "every trial diverged"
    elif not entry.is_bracketed:
        yield "the trials ended before its best rate was bracketed, so there is no verdict"
    if finals.diverged:
        yield f"it diverged on {finals.diverged} of {len(finals.runs)} seeds"


def methods(comparison: Comparison, boards: Sequence[Board], provenance: str) -> str:
    names, baseline = [each.name for each in boards[0].rivals], boards[0].baseline.name
    seeds, count = comparison.seeds, sum(len(board.rivals) for board in boards)
    fresh = f"{len(seeds)} fresh seeds ({seeds[0]} to {seeds[-1]})" if seeds[1:] else "a fresh seed"
    by_metric = [board.name for board in boards if board.contest.tune_on == "metric"]
    sentences = [
        f"We compared {_listed(names)} with {baseline} on {_listed(list(map(_task, boards)))}.",
        f"On each task, each optimizer had up to {comparison.trials} tuning runs at seed "
        f"{comparison.tuning_seed}, judged by the validation loss at the last step"
        + f" (by the validation metric on {_listed(by_metric)})" * bool(by_metric)
        + "; no tuning run saw the test data.",
        "The learning rate started at the optimizer's default, moved by half-decades, in longer "
        "strides while it improved, until a worse rate lay on both sides, and was then refined "
        "by bisection.",
        *_particulars(boards),
        f"The chosen settings were run on {fresh}, with the same initial weights and data order "
        "for every optimizer.",
        "We report the test metric at the last step, as the mean with a 95% t interval.",
        "A verdict is a two-sided paired t test against the baseline, with the variance no "
        f"smaller than the metric's resolution, at the {LEVEL:.0%} level"
        + f" after Holm's correction over all {count} comparisons" * (count > 1)
        + ".",
    ]
    if any(board.ladder for board in boards):
        sentences.append(
            f"For speed-ups, {baseline} was also trained with whole schedules on budgets from a "
            "quarter to four times as long, as far as needed, without retuning. A speed-up is the "
            "number of gradient evaluations at which it reaches the other's final validation "
            "score, interpolated against their logarithm, over the number that the other used. "
            "We give the geometric mean over tasks, with a 95% bootstrap interval over seeds."
        )
    return " ".join([*sentences, provenance])


def _task(board: Board) -> str:
    # Conjugate gradient has neither a schedule nor clipping.
    runs = sorted(board.runs, key=lambda run: "scheduler.name" not in run.settings)
    if not runs:
        return board.name
    settings, summary = runs[0].settings, runs[0].summary
    size = settings["trainer.batch_size"]
    details = [
        f"{board.contest.steps:,} steps " + (f"at batch size {size}" if size else "on all rows")
    ]
    if "val_rows" in summary:
        unit = "tokens" if "dataset.window" in settings else "examples"
        sizes = [f"{summary[f'{split}_rows']:,}" for split in ("train", "val", "test")]
        details.append("{} training, {} validation and {} test ".format(*sizes) + unit)
    if schedule := _shared_schedule(board):
        details.append(schedule)
    if clip := settings.get("trainer.clip_norm"):
        details.append(f"gradients clipped at norm {clip:g}")
    if settings["trainer.precision"] != "fp32":
        details.append(settings["trainer.precision"])
    return f"{board.name} ({'; '.join(details)})"


def _schedule(standing: Standing) -> str:
    runs = [run for run in [*standing.finals.runs, *standing.trials] if run]
    if not runs or "scheduler.name" not in runs[0].settings:
        return ""
    name, warm_up = (
        runs[0].settings["scheduler.name"],
        runs[0].settings.get("scheduler.warmup_steps"),
    )
    return f"{name} schedule" + f" after {warm_up} warm-up steps" * bool(warm_up)


def _shared_schedule(board: Board) -> str:
    schedules = sorted(filter(None, map(_schedule, board.standings)), key=lambda s: "constant" in s)
    return schedules[0] if schedules else ""


def _particulars(boards: Sequence[Board]) -> Iterator[str]:
    """Whatever is not the same for all."""
    firsts = boards[0].standings
    also = [f"{each.name} ({', '.join(each.entry.lists)})" for each in firsts if each.entry.lists]
    if also:
        yield f"Remaining runs alternated between the rate and other settings for {_listed(also)}."
    for each in firsts:
        is_cg = any("optimizer.c1" in run.settings for run in each.finals.runs)
        if each.entry.range_test:
            yield (
                f"The rate of {each.name} is max_lr, which started from its range test, with "
                "min_lr following; its bounds take the place of a schedule."
            )
        elif is_cg:
            yield (
                f"{each.name} had nothing to tune. It ran on the whole training set, without "
                "augmentation or clipping, with its budget counted in the gradients of examples."
            )
        elif not each.entry.rate and not each.error:
            yield f"{each.name} takes no learning rate, so none was tuned."
        elif _schedule(each) != _shared_schedule(boards[0]) and not each.error:
            yield f"{each.name} kept its own schedule, or had none by design."


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
