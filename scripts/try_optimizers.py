"""Run every optimizer class in torch.optim and pytorch_optimizer for a few steps on the CNN."""

import inspect
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import redirect_stderr
from importlib.metadata import version
from io import StringIO

import pytorch_optimizer
import torch

from bsbench import progress
from bsbench.config.compose import Composer
from bsbench.config.plan import make_plan
from bsbench.launch.job import run_job

TASK = ["dataset=digits", "model=cnn", "model.filters=4", "trainer.steps=6", "trainer.eval_every=6"]
# What a class cannot do without, by the name of the parameter.
REQUIRED = {
    "optimizer": "torch.optim.AdamW",
    "base_optimizer": "torch.optim.AdamW",
    "num_data": "1437",
}
ADVICE = [f"optimizer.{key}=true" for key in ("closure", "create_graph", "matrices_only")]


def classes() -> Iterator[tuple[str, type]]:
    for package in torch.optim, pytorch_optimizer:
        for name, value in sorted(vars(package).items()):
            is_optimizer = inspect.isclass(value) and issubclass(value, torch.optim.Optimizer)
            if is_optimizer and name not in ("Optimizer", "BaseOptimizer"):
                yield f"{package.__name__}.{name}", value


def trouble(composer: Composer, words: list[str]) -> str:
    """Empty if it ran, as it is or after the one line of advice that it got."""
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(StringIO()):
        [job] = make_plan(composer, "train", [*words, f"output_dir={folder}"], False).jobs
        outcome = run_job(job)
    if advice := [word for word in ADVICE if word in outcome.error and word not in words]:
        return trouble(composer, words + advice)
    return "" if outcome.status == "finished" else outcome.result


def main() -> int:
    warnings.simplefilter("ignore")
    progress.quiet = True
    composer, failures, count = Composer(), {}, 0
    for name, optimizer in classes():
        parameters = inspect.signature(optimizer).parameters.values()
        needed = [p.name for p in parameters if p.default is p.empty and p.name in REQUIRED]
        words = [*TASK, f"optimizer={name}", *(f"+optimizer.{n}={REQUIRED[n]}" for n in needed)]
        count += 1
        if reason := trouble(composer, words):
            failures[name] = reason
    for name, reason in failures.items():
        print(f"{name}: {reason}")
    versions = f"torch {torch.__version__}, pytorch_optimizer {version('pytorch_optimizer')}"
    print(f"\n{count - len(failures)} of {count} run ({versions}).")
    return int(len(failures) > count / 10)


if __name__ == "__main__":
    sys.exit(main())
