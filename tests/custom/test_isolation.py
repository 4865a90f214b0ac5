"""A run with a user's code depends on its own settings alone, and resumes to the same result."""

from pathlib import Path

import pytest
import torch
from support import assert_same_run, runs_in, task_of
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from bsbench.seeds import derive_seed, seed_all

MINE = """
import collections, ctypes, os, re, signal, time, numpy, torch
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

CALLS = [0]

class Line:
    def datasets(self):
        x = torch.randn(40, 2)
        return dict.fromkeys(["train", "val", "test"], TensorDataset(x, x.sum(1, keepdim=True)))

    def model(self):
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))

    def loss(self, model, batch):
        return (model(batch[0]) - batch[1]).square().mean()

class Annealed(Line):
    calls = 0

    def loss(self, model, batch):
        self.calls += model.training
        return super().loss(model, batch) + self.calls / 20 * model[0].weight.square().sum()

class Global(Line):
    def loss(self, model, batch):
        CALLS[0] += model.training
        return super().loss(model, batch) + CALLS[0] / 20 * model[0].weight.square().sum()

class Stream(IterableDataset):
    def __init__(self):
        self.generator = numpy.random.default_rng(0)

    def __iter__(self):
        for _ in range(21):
            x = torch.randn(2) + self.generator.normal()
            yield x, x.sum(0, keepdim=True)

class Streamed(Line):
    def datasets(self):
        return super().datasets() | {"train": Stream(), "test": Stream()}

class Keeps(torch.optim.SGD):
    def __init__(self, params, kind, lr=0.05):
        super().__init__(params, lr)
        self.kind, self.steps, self.means = kind, 0, {}
        self.recent, self.generator = collections.deque(maxlen=2), numpy.random.default_rng(0)

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for w in self.param_groups[0]["params"]:
            if self.kind == "tensors":
                w.grad = self.means.setdefault(w, torch.zeros_like(w)).lerp_(w.grad, 0.5)
            elif self.kind == "deque":
                self.recent.append(w.grad.norm())
                w.grad /= max(self.recent)
            elif self.kind == "generator":
                w.grad *= self.generator.random()
            elif self.kind == "object":
                self.state[w]["random"] = numpy.random.default_rng(0)
            w.grad /= self.steps**0.5
        super().step()

class Meddles(torch.optim.SGD):
    def step(self):
        super().step()
        if not CALLS[0]:
            CALLS[0] = nn.modules.module.register_module_forward_hook(lambda m, x, y: y * 0.9)
        torch.set_grad_enabled(False)

class Hangs(torch.optim.SGD):
    def step(self):
        time.sleep(3600)

class Segfaults(torch.optim.SGD):
    def step(self):
        os.kill(os.getpid(), signal.SIGBUS)

class Exits(torch.optim.SGD):
    def step(self):
        raise SystemExit(7)

def poly(done, power=2):
    return (1 - done) ** power

def negative(done):
    return -1
"""
SHORT = "trainer.steps=12 trainer.eval_every=4 trainer.batch_size=8"


@pytest.fixture(autouse=True)
def own_files(write_code):
    write_code(mine=MINE, rude="import os, torch\ntorch.set_default_dtype(torch.float64)\n" + MINE)


def test_a_task_s_state_does_not_reach_the_next_run(bench):
    line = f"task=mine.Global optimizer=adam {SHORT}"
    assert bench(f"train -m {line} seed=0,1,2").status == 0
    assert_same_run(runs_in()[2], bench.train(f"{line} seed=2"))


def test_a_range_test_leaves_no_state_on_the_task(bench):
    line = f"task=mine.Annealed {SHORT}"
    found = bench.train(f"{line} range_test.steps=100")
    bounds = " ".join(f"optimizer.{key}={found.summary[key]}" for key in ("min_lr", "max_lr"))
    assert_same_run(found, bench.train(f"{line} {bounds}"))


def test_an_optimizer_cannot_touch_or_hold_up_its_rivals(bench):
    rivals = "rude.Meddles,mine.Meddles,mine.Hangs,mine.Segfaults,mine.Exits,torch.optim.Adam,adamw"
    result = bench(f"train -m optimizer={rivals} {SHORT} trainer.stall_seconds=1")
    runs = {run.summary["optimizer"]: run for run in runs_in()}
    assert_same_run(runs["adamw"], bench.train(f"optimizer=adamw {SHORT}"))
    assert_same_run(runs["Adam"], bench.train(f"optimizer=torch.optim.Adam {SHORT}"))
    line = 1 + MINE.splitlines().index("        time.sleep(3600)")
    for name, cause in [
        ("Hangs", f"no progress for 1 seconds, at mine.py, line {line}: time.sleep(3600)"),
        ("Segfaults", "was killed by SIGBUS"),
        ("Exits", "ended with exit status 7"),
    ]:
        assert runs[name].summary["status"] == "failed"
        assert cause in runs[name].summary["error"] and cause in result.out


