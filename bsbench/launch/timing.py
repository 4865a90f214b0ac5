"""Times several optimizers side by side on one task, which is the only way that seconds compare."""

import math
import time
from contextlib import closing

from bsbench import interrupts
from bsbench.config.schema import Config
from bsbench.launch.devices import prepare_run, resolve_hardware
from bsbench.tasks import make_task
from bsbench.training import optimizer_spec
from bsbench.training.methods import Method, build_method
from bsbench.training.placing import suits_graphs
from bsbench.training.world import World

ROUNDS = 7  # after one more, to warm up
STEPS_PER_ROUND = 10  # enough for the work that some optimizers do only every few steps


def time_optimizers(configs: dict[str, Config]) -> dict[str, list[float]]:
    """Return each one's seconds per epoch of gradients, for several rounds taken in turns."""
    # If one of them cannot have its passes replayed from a graph, then none may.
    world = World(resolve_hardware(next(iter(configs.values()))).device(0))
    shared = min(configs.values(), key=lambda config: suits_graphs(config, world))
    prepare_run(shared, world.device)
    with closing(make_task(shared, world.device)) as task:
        methods = {
            name: build_method(task, _shortened(each), 0, world) for name, each in configs.items()
        }
        seconds: dict[str, list[float]] = {name: [] for name in methods}
        passes = dict.fromkeys(methods, 0.0)
        for number in range(ROUNDS + 1):
            for name, method in methods.items():
                interrupts.check()
                elapsed, done = _round(method, number)
                if number:
                    seconds[name].append(elapsed / (done - passes[name] or math.nan))
                passes[name] = done
    return {name: times for name, times in seconds.items() if all(map(math.isfinite, times))}


def _shortened(config: Config) -> Config:
    """Fit the whole schedule into the rounds, since a step's cost can change along it."""
    steps = (ROUNDS + 1) * (1 if optimizer_spec(config).is_full_batch else STEPS_PER_ROUND)
    return config.with_keys({"trainer.steps": steps, "trainer.epochs": None})


def _round(method: Method, number: int) -> tuple[float, float]:
    """Return the seconds that a round takes, and the epochs of gradients by its end."""
    steps = method.budget.steps // (ROUNDS + 1)
    started = time.perf_counter()
    for step in range(number * steps, (number + 1) * steps):
        method.step(step)
    method.stopwatch.read()  # this waits for a GPU to finish
    return time.perf_counter() - started, method.pause(number + 1)["gradient_passes"]
