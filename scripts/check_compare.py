"""Show on real training that `bsbench compare` can be trusted. It takes under an hour.

Run it from the repository's root, as `python -m scripts.check_compare [CHECK ...]`.
The check `transformer` needs PTB and most of another hour, so it runs only if it is named.
"""

import argparse
import random
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from scipy.stats import binomtest
from sklearn.datasets import make_friedman1

from bsbench import progress
from bsbench.comparison.parse import parse_comparison
from bsbench.comparison.protocol import expected_cost
from bsbench.comparison.run import run_all
from bsbench.comparison.spec import ComparisonSpec, TaskSpec
from bsbench.config.compose import Composer
from bsbench.config.schema import Job
from bsbench.launch.launchers import make_executor
from bsbench.report.judge import LEVEL, judge
from bsbench.report.speedup import task_speedups
from bsbench.runs.comparison import ComparisonRun
from bsbench.runs.table import comparison_runs, read_store

SEEDS = 5  # in each comparison
TASKS = {
    "digits-shallow-autoencoder": "suite=offline",
    "digits-autoencoder": "suite=offline",
    "digits-mlp": "dataset=digits model.hidden=[128,128] trainer.steps=20 trainer.batch_size=64",
    "regression": "dataset=csv dataset.path={table} dataset.target=y trainer.steps=60",
}
HERE = "compare.reference=false compare.untuned=false"
COPY_TASKS = ("digits-mlp", "digits-autoencoder", "regression")
COPY_REPEATS, FASTER_REPEATS = 9, 20  # independent comparisons on each task
SECRET_SPEED = 1.5
DRAWS = 300
KILLS = 12
STRENGTH_SEEDS, LONG_SEARCH, MOST_GAIN = 10, 100, 1.15

type Finding = tuple[str, bool]


class AdamWDefaults(torch.optim.AdamW):
    def __init__(
        self, params: Any, lr: float = 0.3, betas: Any = (0.5, 0.9), weight_decay: float = 0
    ):
        super().__init__(params, lr, betas, weight_decay=weight_decay)


class AdamWUnit(torch.optim.AdamW):
    def __init__(self, params: Any, lr: float = 1e-3, **options: Any) -> None:
        super().__init__(params, 1.7 * lr, **options)


class AdamWBoth(torch.optim.AdamW):
    def __init__(self, params: Any, lr: float = 1e-3, betas: Any = (0.8, 0.99), **options: Any):
        super().__init__(params, lr / 130, betas, **options)


class SgdmDefaults(torch.optim.SGD):
    def __init__(
        self, params: Any, lr: float = 1e-4, momentum: float = 0.5, weight_decay: float = 0.1
    ):
        super().__init__(params, lr, momentum, weight_decay=weight_decay)


class SgdmUnit(torch.optim.SGD):
    def __init__(
        self, params: Any, lr: float = 0.1, momentum: float = 0.9, weight_decay: float = 0
    ):
        super().__init__(params, 5.3 * lr, momentum, weight_decay=weight_decay)


class SgdmBoth(torch.optim.SGD):
    def __init__(self, params: Any, lr: float = 1, momentum: float = 0, weight_decay: float = 0):
        super().__init__(params, 42 * lr, momentum, weight_decay=weight_decay)


class SecretlyFaster(TaskSpec):
    """Every optimizer but AdamW trains for longer than the comparison knows."""

    def job(self, run: ComparisonRun) -> Job:
        share = run.share * (1 if run.optimizer == "adamw" else SECRET_SPEED)
        return super().job(run.model_copy(update={"share": share}))


def repeated(
    name: str, line: str, repeats: int, out: Path, kind: type[TaskSpec] = TaskSpec
) -> pd.DataFrame:
    """Return the runs of many comparisons on one task, each with seeds of its own."""
    overrides, table = TASKS[name], out / "friedman.csv"
    features, targets = make_friedman1(3000, noise=0.5, random_state=0)
    pd.DataFrame(features).add_prefix("x").assign(y=targets).to_csv(table, index=False)
    words = shlex.split(f"{overrides.format(table=table)} {line} {HERE} output_dir={out / name}")
    composer, tasks = Composer(), []
    for number in range(repeats):
        spec = parse_comparison(composer, [*words, f"seed={SEEDS * number}"])
        task = next((each for each in spec.tasks if each.name == name), spec.tasks[0])
        task = kind(*(getattr(task, each.name) for each in fields(TaskSpec)))
        tasks.append(replace(task, name=f"{name} {number}"))
    return made(replace(spec, tasks=tasks))


def made(spec: ComparisonSpec) -> pd.DataFrame:
    runs, _ = expected_cost(spec)
    with progress.quietly(), make_executor(spec.launcher, spec.jobs, runs) as executor:
        record = spec.record()
        run_all(spec, record.runs, executor, progress.Progress("", None))
    return comparison_runs(record, spec.output_dir, read_store(spec.output_dir).runs)


def copies(out: Path) -> Iterator[Finding]:
    """Copies with other defaults, or another unit of the rate, seldom get a verdict."""
    everything = []
    for name in COPY_TASKS:
        for baseline, family in {"adamw": "AdamW", "sgdm": "Sgdm"}.items():
            defaults, unit, both = (family + kind for kind in ("Defaults", "Unit", "Both"))
            classes = ",".join(f"scripts.check_compare.{each}" for each in (defaults, unit, both))
            runs = repeated(
                name, f"optimizer={classes},{baseline} compare.speedup=false", COPY_REPEATS, out
            )
            pairs = [(defaults, baseline), (unit, baseline), (both, baseline), (both, unit)]
            rows = pd.concat(
                judge(runs[runs.optimizer.isin(pair)], pair[1], correct_over=None) for pair in pairs
            ).query("verdict != 'baseline'")
            everything.append(rows)
            yield _false_verdicts(f"{name}, {baseline}", rows)
    rows = pd.concat(everything)
    yield _false_verdicts("those with another unit", rows[~rows.optimizer.str.endswith("Defaults")])
    yield _false_verdicts("all", rows)


