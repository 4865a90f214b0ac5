"""A run's range test: the search for Bsadam's bounds on its training data, and its files."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from bsbench.config.schema import BsadamConfig, Config
from bsbench.errors import RunError
from bsbench.optim import NoBoundsError
from bsbench.optim.bounds_search import FreshNetwork, RangeTest, held_out_count, search_bounds
from bsbench.optim.range_curve import MIN_POINTS
from bsbench.progress import Progress, note
from bsbench.runs.files import write_csv
from bsbench.runs.folder import RunFolder
from bsbench.seeds import derive_seed
from bsbench.training.gradients import Gradients
from bsbench.training.network import Network
from bsbench.training.optimizers import cycle_length
from bsbench.training.world import World

RELIABLE_STEPS = 1000
MAX_HELD_OUT = {"accuracy": 2000, "perplexity": 20_000}  # examples; tokens


def run_range_test(
    fresh_network: Callable[[], Network], config: Config, folder: RunFolder, world: World
) -> dict[str, Any]:
    """What the summary says of it: its cost, and the bounds or why there are none.

    Every network here has weights and random streams of its own, so training is unaffected.
    """
    settings = config.range_test
    assert settings is not None
    say = note if world.is_leader else lambda _: None
    is_short = settings.steps < RELIABLE_STEPS
    if is_short:
        say(
            f"range_test.steps={settings.steps} is a short probe, with short trials. On a deep "
            "network it can put the bounds far too low; the default is 1200."
        )
    network = fresh_network()
    whole = network.train_split
    batches, most = whole.batch_count(network.batch_size), MAX_HELD_OUT[network.data.metric]
    train, held_out = whole.carve(held_out_count(whole.targets, most))
    del network

    def fresh() -> FreshNetwork:
        network = fresh_network()
        network.train_split = train

        def losses() -> Iterator[float]:
            gradients = Gradients(network)
            for number in itertools.count():
                for batch in gradients.batches(derive_seed(config.seed, "probe", number)):
                    progress.advance()
                    # Summed over ranks, so that all of them take the same decisions.
                    yield world.add_up(gradients.compute(batch)[0]).item() / batch.size

        def held_out_loss() -> float:
            world.share_buffers(network.model)
            return network.evaluate("held_out", held_out)["held_out_loss"]

        return FreshNetwork(network.weights, losses(), held_out_loss)

    space = np.geomspace if settings.mode == "exponential" else np.linspace
    with Progress("range test", None, shown=world.is_leader) as progress:
        found = search_bounds(
            fresh,
            space(settings.start_lr, settings.last_lr, settings.steps).tolist(),
            batches=batches,
            **cycle_length(config.trainer.epochs, batches),
            **config.trial_options,
        )
    if settings.steps < MIN_POINTS:
        found = replace(found, chosen=None)
    if world.is_leader:
        _save(folder, found)

    cost = {"range_test_steps": found.steps, "range_test_seconds": found.seconds}
    try:
        min_lr, max_lr = found.bounds
    except NoBoundsError as error:
        if is_short:  # which says little about Bsadam
            raise RunError(
                f"range_test.steps={settings.steps} is too few to find bounds. Raise it, or set "
                f"optimizer.max_lr. See {folder.range_test.with_suffix('.png')}"
            ) from None
        return cost | {"status": "no_bounds", "finding": str(error)}
    say(f"Range test: min_lr {min_lr:g}, max_lr {max_lr:g}, in {found.steps:,} steps")
    return cost | {"min_lr": min_lr, "max_lr": max_lr}


def with_bounds(config: Config, found: dict[str, Any]) -> Config:
    if "max_lr" not in found:
        return config
    bounds = {key: found[key] for key in ("min_lr", "max_lr")}
    return config.replace(optimizer=config.optimizer.replace(**bounds))


def bounds_of(config: Config) -> dict[str, float]:
    is_bsadam = isinstance(config.optimizer, BsadamConfig)
    return config.optimizer.model_dump(include={"min_lr", "max_lr"}) if is_bsadam else {}


def _save(folder: RunFolder, found: RangeTest) -> None:
    from bsbench.report.range_plot import save_range_plot  # matplotlib is slow to import

    curve = [{"lr": lr, "loss": loss} for lr, loss in zip(found.rates, found.losses, strict=True)]
    write_csv(folder.range_test, curve)
    trials = [trial._asdict() | {"chosen": int(trial is found.chosen)} for trial in found.trials]
    write_csv(folder.range_trials, trials)
    save_range_plot(folder)
