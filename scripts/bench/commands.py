"""Whole commands, from the start of their process to its end."""

import itertools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

from .timing import Comparison

ONE_CORE = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
SWEEP_JOBS = 100
TORCH_ALONE = "import torch; torch.optim.Adam(torch.nn.Linear(2, 2).parameters())"
# The same network, optimizer, batches, epochs and folds as our recipe for a table.
SCIKIT_LEARN = """
import pandas as pd
from sklearn.model_selection import cross_val_score
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

table = pd.read_csv("table.csv")
mlp = MLPClassifier((64,), alpha=0, batch_size=32, max_iter=100, n_iter_no_change=100)
cross_val_score(make_pipeline(StandardScaler(), mlp), table.iloc[:, :-1], table.iloc[:, -1], cv=5)
"""


def bsbench(line: str) -> list[str]:
    return [sys.executable, "-m", "bsbench", *shlex.split(line)]


def seconds(command: Sequence[str], folder: Path, afresh: bool = True, **variables: str) -> float:
    if afresh:
        shutil.rmtree(folder / "results", ignore_errors=True)
    started = time.perf_counter()
    subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, check=True)
    return time.perf_counter() - started


def in_turn(
    commands: Sequence[Sequence[str]], folder: Path, rounds: int, **variables: str
) -> list[list[float]]:
    """After a round that fills the caches."""
    times = [[seconds(each, folder, **variables) for each in commands] for _ in range(1 + rounds)]  # type: ignore[arg-type]
    return [list(own) for own in zip(*times[1:], strict=True)]


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def start_rows() -> Iterator[Comparison]:
    commands = [
        bsbench("train optimizer=adam trainer.epochs=1"),
        [sys.executable, "-c", TORCH_ALONE],
    ]
    with scratch() as folder:
        times = in_turn(commands, folder, rounds=9)
    yield Comparison("One epoch of digits, whole command", "importing torch, making Adam", *times)


def sweep_rows() -> Iterator[Comparison]:
    fresh, again = _per_job("adam")
    yield Comparison("A run of one tiny step, in a sweep", "", fresh, [])
    yield Comparison("Skipping a finished run, in a sweep", "", again, [])
    yield Comparison("Such a run with a user's class", "", _per_job("torch.optim.NAdam")[0], [])


def _per_job(optimizer: str) -> tuple[list[float], list[float]]:
    """Return the seconds to make a run and to skip one, less those of starting the command."""
    line = f"train -m optimizer={optimizer} trainer.epochs=1 dataset.limit_train=9"
    few, many = (
        bsbench(f"{line} dataset.limit_test=9 seed=range({2 + n})") for n in (0, SWEEP_JOBS)
    )
    fresh, again = [], []
    with scratch() as folder:
        for _ in range(3):
            a, b, c, d = (
                seconds(command, folder, afresh)
                for command, afresh in itertools.product([few, many], [True, False])
            )
            fresh.append((c - a) / SWEEP_JOBS)
            again.append((d - b) / SWEEP_JOBS)
    return fresh, again


def table_rows() -> Iterator[Comparison]:
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(5000, 30)).round(4)).add_prefix("x")
    scores = np.tanh(table.to_numpy() @ random.normal(size=(30, 8)) / 4) @ random.normal(
        size=(8, 3)
    )
    table["kind"] = np.array(["a", "b", "c"])[
        (scores + random.normal(size=(5000, 3)) / 2).argmax(1)
    ]
    ours = bsbench("train dataset=csv dataset.path=table.csv optimizer=adam")
    with scratch() as folder:
        table.to_csv(folder / "table.csv", index=False)
        times = in_turn([ours, [sys.executable, "-c", SCIKIT_LEARN]], folder, rounds=3, **ONE_CORE)
    yield Comparison("A table of 5,000 × 30, whole command, one core", "scikit-learn's MLP", *times)


def compare_rows() -> Iterator[Comparison]:
    plain = [sys.executable, str(Path(__file__).with_name("plain_comparison.py")), "results/runs"]
    line = "compare optimizer=bsadam,sgdm,adamw compare.reference=false compare.untuned=false"
    ours, theirs = [], []
    with scratch() as folder:
        for _ in range(3):
            ours.append(seconds(bsbench(line), folder))
            theirs.append(seconds(plain, folder, afresh=False))
    yield Comparison("`compare`, offline suite, with its report", "a plain script", ours, theirs)
