"""Kill a sweep at random moments, and check that it ends exactly like an unbroken one."""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from multiprocessing.process import BaseProcess
from pathlib import Path

import pandas as pd
import torch

from bsbench import cli
from bsbench.training import clocks

EXPERIMENT = """\
# @package _global_
grids:
  - dataset=ecoli optimizer=pr+ simulations=20 dataset.block_size=4
  - optimizer=mpr+ model=cnn trainer.epochs=30
  - optimizer=bsadam range_test.steps=300 dataset.augment=true trainer.epochs=60
  - optimizer=adam dataset.augment=true trainer.epochs=100
"""
SLOW_IMPORTS = ["torch._dynamo", "sklearn.datasets", "matplotlib.figure", "bsbench.launch.job"]


def sweep(scratch: Path, folder: str, log: Path) -> None:
    os.chdir(scratch)
    torch.set_num_threads(1)
    # Saving half the time puts many of the kills in the middle of a write, and of an epoch.
    clocks.CHECKPOINT_SECONDS, clocks.CHECKPOINT_SHARE = 0, 1
    sys.stdout = sys.stderr = log.open("w", buffering=1)
    words = ["train", "-m", "--config-dir", "conf", "experiment=stress", f"output_dir={folder}"]
    sys.exit(cli.main(words))


def start(scratch: Path, folder: str) -> BaseProcess:
    """Returns once a run has begun, so that the kills do not all land in the start-up."""
    context, log = multiprocessing.get_context("forkserver"), scratch / "log"
    context.set_forkserver_preload(SLOW_IMPORTS)
    log.write_text("")
    process = context.Process(target=sweep, args=(scratch, folder, log))
    process.start()
    while process.is_alive() and "Run: " not in log.read_text():
        time.sleep(0.01)
    return process


def finish(process: BaseProcess, scratch: Path) -> None:
    process.join()
    if process.exitcode:
        sys.exit(f"The sweep failed:\n{(scratch / 'log').read_text()}")


def summaries(scratch: Path) -> list[dict]:
    return [json.loads(path.read_text()) for path in scratch.glob("broken/*/summary.json")]


def share_done(summary: dict) -> float:
    done, total = summary.get("progress", "epoch 0/1").split()[1].split("/")
    return 1.0 if summary["status"] == "finished" else int(done) / int(total)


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
        (scratch / "conf/experiment/stress.yaml").write_text(EXPERIMENT)
        finish(start(scratch, "whole"), scratch)
        runs = sorted(scratch.glob("whole/[!.]*"))

        # Moments are drawn by progress and not by the clock, so that every run gets its share.
        victims: Counter[str] = Counter()
        for moment in sorted(chance.uniform(0, len(runs) - 0.15) for _ in range(options.kills)):
            process = start(scratch, "broken")
            while process.is_alive() and sum(map(share_done, summaries(scratch))) < moment:
                time.sleep(0.01)
            process.join(chance.uniform(0, 0.05))
            if not process.is_alive():
                finish(process, scratch)
                sys.exit("The sweep ended before the last kill. Try another --seed.")
            process.kill()
            process.join()
            victims.update(s["optimizer"] for s in summaries(scratch) if s["status"] == "running")
        finish(start(scratch, "broken"), scratch)

        for whole in runs:
            compare(whole, scratch / "broken" / whole.name)
        print(f"Kills per run: {dict(victims)}")
        print(f"After {options.kills} SIGKILLs, every run is bit-equal to the unbroken one.")


if __name__ == "__main__":
    main()
