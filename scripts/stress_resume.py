"""Kill a sweep at random moments, and check that it ends exactly like an unbroken one."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch

EXPERIMENT = """\
# @package _global_
grids:
  - optimizer=bsadam,sgdm,adam dataset.augment=true trainer.epochs={epochs}
  - optimizer=mpr+ model=cnn dataset.limit_train=500 trainer.epochs={epochs}
  - dataset=ecoli optimizer=pr+ simulations={epochs} dataset.block_size=40
"""
# Saving at every epoch puts many of the kills in the middle of a write.
PROGRAM = """\
import sys
from bsbench.cli import main
from bsbench.study import run
from bsbench.training import loop
loop.CHECKPOINT_SECONDS = run.SECONDS_BETWEEN_SAVES = 0
sys.exit(main())
"""


def start(scratch: Path, folder: str) -> subprocess.Popen[str]:
    command = [sys.executable, "-c", PROGRAM, "train", "-m", "--config-dir", "conf"]
    return subprocess.Popen(
        [*command, "experiment=stress", f"output_dir={folder}"],
        cwd=scratch,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )


def await_work(sweep: subprocess.Popen[str]) -> None:
    """Until a run has begun, so that the kills do not all land in Python's start-up."""
    assert sweep.stderr is not None
    next((line for line in sweep.stderr if line.startswith("Run: ")), None)


def finish(sweep: subprocess.Popen[str]) -> None:
    _, errors = sweep.communicate()
    if sweep.returncode:
        sys.exit(f"The sweep failed:\n{errors}")


def compare(whole: Path, broken: Path) -> None:
    for path in whole.glob("*.csv"):
        one, other = (
            pd.read_csv(folder / path.name, dtype=str).filter(regex="^(?!.*seconds)")
            for folder in (whole, broken)
        )
        pd.testing.assert_frame_equal(one, other)
    states = [torch.load(folder / "checkpoint.pt") for folder in (whole, broken)]
    torch.testing.assert_close(*(s.get("model") or s["models"] for s in states), rtol=0, atol=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "conf/experiment").mkdir(parents=True)
        (scratch / "conf/experiment/stress.yaml").write_text(EXPERIMENT.format(epochs=300))
        unbroken = start(scratch, "whole")
        await_work(unbroken)
        began = time.monotonic()
        finish(unbroken)
        mean_life = (time.monotonic() - began) / options.kills

        kills = 0
        while kills < options.kills:
            sweep = start(scratch, "broken")
            await_work(sweep)
            time.sleep(chance.expovariate(1 / mean_life) + 1)  # torch's first optimizer takes 1 s
            if sweep.poll() is not None:
                finish(sweep)
                sys.exit(f"The sweep ended after {kills} kills. Try another --seed.")
            sweep.kill()
            sweep.communicate()
            kills += 1
            done = sum('"finished"' in p.read_text() for p in scratch.glob("broken/*/summary.json"))
            print(f"kill {kills}: {done} runs finished", flush=True)
        finish(start(scratch, "broken"))

        runs = sorted(scratch.glob("whole/[!.]*"))
        for run in runs:
            compare(run, scratch / "broken" / run.name)
        print(f"After {kills} SIGKILLs, all {len(runs)} runs equal the unbroken ones bit for bit.")


if __name__ == "__main__":
    main()
