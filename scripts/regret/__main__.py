"""Print, per task, the held-out score with automatic bounds and the best on a grid of ×3.

Run it from the repository's root. It resumes, and a changed rule reuses the grid's runs.
"""

import argparse
import math
import shlex
import statistics
import sys
from pathlib import Path

from bsbench.config.compose import Composer
from bsbench.config.plan import make_plan
from bsbench.launch.job import run_job
from scripts.regret.tasks import TASKS, write_data

ALLOWED = {"val_accuracy": 0.02, "val_perplexity": 0.05}  # points; a share of the best


def summaries(line: str) -> list[dict]:
    jobs = make_plan(Composer(), "train", shlex.split(line), True).jobs
    outcomes = [run_job(job) for job in jobs]
    if failed := [outcome.error for outcome in outcomes if not outcome.ok]:
        sys.exit(failed[0])
    return [outcome.summary for outcome in outcomes]


def merit(runs: list[dict]) -> float:
    """The mean over seeds, signed so that higher is better. A run without a score sinks it."""
    if any(run["status"] != "finished" for run in runs):
        return -math.inf
    return statistics.fmean(
        run["val_accuracy"] if "val_accuracy" in run else -(run["val_perplexity"] or math.inf)
        for run in runs
    )


def grid(line: str, near: float) -> dict[float, float]:
    """Powers of 3, outwards until the best has two worse ones on each side."""
    merits: dict[int, float] = {}
    wanted = {round(math.log(near, 3))}
    while wanted - set(merits):
        for power in wanted - set(merits):
            merits[power] = merit(summaries(f"{line} optimizer.max_lr={3.0**power:.3g}"))
        best = max(sorted(merits), key=merits.__getitem__)
        wanted = set(range(best - 2, best + 3))
    return {3.0**power: value for power, value in merits.items()}


def measure(name: str, line: str) -> tuple[str, bool]:
    """A row of the table, and whether the task is within its allowance."""
    automatic = summaries(line)
    found = [run.get("max_lr", math.nan) for run in automatic]
    merits = grid(line, near=next((rate for rate in found if rate > 0), 1.0))
    rate = max(sorted(merits), key=merits.__getitem__)
    ours, best = merit(automatic), merits[rate]
    if best > 0:
        scores = f"{ours:.1%} | {rate:.3g} | {best:.1%} | {100 * (best - ours):z.1f} points"
        passed = best - ours <= ALLOWED["val_accuracy"]
    else:
        scores = f"{-ours:.2f} | {rate:.3g} | {-best:.2f} | {ours / best - 1:z.1%}"
        passed = ours / best - 1 <= ALLOWED["val_perplexity"]
    return f"| {name} | {', '.join(f'{rate:g}' for rate in found)} | {scores} |", passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the tasks with one of these in their name")
    parser.add_argument("--out", type=Path, default=Path("results/runs/regret"))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    write_data(options.out / "data")
    print("| Task | Automatic `max_lr` | Score | The grid's best | Score | Regret |")
    print("|---|---|---:|---:|---:|---:|")
    misses = 0
    for name, line in TASKS.items():
        if not options.words or any(word in name for word in options.words):
            line = f"{line.format(data=options.out / 'data')} output_dir={options.out}"
            row, passed = measure(name, f"{line} seed=range({options.seeds})")
            print(row, flush=True)
            misses += not passed
    print(f"\n{misses} task(s) lose more than 2 points, or 5% of a perplexity.")
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
