"""Show that `bsbench compare` can be trusted, on the offline suite. It takes a few minutes.

Run it from the repository's root, as `python -m scripts.check_compare [CHECK ...]`.
"""

import argparse
import random
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from bsbench import load_comparison
from bsbench.comparison.parse import parse_comparison
from bsbench.comparison.spec import TaskSpec
from bsbench.config.compose import Composer
from bsbench.launch.job import run_job
from bsbench.progress import quietly
from bsbench.runs.comparison import tuning_score

GRID = np.geomspace(1e-4, 1, 25)  # six points to a decade
NOISE_SEEDS = range(5)
KILLS = 12

Finding = tuple[str, bool]


class TooHigh(torch.optim.AdamW):
    def __init__(self, params: Any, lr: float = 0.1, **options: Any) -> None:
        super().__init__(params, lr, **options)


class TooLow(torch.optim.AdamW):
    def __init__(self, params: Any, lr: float = 1e-5, **options: Any) -> None:
        super().__init__(params, lr, **options)


def command(line: str, out: Path) -> list[str]:
    return [sys.executable, "-m", "bsbench", "compare", *shlex.split(line), f"output_dir={out}"]


def compare(line: str, out: Path) -> pd.DataFrame:
    subprocess.run(command(line, out), check=True, capture_output=True)
    return pd.read_csv(out / "report/comparison.csv", index_col=["task", "optimizer"])


def defaults(out: Path) -> Iterator[Finding]:
    """A default rate that is 100 times off ends within a factor of 2 of AdamW's choice."""
    copies = "scripts.check_compare.TooHigh,scripts.check_compare.TooLow"
    rates = compare(f"optimizer={copies},adamw compare.seeds=1 compare.speedup=false", out).lr
    for (task, name), rate in rates.drop("adamw", level=1).items():
        theirs = rates[task, "adamw"]
        yield f"{task}: {name} ends at {rate:g}, adamw at {theirs:g}", 0.5 <= rate / theirs <= 2


def grid(out: Path) -> Iterator[Finding]:
    """The choice is no further behind a 25-point grid's best than two deviations between seeds."""
    line = "optimizer=adamw,sgdm,bsadam compare.seeds=1 compare.speedup=false"
    compare(line, out)
    spec = parse_comparison(Composer(), [*shlex.split(line), f"output_dir={out}"])
    with quietly():
        for task, results in zip(spec.tasks, load_comparison(out).tasks, strict=True):
            for row in results.rows.itertuples():
                name, start = row.optimizer, task.candidates[row.optimizer].start
                rates = (GRID * (1 if name == "adamw" else 100)).tolist()
                best, rate = min((loss(task, name, start | {row.rate: r}), r) for r in rates)
                chosen = [loss(task, name, row.chosen, seed) for seed in NOISE_SEEDS]
                noise = statistics.stdev(chosen)
                text = (
                    f"{task.name}: {name} chose {row.chosen[row.rate]:g}, "
                    f"loss {chosen[0]:.4g} ± {noise:.2g}; the grid {rate:.3g}, loss {best:.4g}"
                )
                yield text, chosen[0] - best <= 2 * noise


def loss(task: TaskSpec, optimizer: str, point: dict[str, Any], seed: int = 0) -> float:
    job = task.job(task.run(optimizer, "trial", seed, point))
    return tuning_score(run_job(job).summary, "loss")


def kills(out: Path) -> Iterator[Finding]:
    """Killed at random and run again, it gives the same comparison.csv."""
    line, dice = "optimizer=bsadam,adamw compare.seeds=3", random.Random(0)
    compare(line, out / "whole")
    killed = 0
    for _ in range(KILLS):
        process = subprocess.Popen(
            command(line, out / "cut"), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        try:
            process.wait(dice.uniform(3, 8))
            break
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            killed += 1
    compare(line, out / "cut")
    whole, cut = ((out / name / "report/comparison.csv").read_bytes() for name in ("whole", "cut"))
    yield f"comparison.csv after {killed} kills, against an unbroken command's", whole == cut


def main() -> int:
    checks = {check.__name__: check for check in (defaults, grid, kills)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CHECK", help=", ".join(checks))
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        for name in parser.parse_args().names or checks:
            print(checks[name].__doc__)
            for text, has_passed in checks[name](Path(folder)):
                print(f"  {'ok' if has_passed else 'FAILED'}: {text}", flush=True)
                failures += not has_passed
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
