import math

import pytest
import torch
from support import (
    BOUNDS,
    CG,
    CPU,
    FIRST_ORDER,
    OPTIMIZERS,
    assert_same_run,
    config_of,
    plain_batches,
    runs_in,
    task_of,
)
from torch import nn
from torch.nn.functional import cross_entropy

from bsbench.seeds import derive_seed
from bsbench.training import clocks
from bsbench.training.methods import build_method
from bsbench.training.objective import Objective
from bsbench.training.schedules import Budget, rate_factor
from bsbench.training.world import World


def method_for(line, model=None):
    task = task_of(line)
    if model is not None:
        task.model = lambda _: model
    return build_method(task, task.config, 0, World(CPU))


def test_default_run(bench):
    result = bench("train")
    [run] = runs_in()
    summary, metrics = run.summary, run.metrics
    assert f"{summary['test_accuracy']:.2%}" in result.out and run.path.name in result.out
    assert summary["test_accuracy"] == metrics.test_accuracy.iloc[-1] > 0.96
    expected = {"format": 2, "status": "finished", "rows": 1797, "classes": 10, "world_size": 1}
    assert summary.items() >= expected.items()
    assert metrics.epoch.tolist() == metrics.gradient_passes.tolist() == list(range(1, 31))
    assert (summary["metric"], summary["higher_is_better"]) == ("accuracy", True)
    assert metrics.step.tolist() == list(range(12, 361, 12))
    assert summary["optimizer_state_bytes"] == 2 * 4 * summary["parameters"]
    assert 0 < summary["optimizer_seconds"] < summary["seconds"]
    assert metrics.phase.tolist() == [1] * 12 + [2] * 12 + [3] * 6
    assert metrics.rate_q50.between(metrics.lower_bound, metrics.upper_bound).all()
    assert "optimizer" not in run.checkpoint


@pytest.mark.parametrize("clip", [None, 0.3])
def test_loop_equals_a_plain_torch_loop(bench, clip):
    line = "optimizer=sgdm trainer.epochs=5 optimizer.weight_decay=0.01"
    line += f" trainer.clip_norm={clip or 'null'}"
    task = task_of(line)
    model, splits = Objective(task, 0, World(CPU)).model, task.splits
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4])
    for epoch in range(1, 6):
        total = 0
        for inputs, targets in plain_batches(splits["train"], 128, derive_seed(0, "epoch", epoch)):
            optimizer.zero_grad()
            loss = cross_entropy(model(inputs), targets)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf)
            optimizer.step()
            total += loss.item() * len(targets)
        scheduler.step()
    [(inputs, targets)] = plain_batches(splits["test"], 360)
    run = bench.train(line)
    torch.testing.assert_close(run.checkpoint["model"], model.state_dict())
    assert run.summary["train_loss"] == pytest.approx(total / 1437, rel=1e-5)
    assert run.summary["test_loss"] == pytest.approx(
        cross_entropy(model(inputs), targets).item(), rel=1e-5
    )


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_learns_images_and_text(bench, toy_ptb, optimizer):
    extra = BOUNDS if optimizer == "bsadam" else ""
    for pair in "model=cnn", toy_ptb:
        rate = "optimizer.lr=0.01" if optimizer in FIRST_ORDER else ""
        losses = bench.train(
            f"{pair} optimizer={optimizer} trainer.epochs=3 {extra} {rate}"
        ).metrics.test_loss
        assert losses.iloc[-1] < losses.iloc[0]


@pytest.mark.parametrize("model", ["resnet34", "densenet121", "senet34"])
def test_deep_models_train_with_a_last_batch_of_one(bench, model):
    limits = "dataset.limit_train=9 dataset.limit_test=4 trainer.batch_size=8 trainer.epochs=1"
    assert (
        bench.train(f"dataset=digits model={model} {BOUNDS} {limits}").summary["status"]
        == "finished"
    )


@pytest.mark.parametrize(
    "line, factors",
    [
        ("scheduler=step", [1] * 8 + [0.1] * 2),
        ("scheduler=constant scheduler.warmup_epochs=2", [1 / 4, 3 / 4] + [1] * 8),
        ("scheduler=cosine", [math.cos(math.pi * n / 20) ** 2 for n in range(10)]),
        ("scheduler=one_cycle scheduler.ratio=5", [0.4, 0.6, 0.8, 1, 0.8, 0.6, 0.4, 0.2, 0.2, 0.2]),
        ("scheduler=linear", [1 - n / 10 for n in range(10)]),
        ("scheduler=wsd scheduler.warmup_steps=4", [1 / 4, 3 / 4] + [1] * 7 + [0.5]),
    ],
)
def test_schedules_at_each_epochs_first_step(line, factors):
    for budget in "trainer.epochs=10", "trainer.steps=20":
        config = config_of(f"optimizer=adam {line} {budget}")
        ours = [
            rate_factor(config.scheduler, 2 * n, Budget.of(config.trainer, 2)) for n in range(10)
        ]
        if not ("one_cycle" in line and "steps" in budget):  # which then moves at every step
            assert ours == pytest.approx(factors)


