"""The learning-rate range test: SGD with momentum, at a rate that rises every step."""

import itertools
import math
import statistics
from collections.abc import Callable

import numpy as np
import torch

from bsbench.config.schema import BsadamConfig, Config, RangeTest
from bsbench.errors import RunError
from bsbench.optim.range_curve import (
    BOUND_RATIO,
    NoBoundsError,
    bounds_at_end_of_fall,
    find_bounds,
    three_digits,
)
from bsbench.progress import Progress, note
from bsbench.runs.files import write_csv
from bsbench.runs.folder import RunFolder
from bsbench.seeds import derive_seed
from bsbench.training.gradients import Gradients
from bsbench.training.network import Network
from bsbench.training.range_plot import save_range_plot
from bsbench.training.world import World

MOMENTUM = 0.9
RELIABLE_STEPS = 1000
STOP_FACTOR = 4  # the probe ends once the loss is this many times its start
STOP_WINDOW = 5  # going by the median of so many steps, as one small batch proves little
MAX_EXTENSIONS = 3


def run_range_test(
    fresh_network: Callable[[], Network], config: Config, folder: RunFolder, world: World
) -> tuple[float, float]:
    """Find the bounds, and save the curve and its plot whether or not that succeeds.

    Each probe has a model and random streams of its own, so later training is unaffected.
    """
    settings = config.range_test
    assert settings is not None
    say = note if world.is_leader else lambda _: None
    if settings.steps < RELIABLE_STEPS:
        say(
            f"range_test.steps={settings.steps} is a short probe. On a deep network it can put "
            "the bounds far too low; the default is 1200."
        )
    for extensions in itertools.count():
        rates, losses = probe(fresh_network(), config, _ramp(settings))
        try:
            bounds = find_bounds(rates, losses)
            break
        except NoBoundsError as error:
            if extensions == MAX_EXTENSIONS and error.reason == "never_rises":
                bounds = bounds_at_end_of_fall(rates, losses)
                if bounds[1] <= rates[-1] / 1000:  # it has been level for three decades
                    say("Range test: the loss never rises again, so max_lr is where its fall ends.")
                    break
            wider = _extended(settings, error, rates)
            if wider is None or extensions == MAX_EXTENSIONS:
                _save(folder, world, rates, losses, None)
                raise RunError(
                    f"The range test found no bounds: {error} (range_test.steps, start_lr, end_lr),"
                    f" or set optimizer.min_lr and optimizer.max_lr. See {folder.range_test}"
                ) from None
            settings = wider
            say(f"Range test: probing again, from {wider.start_lr:g} to {wider.last_lr:g}.")
    _save(folder, world, rates, losses, bounds)
    say(f"Range test: min_lr {bounds[0]:g}, max_lr {bounds[1]:g}")
    return bounds


def probe(network: Network, config: Config, ramp: list[float]) -> tuple[list[float], list[float]]:
    """Each rate, with the loss of the batch that it was applied to."""
    gradients, world = Gradients(network), network.world
    optimizer = torch.optim.SGD(
        network.weights,
        momentum=MOMENTUM,
        weight_decay=config.optimizer.weight_decay or 0.0,
        fused=world.device.type != "mps",
    )
    passes = (gradients.batches(derive_seed(config.seed, "probe", n)) for n in itertools.count())
    losses: list[float] = []
    with Progress("range test", len(ramp), shown=world.is_leader) as progress:
        for rate, batch in zip(ramp, itertools.chain.from_iterable(passes), strict=False):
            loss, _, _ = gradients.compute(batch)
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            # Summed over ranks, so that all of them stop on the same step.
            losses.append(world.add_up(loss).item() / batch.size)
            progress.advance()
            recent = statistics.median(losses[-STOP_WINDOW:])
            if not math.isfinite(losses[-1]) or recent > STOP_FACTOR * losses[0]:
                break
    return ramp[: len(losses)], losses


def with_bounds(config: Config, found: tuple[float, float] | None) -> Config:
    """Fill in whichever of Bsadam's bounds the user left unset."""
    optimizer = config.optimizer
    if found is None or not isinstance(optimizer, BsadamConfig):
        return config
    max_lr = optimizer.max_lr or found[1]
    min_lr = optimizer.min_lr or found[0]
    if min_lr > max_lr:
        if optimizer.min_lr:
            raise RunError(
                f"optimizer.min_lr={min_lr:g} is above the max_lr that the range test found "
                f"({max_lr:g}). Lower it, or set optimizer.max_lr too."
            )
        min_lr = three_digits(max_lr / BOUND_RATIO)
    return config.replace(optimizer=optimizer.replace(min_lr=min_lr, max_lr=max_lr))


def bounds_of(config: Config) -> dict[str, float]:
    is_bsadam = isinstance(config.optimizer, BsadamConfig)
    return config.optimizer.model_dump(include={"min_lr", "max_lr"}) if is_bsadam else {}


def _ramp(settings: RangeTest) -> list[float]:
    space = np.geomspace if settings.mode == "exponential" else np.linspace
    return space(settings.start_lr, settings.last_lr, settings.steps).tolist()


def _extended(settings: RangeTest, error: NoBoundsError, rates: list[float]) -> RangeTest | None:
    """A range that is likelier to hold the floor and its end, if there is one."""
    if error.reason == "too_short":
        return None
    if error.reason == "only_rises":
        return settings.replace(start_lr=settings.start_lr / 1000, end_lr=rates[-1])
    return settings.replace(end_lr=settings.last_lr * (10 if settings.mode == "linear" else 100))


def _save(
    folder: RunFolder,
    world: World,
    rates: list[float],
    losses: list[float],
    bounds: tuple[float, float] | None,
) -> None:
    if world.is_leader:
        rows = [{"lr": lr, "loss": loss} for lr, loss in zip(rates, losses, strict=True)]
        write_csv(folder.range_test, rows)
        save_range_plot(folder.range_test.with_suffix(".png"), rates, losses, bounds)
