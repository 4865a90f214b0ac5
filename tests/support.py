"""Running bsbench as a user does, and reading what it leaves."""

import itertools
import json
import re
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import psutil
import torch
from PIL import Image

from bsbench.cli import main
from bsbench.config.compose import Composer
from bsbench.config.plan import make_plan
from bsbench.tasks import make_task
from bsbench.tasks.base import Shard

ROOT = Path(__file__).parents[1]
BOUNDS = "optimizer.min_lr=0.01 optimizer.max_lr=0.3"
FIRST_ORDER = ["sgdm", "sgd", "nesterov", "adagrad", "rmsprop", "adam", "amsgrad", "adamw", "muon"]
CG = ["pr", "pr+", "mpr+"]
OPTIMIZERS = ["bsadam", *FIRST_ORDER, *CG]
CPU = torch.device("cpu")
IMAGES = "dataset=image_folder dataset.path=pics"
# Optimizers that would go wrong with a CUDA graph, or break CUDA.
CARELESS = """
import torch

class KeepsGradients(torch.optim.Optimizer):
    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            earlier = self.state[weight].get("gradient", weight.grad)
            weight.data.sub_(2 * weight.grad - earlier, alpha=0.05)
            self.state[weight]["gradient"] = weight.grad

class OutOfBounds(KeepsGradients):
    def step(self):
        torch.ones(2, device="cuda")[torch.tensor([5], device="cuda")].item()

class ReplacesWeights(KeepsGradients):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data = weight.data - 0.05 * weight.grad
"""
TIMES = ["seconds", "optimizer_seconds", "cpu_seconds"]


class Result(NamedTuple):
    status: int
    out: str
    err: str


class Run:
    def __init__(self, path):
        self.path = path

    @property
    def summary(self):
        return json.loads((self.path / "summary.json").read_text(), parse_constant=_not_strict)

    @property
    def metrics(self):
        return self.table("metrics.csv")

    @property
    def simulations(self):
        return self.table("simulations.csv")

    @property
    def checkpoint(self):
        return torch.load(self.path / "checkpoint.pt", weights_only=True)

    def table(self, name):
        frame = pd.read_csv(self.path / name)
        return frame.drop(columns=TIMES, errors="ignore")


def _not_strict(constant):
    raise AssertionError(f"{constant} in JSON")


def runs_in(folder="results/runs"):
    return [Run(path.parent) for path in sorted(Path(folder).glob("[!.]*/summary.json"))]


def blocks(page, *languages):
    """The code blocks of a page of the manual."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    return re.findall(rf"```(?:{'|'.join(languages)})\n(.*?)```", text, re.DOTALL)


def jobs_of(line):
    return make_plan(Composer(), "train", shlex.split(line), multirun=True).jobs


def config_of(line):
    [job] = jobs_of(line)
    return job.config


def task_of(line):
    return make_task(config_of(line), CPU)


def plain_batches(split, size, seed=None, shard=None):
    """Each as `(inputs, targets)`."""
    return [batch.pieces[0].data for batch in split.batches(size, shard or Shard(), seed)]


def save_image(name, image):
    path = Path("pics", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def dark_and_light(folder="", count=10):
    for n in range(count):
        save_image(f"{folder}dark/{n}.png", Image.new("RGB", (20 + n, 40), (n, 9, 30)))
        save_image(f"{folder}light/{n}.JPG", Image.new("L", (64, 9 + n), 200 + n))


def assert_same_run(one, other):
    """To the last bit, times aside."""
    pd.testing.assert_frame_equal(one.metrics, other.metrics, check_exact=True)
    key = "models" if "models" in one.checkpoint else "model"
    torch.testing.assert_close(one.checkpoint[key], other.checkpoint[key], rtol=0, atol=0)
    if key == "models":
        pd.testing.assert_frame_equal(one.simulations, other.simulations, check_exact=True)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Bench:
    def __init__(self, capture):
        self.capture, self.numbers, self.children = capture, itertools.count(), []

    def __call__(self, line):
        """In this process, which saves importing torch again."""
        self.capture.readouterr()
        status = main(shlex.split(line))
        return Result(status, *self.capture.readouterr())

    def train(self, line="", folder=None):
        """One run, by default in a new folder."""
        folder = folder or f"out{next(self.numbers)}"
        result = self(f"train {line} output_dir={folder}")
        assert result.status == 0, result.err
        [run] = runs_in(folder)
        return run

    def refusal(self, line, status=2):
        """The one line that bad input gets."""
        result = self(line)
        assert result.status == status, result
        assert "Traceback" not in result.err
        last = result.err.splitlines()[-1]
        assert last.startswith("bsbench: ")
        return last

    def start(self, line, program=("-m", "bsbench")):
        process = psutil.Popen(
            [sys.executable, *program, *shlex.split(line)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.children.append(process)
        return process

    def in_new_process(self, line, program=("-m", "bsbench")):
        process = self.start(line, program)
        out, err = process.communicate(timeout=600)
        return Result(process.returncode, out, err)

    def kill_children(self):
        for child in filter(alive, self.children):
            for process in [*child.children(recursive=True), child]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            if isinstance(child, psutil.Popen):
                child.communicate()
