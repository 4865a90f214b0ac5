"""Make the runs that ship with bsbench, by the ordinary command, or check a sample of them."""

import argparse
import itertools
import json
import random
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import yaml

from bsbench import progress
from bsbench.config.compose import hydra_text
from bsbench.config.schema import Job
from bsbench.config.validate import default_data_dir, validate
from bsbench.launch.launchers import make_executor
from bsbench.runs.comparison import Record, read_comparisons
from bsbench.runs.folder import RunFolder
from bsbench.runs.reader import has_result, read_summary
from bsbench.runs.reference import ARCHIVES, SUFFIX, Archive, read_archive, write_archive
from scripts.results import RESULTS, logs_of

BASELINE = "adamw"
# A command is given for each entry and each pick of tasks, and its runs are stored as it ends.
RIVALS = {
    "offline": [
        "bsadam,muon,sgdm,adam,adagrad,sgd,nesterov,rmsprop,amsgrad",
        "soap,schedulefree,prodigy,lion,ademamix,mars",
    ],
    "small": ["bsadam", "muon", "sgdm", "soap", "schedulefree", "adam", "adagrad"],
}
MODELS = {"offline": ["autoencoder"], "small": ["cnn", "autoencoder", "transformer", "resnet8"]}
TOLERANCE = 0.02  # of a loss. Another processor rounds otherwise, and training amplifies that.


def make(suite: str, rivals: Sequence[str], models: Sequence[str]) -> None:
    """Compare rivals with the baseline, tuned and untuned. What is stored already is not redone."""
    for rival, model in itertools.product(rivals, models):
        folder = RESULTS / "runs" / f"rivals-{suite}-{model}"
        words = [f"optimizer={rival},{BASELINE}", f"suite={suite}", f"model={model}"]
        words += ["trainer.accelerator=cpu", f"output_dir={hydra_text(str(folder))}"]
        for more in ["compare.name=tuned"], ["compare.name=untuned", "compare.trials=0"]:
            subprocess.run([sys.executable, "-m", "bsbench", "compare", *words, *more], check=True)
        store(folder, ARCHIVES / suite)


def store(folder: Path, archives: Path) -> None:
    """Add the runs that a folder's comparisons have made to each task's and optimizer's archive."""
    found: dict[tuple[str, str], Archive] = defaultdict(dict)
    for _, record in read_comparisons(folder):
        assert isinstance(record, Record), record
        for run in *record.runs, *record.untuned:
            made = RunFolder(folder / run.run)
            if has_result(made) and not read_summary(made).get("reference"):
                files = {path.name: content.decode() for path, content in logs_of(made).items()}
                found[run.entry][made.path.name] = files
    for (task, optimizer), runs in found.items():
        path = archives / task / f"{optimizer}{SUFFIX}"
        write_archive(path, (read_archive(path) if path.exists() else {}) | runs)


def check(suite: str, count: int) -> bool:
    """Train some final runs again, and return whether all are the same runs, with like losses."""
    finals = {
        name: files
        for path in sorted((ARCHIVES / suite).glob(f"*/*{SUFFIX}"))
        for name, files in read_archive(path).items()
        if json.loads(files["summary.json"]).items()
        >= {("purpose", "final"), ("status", "finished")}
    }
    sample, holds = random.sample(sorted(finals), min(count, len(finals))), bool(finals)
    with tempfile.TemporaryDirectory() as scratch:
        places = {"output_dir": scratch, "data_dir": str(default_data_dir())}
        jobs = {
            Job(
                "train", validate(yaml.safe_load(finals[name]["config.yaml"]) | places, "train")
            ): name
            for name in sample
        }
        launcher = {"_target_": "JoblibLauncher", "n_jobs": -1}
        with progress.quietly(), make_executor(launcher, list(jobs)) as executor:
            executor.submit(jobs)
            for job, outcome in executor.outcomes():
                name, loss = jobs[job], outcome.summary.get("test_loss") or float("nan")
                stored = json.loads(finals[name]["summary.json"])["test_loss"]
                is_same = Path(outcome.folder).name == name
                is_close = is_same and abs(loss / stored - 1) <= TOLERANCE
                verdict = "ok" if is_close else "DIFFERS" if is_same else "IS ANOTHER RUN NOW"
                print(f"{verdict}: {name}: stored {stored:.6g}, here {loss:.6g}", flush=True)
                holds &= is_close
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["make", "check"])
    parser.add_argument("suite", choices=RIVALS)
    parser.add_argument("rivals", nargs="*", help="the ones to make (default: all)")
    parser.add_argument("--model", nargs="+", help="make only the tasks with these models")
    parser.add_argument("--sample", type=int, default=20, help="how many runs to check")
    options = parser.parse_args()
    if options.action == "check":
        return int(not check(options.suite, options.sample))
    suite = options.suite
    make(suite, options.rivals or RIVALS[suite], options.model or MODELS[suite])
    return 0


if __name__ == "__main__":
    sys.exit(main())
