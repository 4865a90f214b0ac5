"""Several real processes, over gloo."""

import io
import itertools
import os
import shlex
from functools import partial
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import torch
from support import BOUNDS, CPU, alive, jobs_of, runs_in, wait_until
from torch import nn

from bsbench.cli import main
from bsbench.errors import RunError
from bsbench.launch.identify import content_facts
from bsbench.launch.ranks import run_in_ranks
from bsbench.launch.run import carry_out
from bsbench.runs.folder import RunFolder
from bsbench.runs.writer import RunWriter
from bsbench.tasks import make_task
from bsbench.training.bounds import run_range_test
from bsbench.training.checkpoint import serialised
from bsbench.training.clocks import CheckpointClock
from bsbench.training.loop import Training
from bsbench.training.world import World

# Batches of 50, 50 and 1: uneven shares, and fewer examples than ranks. There are 7 test rows.
UNEVEN = "dataset.limit_train=101 trainer.batch_size=50 dataset.limit_test=7 trainer.epochs=3"
LINES = [
    "optimizer=sgdm model=cnn dataset.augment=true",
    f"{BOUNDS} trainer.accumulate=2",
    "optimizer=mpr+",
    "range_test.steps=300",
]


def run_all(jobs, folder, world):
    """One start-up for several runs."""
    for number, job in enumerate(jobs):
        run = RunFolder(Path(folder, str(number)))
        if world.is_leader:
            run.path.mkdir(parents=True)
            RunWriter(run).save(status="running")
        carry_out(job, content_facts(job.config), run, world)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_equal_one_process(ranks):
    jobs = [job for line in LINES for job in jobs_of(f"{UNEVEN} {line}")]
    run_all(jobs, "one", World(CPU))
    run_in_ranks(partial(run_all, jobs, "many"), [CPU] * ranks)
    *pairs, probed = zip(runs_in("one"), runs_in("many"), strict=True)
    for one, many in pairs:
        pd.testing.assert_frame_equal(one.metrics, many.metrics, rtol=2e-3, atol=1e-3)
        torch.testing.assert_close(
            one.checkpoint["model"], many.checkpoint["model"], rtol=0, atol=1e-4
        )
    pd.testing.assert_frame_equal(*(run.table("range_test.csv")[:120] for run in probed), rtol=1e-3)


def task_with_dropout(config, world, hook=None):
    def model(_):
        layers = nn.Flatten(), nn.Linear(64, 9), nn.BatchNorm1d(9), nn.Dropout(), nn.Linear(9, 10)
        made = nn.Sequential(*layers)
        if hook and world.rank == 1:
            made.register_forward_hook(hook())
        return made

    task = make_task(config, world.device)
    task.model = model
    return task


def check_resumed_range_test(config, world):
    saves = []

    def keep(search):
        if len(search["records"]) == 3 and len(search["records"][-1]["losses"]) == 5:
            saves.append(bytes(serialised(search)))

    with mock.patch.object(CheckpointClock, "is_due", return_value=True):
        whole = run_range_test(task_with_dropout(config, world), 0, world, {}, keep)
    saved = torch.load(io.BytesIO(world.from_leader(saves[0] if world.is_leader else b"")))
    resumed = run_range_test(task_with_dropout(config, world), 0, world, saved, lambda _: None)
    assert resumed.trials == whole.trials


def train_and_probe(configs, probing, world):
    states = []
    for config in configs:
        training = Training(task_with_dropout(config, world), config, 0, world, {})
        saves = [serialised(training.state()) for _ in training.run()]
        states.append(training.state()["model"])
        # In mid-epoch each rank has sums and a dropout stream of its own.
        saved = torch.load(io.BytesIO(world.from_leader(bytes(saves[1]))))
        resumed = Training(task_with_dropout(config, world), config, 0, world, saved)
        assert [row for row in resumed.run() if row][-1]["train_loss"] == training.history[-1][
            "train_loss"
        ]
        torch.testing.assert_close(resumed.state()["model"], states[-1], rtol=0, atol=0)

    check_resumed_range_test(probing.with_keys({"range_test.steps": 40}), world)

    def spoiler():
        steps = itertools.chain([1] * 30, itertools.repeat(float("nan")))
        return lambda _, __, logits: logits * next(steps)

    spoilt = task_with_dropout(probing, world, spoiler)
    found = run_range_test(spoilt, 0, world, {}, lambda _: None)
    torch.save({"states": states, "steps": [found.steps, len(found.rates)]}, f"rank{world.rank}.pt")


def test_ranks_agree_with_batch_norm_and_dropout_and_stop_together():
    configs = [job.config for job in jobs_of(f"{UNEVEN} optimizer=adam,pr+")]
    run_in_ranks(partial(train_and_probe, configs, jobs_of(UNEVEN)[0].config), [CPU] * 2)
    first, second = (torch.load(f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["steps"][1] == 31


def crash(how, world):
    if world.rank == 1:
        if how == "exit":
            os._exit(7)
        raise ZeroDivisionError("the real cause")
    world.add_up(torch.zeros(1))


@pytest.mark.parametrize("how, message", [("raise", "the real cause"), ("exit", "exit status 7")])
def test_crashed_rank_ends_the_run_with_its_error(how, message):
    with pytest.raises(RunError, match=f"Rank 1.*{message}"):
        run_in_ranks(partial(crash, how), [CPU] * 2)


def test_sweep_of_ddp_jobs_and_the_same_under_torchrun(bench):
    sweep = f"train -m {UNEVEN} optimizer=adam,pr trainer.devices=2"
    assert main(shlex.split(sweep)) == 0
    assert [run.summary["world_size"] for run in runs_in()] == [2, 2]

    torchrun = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d"
    torchrun += " --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 -m bsbench"
    result = bench.in_new_process(f"{sweep} output_dir=torchrun", torchrun.split())
    assert result.status == 0 and result.out.count("2 finished") == 1, result
    for one, other in zip(runs_in(), runs_in("torchrun"), strict=True):
        assert one.path.name == other.path.name
        pd.testing.assert_frame_equal(one.metrics, other.metrics)


def test_ranks_die_with_a_killed_parent(bench):
    process = bench.start("train optimizer=adam trainer.epochs=100000 trainer.devices=2")
    wait_until(lambda: any(Path().glob("results/runs/*/metrics.csv")))
    bench.children += (family := process.children(recursive=True))
    process.kill()
    wait_until(lambda: not any(map(alive, family)), seconds=10)
    assert "1 died" in bench("runs").out