def _false_verdicts(title: str, rows: pd.DataFrame) -> Finding:
    false, untuned = (rows.verdict != "unclear").sum(), (rows.error + rows.objection != "").sum()
    is_consistent = binomtest(false, len(rows), LEVEL, "greater").pvalue > 0.05
    text = f"{title}: {false} verdicts in {len(rows)} comparisons, and {untuned} could not be tuned"
    return text, is_consistent and not untuned


def faster(out: Path) -> Iterator[Finding]:
    """An AdamW that is secretly 1.5 times as fast is found, and its interval covers that."""
    line = "optimizer=scripts.check_compare.AdamWUnit,adamw compare.speedup=true"
    for name, overrides in TASKS.items():
        runs, dice = repeated(name, line, FASTER_REPEATS, out, SecretlyFaster), random.Random(0)
        seeds = sorted(set(runs.search))
        groups = {
            f"{FASTER_REPEATS} comparisons": [
                seeds[n : n + SEEDS] for n in range(0, len(seeds), SEEDS)
            ],
            f"{DRAWS} draws of 5 seeds": [dice.sample(seeds, SEEDS) for _ in range(DRAWS)],
            f"{DRAWS} draws of 3 seeds": [dice.sample(seeds, 3) for _ in range(DRAWS)],
        }
        for title, chosen in groups.items():
            found = pd.DataFrame(_finding(runs[runs.search.isin(each)]) for each in chosen)
            power, covered = found.better.mean(), found.covered.dropna().astype(float)
            text = (
                f"{name}, {title}: found in {power:.0%}; {covered.mean():.0%} of {len(covered)} "
                f"intervals cover it; the median speed-up is {found.speedup.median():.2f}"
            )
            needs_power = "suite=" in overrides and "draws of 5" in title
            is_covered = covered.mean() >= 0.9 or "draws" not in title
            yield text, is_covered and (power >= 0.8 or not needs_power)


def _finding(runs: pd.DataFrame) -> dict[str, Any]:
    runs = runs.assign(task="")
    rows = judge(runs, "adamw")
    found: dict[str, Any] = {
        "better": "better" in set(rows.verdict),
        "covered": None,
        "speedup": None,
    }
    speedup, _ = task_speedups(runs, rows, "adamw", {}).get("AdamWUnit", (None, None))
    if speedup:  # which has been charged all its steps, so the truth is 1
        above, below = speedup.low <= 1, speedup.high >= 1 or "over" in speedup.open_ends
        found |= {"covered": above and below, "speedup": SECRET_SPEED * speedup.value}
    return found


def strength(out: Path) -> Iterator[Finding]:
    """A far longer search makes AdamW only a little faster on the offline suite."""
    return _gain_from_more_trials(f"suite=offline {HERE} compare.seeds={STRENGTH_SEEDS}", out)


def transformer(out: Path) -> Iterator[Finding]:
    """A far longer search makes AdamW only a little faster on the small suite's transformer."""
    return _gain_from_more_trials("suite=small model=transformer compare.untuned=false", out)


def _gain_from_more_trials(line: str, out: Path) -> Iterator[Finding]:
    words = [*shlex.split(line), "optimizer=sgdm,adamw", f"output_dir={out}"]
    spec = parse_comparison(Composer(), words)
    for task in spec.tasks:
        usual = replace(task, candidates={"adamw": task.candidates["adamw"]})
        longer = replace(usual, rules=task.rules.replace(trials=LONG_SEARCH, speedup=False))
        ours, theirs = (made(replace(spec, tasks=[each])) for each in (usual, longer))
        runs = pd.concat([ours, theirs.assign(optimizer="longer")])
        gain, _ = task_speedups(runs, judge(runs, "adamw"), "adamw", {})["longer"]
        assert gain is not None
        ends = f"[{gain.low:.2f}, {gain.high:.2f}]"
        yield f"{task.name}: {gain.value:.2f} times as fast {ends}", gain.value <= MOST_GAIN


def kills(out: Path) -> Iterator[Finding]:
    """Killed at random and run again, it gives the same comparison.csv."""

    def command(folder: str) -> list[str]:
        line = f"-m bsbench compare optimizer=bsadam,adamw {HERE} output_dir={out / folder}"
        return [sys.executable, *shlex.split(line)]

    subprocess.run(command("whole"), check=True, capture_output=True)
    killed, dice = 0, random.Random(0)
    for _ in range(KILLS):
        process = subprocess.Popen(
            command("cut"), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        try:
            process.wait(dice.uniform(4, 7))
            break
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            killed += 1
    subprocess.run(command("cut"), check=True, capture_output=True)
    for file in "comparison.csv", "choices.csv":
        whole, cut = ((out / name / "report" / file).read_bytes() for name in ("whole", "cut"))
        yield f"{file} after {killed} kills, against an unbroken command's", whole == cut


def main() -> int:
    checks = {each.__name__: each for each in (faster, copies, strength, kills, transformer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CHECK", help=", ".join(checks))
    parser.add_argument("--out", type=Path, help="keep the runs here, so that the checks resume")
    options, failures = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.names or [name for name in checks if name != "transformer"]:
            print(checks[name].__doc__)
            folder = Path(options.out or scratch, name).absolute()
            folder.mkdir(parents=True, exist_ok=True)
            for text, has_passed in checks[name](folder):
                print(f"  {'ok' if has_passed else 'FAILED'}: {text}", flush=True)
                failures += not has_passed
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
