"""A run's range test: the search for Bsadam's bounds on its training data."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from bsbench.config.schema import BsadamConfig, Config
from bsbench.errors import RunError
from bsbench.optim import NoBoundsError
from bsbench.optim.bounds_search import RangeTest, most_steps, search_bounds
from bsbench.optim.range_curve import MIN_POINTS
from bsbench.progress import Progress, note
from bsbench.tasks.base import Task
from bsbench.training.checkpoint import State
from bsbench.training.schedules import Budget
from bsbench.training.search_networks import SearchNetworks
from bsbench.training.world import World

RELIABLE_STEPS = 1000


def run_range_test(
    task: Task, seed: int, world: World, saved: State, save: Callable[[State], None]
) -> RangeTest:
    """Run the range test, or resume it from `saved`, which is what the leader last gave `save`."""
    config, settings = task.config, task.config.range_test
    assert settings is not None
    if settings.steps < RELIABLE_STEPS and world.is_leader:
        note(
            f"range_test.steps={settings.steps} is a short probe, with short trials. On a deep "
            "network it can put the bounds far too low; the default is 1200."
        )
    if saved and world.is_leader:
        done = sum(len(record["losses"]) for record in saved["records"])
        note(f"Resuming the range test after step {done}.")
    whole = task.splits["train"]
    batches = whole.batch_count(config.trainer.batch_size or whole.size)
    space = np.geomspace if settings.mode == "exponential" else np.linspace
    budget = Budget.of(config.trainer, batches)
    most = most_steps(settings.steps, budget.steps)
    with Progress("range test", most, shown=world.is_leader) as progress:
        progress.describe("may end early")
        networks = SearchNetworks(task, seed, world, progress, saved, save)
        found = search_bounds(
            networks.fresh,
            space(settings.start_lr, settings.last_lr, settings.steps).tolist(),
            batches=batches,
            **budget.cycle,
            **config.trial_options,
        )
    found.seconds = networks.seconds
    if settings.steps < MIN_POINTS:
        return replace(found, chosen=None)
    learnt = [trial for trial in found.trials if found.has_learnt(trial)]
    if learnt and not found.chosen and settings.steps < RELIABLE_STEPS:  # a little is all they can
        found.chosen = min(learnt, key=lambda trial: trial.held_out_loss)
    return found


def conclusion(found: RangeTest, config: Config) -> dict[str, Any]:
    """Return the range test's cost for the summary, with the bounds or why there are none."""
    assert config.range_test is not None
    cost = {"range_test_steps": found.steps, "range_test_seconds": found.seconds}
    try:
        return cost | dict(zip(("min_lr", "max_lr"), found.bounds, strict=True))
    except NoBoundsError as error:
        if config.range_test.steps < RELIABLE_STEPS:  # which says little about Bsadam
            raise RunError(
                f"range_test.steps={config.range_test.steps} is too few to find bounds. Raise it, "
                "or set optimizer.max_lr. The run's range_test.png shows what it saw."
            ) from None
        return cost | {"status": "no_bounds", "finding": str(error)}


def with_bounds(config: Config, found: dict[str, Any]) -> tuple[Config, dict[str, float]]:
    """Return the config to train with, and its bounds if it has any."""
    if not isinstance(config.optimizer, BsadamConfig):
        return config, {}
    bounds = {key: found.get(key, getattr(config.optimizer, key)) for key in ("min_lr", "max_lr")}
    return config.replace(optimizer=config.optimizer.replace(**bounds)), bounds