def test_a_budget_of_steps_is_the_same_training(bench, toy_ptb):
    for task, steps in ("dataset.augment=true", 24), (toy_ptb, 12):  # the text's has dropout
        line = f"{task} optimizer=adam scheduler=cosine"
        by_epoch = bench.train(f"{line} trainer.epochs=2")
        by_step = bench.train(f"{line} trainer.steps={steps} trainer.eval_every=5")
        torch.testing.assert_close(
            by_step.checkpoint["model"], by_epoch.checkpoint["model"], rtol=0, atol=0
        )
        assert by_step.metrics.step.tolist() == [*range(5, steps, 5), steps]
        assert by_step.metrics.epoch.tolist() == pytest.approx(by_step.metrics.step * 2 / steps)


def test_twenty_evaluations_and_bsadams_phases_follow_the_steps(bench):
    metrics = bench.train(f"{BOUNDS} trainer.steps=40").metrics
    assert metrics.step.tolist() == list(range(2, 41, 2))
    assert metrics.phase.tolist() == [1] * 8 + [2] * 8 + [3] * 4


@pytest.mark.parametrize("line", ["optimizer=pr", "optimizer=adam dataset=iris dataset.folds=2"])
def test_steps_for_conjugate_gradient_and_for_a_study(bench, line):
    run = bench.train(f"{line} trainer.steps=7 trainer.eval_every=3")
    assert run.metrics.step.tolist() == [3, 6, 7]


def test_pieces_are_smaller_and_give_the_same_gradient(bench, toy_ptb, monkeypatch):
    for task in "trainer.batch_size=100", f"{toy_ptb} model.dropout=0":
        line = f"{task} optimizer=sgdm optimizer.lr=0.1 trainer.epochs=2"
        whole, pieces = bench.train(line), bench.train(f"{line} trainer.accumulate=3")
        torch.testing.assert_close(pieces.checkpoint["model"], whole.checkpoint["model"])
        assert pieces.metrics.test_loss.tolist() == pytest.approx(whole.metrics.test_loss, rel=1e-5)
    method, sizes = method_for("optimizer=sgd trainer.batch_size=100 trainer.accumulate=3"), []
    method.objective.model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    method.step(0)
    assert sizes == [33, 33, 34]


def test_a_tuning_run_can_leave_the_test_split_alone(bench):
    line = "optimizer=adam trainer.epochs=2 dataset.val_fraction=0.2"
    blind, seeing = bench.train(f"{line} trainer.score_test=false"), bench.train(line)
    assert not blind.metrics.filter(like="test").size
    assert blind.summary["val_loss"] == seeing.summary["val_loss"]


def test_checkpoints_take_under_2_percent_however_slow(monkeypatch):
    now, saving = [0.0], 0.0
    monkeypatch.setattr(clocks.time, "monotonic", lambda: now[0])
    clock = clocks.CheckpointClock([torch.empty(50_000_000, device="meta")])  # 200 MB
    for _ in range(3600):
        now[0] += 1
        if clock.is_due():
            with clock.saving():
                now[0] += 2
            saving += 2
    assert 0.01 < saving / now[0] < 0.02


def test_divergence_is_a_result(bench):
    result = bench("train optimizer=sgdm optimizer.lr=1e6")
    [run] = runs_in()
    assert result.status == 0 and "diverged in epoch 1" in result.out
    assert run.summary["status"] == "diverged"


def test_bf16_is_used_and_stays_close(bench):
    line = "optimizer=sgdm trainer.epochs=2"
    plain, fast = bench.train(line), bench.train(f"{line} trainer.precision=bf16")
    assert fast.summary["test_loss"] == pytest.approx(plain.summary["test_loss"], rel=0.02)
    method, types = method_for(f"{line} trainer.precision=bf16"), []
    method.objective.model.register_forward_hook(lambda _, __, logits: types.append(logits.dtype))
    method.step(0)
    assert types == [torch.bfloat16]


def test_every_job_of_a_sweep_is_compiled(bench, monkeypatch):
    """Each needs a graph for its full batches and one for its last, past a shared limit of 8."""
    graphs, compile = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda model, **k: compile(model, backend=backend, **k))
    line = "optimizer=sgdm trainer.epochs=1 dataset.limit_train=200"
    bench(f"train -m {line} trainer.compile=true trainer.batch_size=101,102,103,104,105,106")
    assert len(graphs) == 12
    assert_same_run(bench.train(f"{line} trainer.compile=true"), bench.train(line))


@pytest.mark.parametrize("rule", CG)
def test_cg_objective_is_the_whole_set_whatever_the_chunks(rule):
    method = method_for(f"optimizer={rule} trainer.batch_size=100 optimizer.weight_decay=0.01")
    value, objective = method.value(), method.objective
    [(inputs, targets)] = plain_batches(objective.train_split, 5000)
    expected = cross_entropy(objective.model(inputs), targets)
    expected += 0.005 * sum(weight.square().sum() for weight in objective.weights)
    assert value == pytest.approx(expected.item(), rel=1e-6)
    gradients = torch.autograd.grad(expected, objective.weights)
    torch.testing.assert_close([weight.grad for weight in objective.weights], list(gradients))


def test_cg_objective_repeats_and_statistics_move_once(toy_ptb):
    norm = nn.BatchNorm1d(16)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), norm, nn.Dropout(), nn.Linear(16, 10))
    for line, own in (toy_ptb, None), ("dataset.augment=true trainer.batch_size=2000", model):
        method = method_for(f"optimizer=mpr+ optimizer.c2=0.01 {line}", own)
        assert method.value() == method.value()
    norm.reset_running_stats()
    for step in range(3):
        method.step(step)
    row = method.pause(1)
    assert norm.num_batches_tracked == 3 < row["gradient_passes"] - 1
    assert row["train_loss"] == method.value()
