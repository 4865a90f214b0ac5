"""Memory, and how it and time grow with the input. Each measurement has a process of its own."""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

# Peak resident memory in MB, which Linux counts in kB.
COMMAND = """\
import sys
from bsbench.cli import main
assert main(sys.argv[1:]) == 0
print(next(int(line.split()[1]) // 1024 for line in open("/proc/self/status") if "HWM" in line))
"""
TINY_MODEL = "model=mlp model.hidden=[8] optimizer=sgd"


def measure(what: str, line: str, scratch: Path) -> None:
    started = time.perf_counter()
    command = [sys.executable, "-c", COMMAND, *line.split()]
    out = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=True).stdout
    print(f"| {what} | {time.perf_counter() - started:.0f} | {out.split()[-1]} |", flush=True)


def write_table(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(rows, 8)).round(5), columns=list("abcdefgh"))
    table["site"] = rng.choice(["north", "south", "east", "west"], rows)
    table["class"] = np.where(table["a"] > table["b"], "yes", "no")
    table.to_csv(path, index=False)


def write_wide_table(path: Path) -> None:
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 10_000)).round(3))
    table.add_prefix("gene").assign(label=["ill", "well"] * 100).to_csv(path, index=False)


def write_tokens(path: Path) -> None:
    with path.open("wb") as file:
        for seed in range(100):
            np.random.default_rng(seed).integers(5000, size=10**7, dtype=np.uint16).tofile(file)


def copy_as_seeds(run: Path, folder: Path, count: int) -> None:
    """Fifty tasks, each with four rates and five seeds."""
    config = (run / "config.yaml").read_text()
    for n in range(count):
        copy = shutil.copytree(run, folder / str(n), ignore=shutil.ignore_patterns("*.pt"))
        changed = config.replace("seed: 0", f"seed: {n % 5}")
        changed = changed.replace(" lr: 0.1", f" lr: 0.{n // 5 % 4 + 1}")
        (copy / "config.yaml").write_text(changed.replace("- 8", f"- {n // 20 + 1}"))


def main() -> None:
    print("| Command | Seconds | Peak memory, MB |\n|---|---:|---:|")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        measure("A tiny MLP on digits", f"train {TINY_MODEL} output_dir=digits", scratch)
        for epochs in 1, 10:
            line = f"train dataset=cifar10 {TINY_MODEL} trainer.epochs={epochs}"
            measure(f"The same on CIFAR-10, {epochs} epoch(s)", line, scratch)
        for count in 50, 500:
            line = f"train dataset=iris optimizer=mpr+ simulations={count}"
            measure(f"iris, {count} simulations", line, scratch)
        for rows in 100_000, 1_000_000:
            write_table(scratch / "table.csv", rows)
            line = "train dataset=csv dataset.path=table.csv optimizer=adam trainer.epochs=1"
            what = f"A CSV of {rows:,} × 10: 5 folds, 1 epoch, batch 1,024"
            measure(what, f"{line} trainer.batch_size=1024", scratch)
        write_wide_table(scratch / "table.csv")
        measure("A CSV of 200 × 10,000: 5 folds, 1 epoch", line, scratch)
        write_tokens(scratch / "train.bin")
        line = (
            "train dataset=text dataset.path=train.bin data_dir=. model=transformer optimizer=adam"
        )
        line += " trainer.steps=1 dataset.limit_test=999"
        measure("A step on a token file of 2 GB, the first time", line, scratch)
        measure("The same again, with another seed", f"{line} seed=1", scratch)
        copy_as_seeds(next(scratch.glob("digits/digits*")), scratch / "many", 1000)
        measure("A report on 1,000 runs in 50 tables", "report many", scratch)
        shutil.copy(Path(__file__).parents[2] / "examples" / "signum.py", scratch)
        line = "compare optimizer=signum.Signum output_dir=compared"
        measure("An optimizer among the 16 stored rivals, with 2,700 runs in all", line, scratch)
        measure("Its report alone", "report compared", scratch)


if __name__ == "__main__":
    main()
