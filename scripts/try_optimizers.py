"""Try every optimizer class of four packages: that it runs, and that its rate is found and acts.

timm and heavyball are not among bsbench's needs, so first: pip install timm heavyball
"""

import argparse
import importlib
import inspect
import os
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import version

import torch

from bsbench import progress
from bsbench.config.compose import Composer
from bsbench.config.plan import make_plan
from bsbench.config.schema import Job
from bsbench.errors import InputError
from bsbench.launch.pool import Pool
from bsbench.runs.outcome import Outcome
from bsbench.training import optimizer_spec

PACKAGES = ("torch.optim", "pytorch_optimizer", "timm.optim", "heavyball")
TASK = [
    "dataset=digits",
    "model=cnn",
    "model.filters=4",
    "trainer.epochs=1",
    "trainer.batch_size=64",
]
# What a class cannot do without, by the name of the parameter.
REQUIRED = {
    "optimizer": "torch.optim.AdamW",
    "base_optimizer": "torch.optim.AdamW",
    "num_data": "1437",
}
ADVICE = [f"optimizer.{key}=true" for key in ("closure", "create_graph", "matrices_only")]
FINE = "runs, and its rate has an effect"
NOT_FOUND, NO_EFFECT = "has no rate that can be found", "has a rate with no effect"


def classes(package: str) -> Iterator[tuple[str, type]]:
    """Yield the package's own classes, and not those that it only passes on from torch."""
    for name, value in sorted(vars(importlib.import_module(package)).items()):
        is_optimizer = inspect.isclass(value) and issubclass(value, torch.optim.Optimizer)
        is_own = is_optimizer and value.__module__.startswith(package)
        if is_own and name not in ("Optimizer", "BaseOptimizer"):
            yield f"{package}.{name}", value


class Trier:
    def __init__(self, folder: str) -> None:
        self.composer, self.common = Composer(), [*TASK, f"output_dir={folder}"]
        self.pool = Pool([self.job([])], at_once=1)

    def job(self, words: list[str]) -> Job:
        return make_plan(self.composer, "train", [*self.common, *words], False).jobs[0]

    def run(self, words: list[str]) -> Outcome:
        self.pool.submit([self.job(words)])
        [(_, outcome)] = self.pool.outcomes()
        return outcome

    def finding(self, words: list[str]) -> str:
        """Return what becomes of it, as it is or after the one line of advice that it gets."""
        first = self.run(words)
        if advice := [word for word in ADVICE if word in first.error and word not in words]:
            return self.finding(words + advice)
        if not first.ok:
            return f"does not run: {first.result}"
        try:
            spec = optimizer_spec(self.job(words).config)
            rate = spec.rate and spec.usual_rate
        except InputError as error:
            return f"does not run: {error}"
        if not rate:
            return NOT_FOUND
        lower = [self.run([*words, f"optimizer.lr={rate * share:g}"]) for share in (0.3, 0.03)]
        if failed := [each for each in lower if not each.ok]:
            return f"does not run at a lower rate: {failed[0].result}"
        return FINE if len({each.summary.get("test_loss") for each in lower}) > 1 else NO_EFFECT


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", default=PACKAGES)
    packages = parser.parse_args().packages
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # heavyball would compile every step
    warnings.simplefilter("ignore")
    progress.quiet, counts = True, dict[str, Counter[str]]()
    with tempfile.TemporaryDirectory() as folder, (trier := Trier(folder)).pool:
        for package in packages:
            counts[package] = Counter()
            for name, optimizer in classes(package):
                parameters = inspect.signature(optimizer).parameters.values()
                needed = [p.name for p in parameters if p.default is p.empty and p.name in REQUIRED]
                words = [f"optimizer={name}", *(f"+optimizer.{n}={REQUIRED[n]}" for n in needed)]
                finding = trier.finding(words)
                counts[package][finding.partition(":")[0]] += 1
                if finding != FINE:
                    print(f"{name} {finding}", flush=True)
    for package, found in counts.items():
        release = version(package.partition(".")[0])
        print(f"{package} {release}: {found[FINE]} of {found.total()} are fine. {dict(found)}")
    return int(any(found[FINE] < 0.8 * found.total() for found in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
