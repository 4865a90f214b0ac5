"""Make the runs that ship with bsbench, by the ordinary command, or check a sample of them."""

import argparse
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
from bsbench.config.schema import Job
from bsbench.config.validate import default_data_dir, validate
from bsbench.launch.launchers import make_executor
from bsbench.runs.folder import find_runs
from bsbench.runs.reader import has_result
from bsbench.runs.reference import ARCHIVES, SUFFIX, Archive, read_archive, write_archive
from scripts.results import RESULTS, logs_of

BASELINE = "adamw"
RIVALS = {  # each entry is one command, whose runs are stored as soon as it ends
    "offline": [
        "bsadam,muon,sgdm,adam,adagrad,sgd,nesterov,rmsprop,amsgrad",
        "soap,schedulefree,prodigy,lion,ademamix,mars",
    ],
    "small": ["bsadam", "muon", "sgdm", "soap", "schedulefree", "adam", "adagrad"],
}
TOLERANCE = 0.02  # of a loss. Another processor rounds otherwise, and training amplifies that.


def make(suite: str, rivals: Sequence[str]) -> None:
    """Compare each rival with the baseline, tuned and untuned, and store their runs as it ends."""
    folder = RESULTS / "runs" / f"rivals-{suite}"
    for rival in rivals:
        for more in ["compare.name=tuned"], ["compare.name=untuned", "compare.trials=0"]:
            words = [f"optimizer={rival},{BASELINE}", f"suite={suite}", "trainer.accelerator=cpu"]
            command = [sys.executable, "-m", "bsbench", "compare", *words, *more]
            subprocess.run([*command, f"output_dir={folder}"], check=True)
        found = runs_by_optimizer(folder)
        for name in *rival.split(","), BASELINE:
            path = ARCHIVES / suite / f"{name}{SUFFIX}"
            write_archive(path, (read_archive(path) if path.exists() else {}) | found[name])


def runs_by_optimizer(folder: Path) -> dict[str, Archive]:
    found: dict[str, Archive] = defaultdict(dict)
    for run in filter(has_result, find_runs(folder)):
        files = {path.name: content.decode() for path, content in logs_of(run).items()}
        summary = json.loads(files["summary.json"])
        if not summary.get("reference"):
            found[summary["optimizer"]][run.path.name] = files
    return found


def check(suite: str, count: int) -> bool:
    """Train some final runs again, and return whether all are the same runs, with like losses."""
    finals = {
        name: files
        for path in sorted((ARCHIVES / suite).glob(f"*{SUFFIX}"))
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
    parser.add_argument("--sample", type=int, default=20, help="how many runs to check")
    options = parser.parse_args()
    if options.action == "check":
        return int(not check(options.suite, options.sample))
    make(options.suite, options.rivals or RIVALS[options.suite])
    return 0


if __name__ == "__main__":
    sys.exit(main())
