"""Turning a command line into its jobs, every one checked before any of them starts."""

import itertools
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hydra.core.override_parser.types import Override

from bsbench.config.compose import Composer, ignored, quoted, resolved
from bsbench.config.schema import Command, CustomOptimizer, FirstOrder, Job
from bsbench.config.size import needs_no_gpu
from bsbench.config.validate import validate
from bsbench.errors import InputError
from bsbench.progress import Progress, note

MAX_JOBS = 10_000
QUICKLY_CHECKED = 300  # jobs, in about a second
PAIR_AND_OPTIMIZER = ("dataset", "model", "optimizer")
WITH_OPTIONAL_PLUS = ("+experiment=", "+task=", "+suite=")
SHAPES_SCHEDULE = ("scheduler.after", "scheduler.factor")

Grid = dict[str, list[str]]  # per key, the overrides to try


@dataclass(frozen=True)
class Plan:
    jobs: list[Job]
    is_sweep: bool
    launcher: dict[str, Any]  # the first job's `hydra.launcher`


def make_plan(composer: Composer, command: Command, words: Sequence[str], multirun: bool) -> Plan:
    asked = asked_for(composer, words)
    if theirs := [key for key in asked if key.partition(".")[0] in ("suite", "compare")]:
        raise InputError(f"{theirs[0]} is for `bsbench compare`.")
    swept = [key for key, values in asked.items() if len(values) > 1]
    # Hydra would silently run one job for an experiment or a launcher that is named without -m.
    is_sweep = multirun or "experiment" in asked or "hydra/launcher" in asked
    if swept and not is_sweep:
        key, _, value = next(
            w for w in words if w.lstrip("+").startswith(f"{swept[0]}=")
        ).partition("=")
        raise InputError(
            f"{key}={value} lists several values. Add -m to sweep over them, "
            f"or quote it as one value: {quoted(key, value)}"
        )

    grids = list(_grids(composer, asked, is_sweep))
    if not grids:
        raise InputError("The experiment has no run with that dataset, model and optimizer.")
    combinations = (job for grid in grids for job in _override_lists(composer, grid))
    override_lists = list(itertools.islice(combinations, MAX_JOBS + 1))
    if len(override_lists) > MAX_JOBS:
        raise InputError(f"That sweep has over {MAX_JOBS:,} jobs. Split it into several.")

    jobs: dict[str, Job] = {}  # by settings: a grid can name one run twice
    with Progress("checking", len(override_lists), unit="job", shown=is_sweep) as progress:
        if len(override_lists) > QUICKLY_CHECKED:
            note(f"Checking {len(override_lists):,} jobs.")
        for overrides in override_lists:
            job = _job(composer, command, overrides)
            jobs.setdefault(job.config.model_dump_json(), job)
            progress.advance()
    planned = list(jobs.values())
    if not is_sweep and not composer.config_dir and not any("hydra" in key for key in asked):
        return Plan(planned, is_sweep, {})
    launcher = launcher_of(composer, planned[0])
    if "submitit_folder" in launcher:  # each job asks for what it needs
        planned = [replace(job, resources=launcher_of(composer, job)) for job in planned]
    return Plan(planned, is_sweep, launcher)


def _override_lists(composer: Composer, grid: Grid) -> Iterator[list[str]]:
    """Yield each job's overrides. An argument for a user's class is kept from the others."""
    optimizers = grid.get("optimizer", [])
    takers = composer.takers_of_arguments(optimizers) if len(optimizers) > 1 else []
    for words in itertools.product(*grid.values()):
        is_other = takers and not set(takers).intersection(words)
        yield [word for word in words if not (is_other and is_for_a_class(word))]


def is_for_a_class(word: str) -> bool:
    """Return whether an override is an argument of a user's optimizer, or says how to call one."""
    found = re.match(r"(\+*)optimizer\.(\w+)", word)
    if found is None or found[2] in FirstOrder.model_fields:
        return False
    return bool(found[1]) or found[2] in CustomOptimizer.model_fields.keys() - {"name"}


def _job(composer: Composer, command: Command, overrides: list[str]) -> Job:
    settings, choices = composer.settings(overrides)
    names_scheduler = "scheduler" in choices or any(
        word.lstrip("+").startswith(SHAPES_SCHEDULE) for word in overrides
    )
    config = validate(settings, command)
    return Job(
        command, config, overrides, names_scheduler, composer.names_decay(overrides, settings)
    )


def asked_for(composer: Composer, words: Sequence[str]) -> Grid:
    # Most Hydra projects have no default experiment, so their users are used to the plus.
    words = [word[1:] if word.startswith(WITH_OPTIONAL_PLUS) else word for word in words]
    asked = grid_of(composer, words)
    if any(key.startswith("hydra.sweeper") for key in asked):  # only an experiment's are honoured
        raise ignored("sweeper.params")
    return asked


def launcher_of(composer: Composer, job: Job) -> dict[str, Any]:
    composed = composer.compose(job.overrides)
    composer.check_hydra_settings(composed, job.overrides)
    if "partition" in composed.hydra.launcher and job.config.trainer.devices == "all":
        raise InputError("Slurm needs a GPU count. Set trainer.devices=N.")
    if needs_no_gpu(job.config):
        composed.trainer.accelerator = "cpu"  # so that it asks Slurm for none
    composed.hydra.sweep.dir = "{sweep}"  # for the executor to fill in
    return resolved(composed.hydra.launcher)


def grid_of(composer: Composer, words: Sequence[str]) -> Grid:
    return {override.key_or_group: _values(override) for override in map(composer.parse, words)}


def _values(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not override.is_discrete_sweep():
        raise InputError(f"{override.input_line} is not a list of values; write them as a,b,c.")
    values = itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1)
    return [f"{override.get_key_element()}={value}" for value in values]


def _grids(composer: Composer, asked: Grid, is_sweep: bool) -> Iterator[Grid]:
    """Yield the experiments' grids under the command line, or else the command line alone."""
    if not is_sweep or "experiment" not in asked:
        yield asked
        return
    for experiment in asked["experiment"]:
        composed = composer.compose([experiment])
        params = composed.hydra.sweeper.params or {}
        shared = grid_of(composer, [f"{key}={value}" for key, value in params.items()])
        for line in composed.get("grids", [""]):
            own = shared | grid_of(composer, shlex.split(line))
            grid = own | asked | {"experiment": [experiment]}
            # Naming an optimizer picks its rows, whose pinned rates would not suit another.
            for group in PAIR_AND_OPTIMIZER:
                if group in own and group in asked:
                    grid[group] = [option for option in asked[group] if option in own[group]]
            if all(grid.values()):
                yield grid
