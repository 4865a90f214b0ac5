"""Measure several optimizers side by side on one task, which is the only way that costs compare."""

import itertools
import math
import os
import time
from contextlib import closing

import torch

from bsbench import interrupts
from bsbench.config.schema import Config
from bsbench.launch.devices import prepare_run, resolve_hardware
from bsbench.tasks import make_task
from bsbench.tasks.base import Task
from bsbench.training import optimizer_spec
from bsbench.training.methods import Method, build_method
from bsbench.training.placing import suits_graphs
from bsbench.training.world import World

ROUNDS = 7  # after one more, to warm up
STEPS_PER_ROUND = 10  # enough for the work that some optimizers do only every few steps


def measure_costs(configs: dict[str, Config]) -> dict[str, dict]:
    """Return the optimizers' `timings` and `peak_bytes`, as a comparison's record has them."""
    # If one of them cannot have its passes replayed from a graph, then none may.
    world = World(resolve_hardware(next(iter(configs.values()))).device(0))
    shared = min(configs.values(), key=lambda config: suits_graphs(config, world))
    configs = {name: _shortened(config) for name, config in configs.items()}
    prepare_run(shared, world.device)
    with closing(make_task(shared, world.device)) as task:
        timings = _timings({n: build_method(task, each, 0, world) for n, each in configs.items()})
    plain = shared.with_keys({"trainer.cuda_graphs": False})  # a graph keeps memory of its own
    with closing(make_task(plain, world.device)) as task:
        _ = task.splits  # which are no part of any optimizer's memory
        peaks = {name: _peak_bytes(task, configs[name], world) for name in timings}
    return {"timings": timings, "peak_bytes": peaks}


def _timings(methods: dict[str, Method]) -> dict[str, list[float]]:
    """Return each one's seconds per epoch of gradients, for several rounds taken in turns."""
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


def _peak_bytes(task: Task, config: Config, world: World) -> int:
    """Return the most that tensors took at once, from building the model to the end of a round."""
    interrupts.check()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler says when it starts and stops
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        _round(build_method(task, config, 0, world), 0)
    events = [
        event
        for event in profile.kineto_results.events()
        if event.name() == "[memory]" and event.device_type().name.lower() == world.device.type
    ]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events), default=0)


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
