"""`bsbench compare` and `bsbench train` as Python functions.

Their runs are made in other processes, so they leave the caller's threads, seeds and memory alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from bsbench import caches
from bsbench.comparison.parse import parse_comparison
from bsbench.comparison.run import run_comparison
from bsbench.config.compose import Composer, hydra_text
from bsbench.config.plan import make_plan
from bsbench.custom import notebook
from bsbench.errors import InputError, RunError
from bsbench.launch.forcing import Forcing
from bsbench.launch.launchers import make_executor
from bsbench.loading import Location, load_runs
from bsbench.processes import server_context
from bsbench.progress import note
from bsbench.report.result import Comparison

ONE_WORKER = {"_target_": "JoblibLauncher", "n_jobs": 1}

type Named = str | Callable  # a class, a function, or the name that the command takes


def compare(
    optimizers: Sequence[Named],
    task: Named | None = None,
    overrides: Sequence[str] = (),
    output_dir: Location | None = None,
    config_dir: Location | None = None,
) -> Comparison:
    """Tune some optimizers, run fresh seeds, write the report, and return the verdicts.

    `overrides` are the words of the command line, such as `["trainer.steps=200"]`. The same call
    resumes. If an optimizer fails, the others finish, and the result's `note` says why it did.
    """
    if isinstance(optimizers, str) or not isinstance(optimizers, Sequence):
        raise InputError('List two or more optimizers, as in compare([Signum, "adamw"]).')
    composer, words = _command(optimizers, task, overrides, output_dir, config_dir)
    server_context()  # so that the workers' imports and this process's go on side by side
    spec = parse_comparison(composer, words)
    result, verdict = run_comparison(replace(spec, launcher=_elsewhere(spec.launcher)))
    note(verdict.splitlines()[-1])  # the report's path
    return result


def train(
    optimizer: Named | None = None,
    task: Named | None = None,
    overrides: Sequence[str] = (),
    output_dir: Location | None = None,
    config_dir: Location | None = None,
) -> pd.Series:
    """Make one run, or resume or skip it, and return its row of `load_runs`.

    A run that diverges is a result. One that fails raises a `RunError`.
    """
    composer, words = _command(
        [optimizer] if optimizer else [], task, overrides, output_dir, config_dir
    )
    plan = make_plan(composer, "train", words, multirun=True)
    if len(plan.jobs) > 1:
        raise InputError(f"That is {len(plan.jobs)} runs. Call bsbench.train once for each.")
    forcing = Forcing(plan.jobs)
    with make_executor(_elsewhere(plan.launcher), plan.jobs) as executor:
        executor.submit(map(forcing.stamp, plan.jobs))
        [(_, outcome)] = executor.outcomes()
    if not outcome.ok:
        raise (InputError if outcome.is_bad_input else RunError)(outcome.result)
    forcing.finish()
    return load_runs(outcome.folder).iloc[0]


def _command(
    optimizers: Sequence[Named],
    task: Named | None,
    overrides: Sequence[str],
    output_dir: Location | None,
    config_dir: Location | None,
) -> tuple[Composer, list[str]]:
    if isinstance(overrides, str):
        raise InputError(f"overrides must be a list, as in overrides={overrides.split()}")
    caches.clear()
    words = []
    for group, given in ("optimizer", optimizers), ("task", [task] if task else []):
        if names := [
            each if isinstance(each, str) else notebook.dotted_name(each) for each in given
        ]:
            words.append(f"{group}={','.join(names)}")
    if output_dir is not None:
        words.append(f"output_dir={hydra_text(str(output_dir))}")
    return Composer(Path(config_dir) if config_dir else None), [*words, *overrides]


def _elsewhere(launcher: dict) -> dict:
    """Return a launcher that uses new processes, which import the user's files as they are now."""
    return ONE_WORKER if launcher["_target_"].endswith("BasicLauncher") else launcher