@pytest.mark.parametrize(
    "line, is_saved",
    [
        ("optimizer=mine.Keeps +optimizer.kind=count", True),
        ("optimizer=mine.Keeps +optimizer.kind=tensors", True),
        ("optimizer=mine.Keeps +optimizer.kind=deque", False),
        ("optimizer=mine.Keeps +optimizer.kind=generator", False),
        ("optimizer=mine.Keeps +optimizer.kind=object", False),
        ("optimizer=adam task=mine.Annealed", True),
        ("optimizer=adam task=mine.Global", True),
        ("optimizer=adam task=mine.Streamed", True),
        ("optimizer=adam task=mine.Line trainer.ema=0.7", True),
        ("optimizer=adam scheduler=mine.poly", True),
    ],
)
@pytest.mark.parametrize("steps", [4, 7])
def test_state_outside_the_state_dict_is_saved_or_the_run_starts_again(
    bench, cut, write_code, line, is_saved, steps
):
    line = f"{line} {SHORT}"
    whole = bench.train(line)
    write_code()
    cut(line, steps, "cut", every_step=True)
    write_code()
    said = bench(f"train {line} output_dir=cut").err
    assert ("Resuming after" if is_saved else "Starting this run again") in said
    assert_same_run(*runs_in("cut"), whole)


def test_a_stream_is_the_same_on_two_ranks_and_other_for_another_seed(bench):
    line = f"task=mine.Streamed optimizer=sgd {SHORT}"
    Path("mine.py").write_text(MINE.replace("nn.BatchNorm1d(2), ", ""))
    one, two, other = (bench.train(f"{line} {k}") for k in ("", "trainer.devices=2", "seed=1"))
    torch.testing.assert_close(one.checkpoint["model"], two.checkpoint["model"])
    assert one.summary["test_rows"] == 21 and one.summary["test_loss"] != other.summary["test_loss"]


@pytest.mark.parametrize(
    "line, advice",
    [
        ("task=mine.Streamed optimizer=sgd", "Set trainer.steps"),
        (f"task=mine.Streamed optimizer=mpr+ {SHORT}", "needs a map-style Dataset"),
        ("optimizer=sgd scheduler=mine.negative", "0 or more"),
        ("optimizer=sgd scheduler=mine.poly +scheduler.pwer=1", "It accepts: power=2"),
        ("optimizer=sgd trainer.ema=1", "less than 1"),
    ],
)
def test_mistakes_get_one_line(bench, line, advice):
    assert advice in bench.refusal(f"train {line}")


def test_the_average_of_the_weights_is_torch_s_and_leaves_training_alone(bench):
    line = "task=mine.Line optimizer=sgd scheduler=constant trainer.steps=6 trainer.batch_size=40"
    run = bench.train(f"{line} trainer.ema=0.7")
    task = task_of(line)
    seed_all(derive_seed(0, "weights"))
    model, batch = task.user.model(), task.loaded.datasets["train"].tensors
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7), use_buffers=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(6):
        optimizer.zero_grad()
        task.user.loss(model, batch).backward()
        optimizer.step()
        average.update_parameters(model)
    for name, tensor in average.module.state_dict().items():
        if tensor.is_floating_point():
            torch.testing.assert_close(run.checkpoint["model"][name], tensor)
    assert run.summary["test_loss"] == pytest.approx(task.user.loss(average.eval(), batch).item())


def test_a_schedule_of_the_user_s_sets_the_rate_and_is_part_of_the_identity(bench, write_code):
    line = "optimizer=sgd scheduler=mine.poly trainer.steps=4 trainer.eval_every=1"
    rates = bench.train(f"{line} +scheduler.power=3", "out").metrics.lr
    assert list(rates) == pytest.approx([0.1 * (1 - step / 4) ** 3 for step in range(4)])
    write_code(mine=MINE.replace("(1 - done)", "(1 - done / 2)"))
    assert "Finished" in bench(f"train {line} +scheduler.power=3 output_dir=out").out
    assert bench("report out").status == 0


@pytest.mark.parametrize("content", ["", "{", "[]"])
def test_a_damaged_summary_is_restored_from_the_checkpoint(bench, content):
    run = bench.train(line := "optimizer=adam trainer.epochs=2", "out")
    before = run.summary["test_loss"]
    (run.path / "summary.json").write_text(content)
    assert bench.train(line, "out").summary["test_loss"] == before
