import math

import pytest
import torch
from support import BOUNDS, CG, FIRST_ORDER, OPTIMIZERS, config_of, runs_in
from torch import nn
from torch.nn.functional import cross_entropy

from bsbench.data.batches import Shard
from bsbench.data.catalog import source_for
from bsbench.data.splits import split_source
from bsbench.seeds import derive_seed
from bsbench.training.full_batch import FullBatchStepper
from bsbench.training.network import Network, initial_model, perplexity
from bsbench.training.optimizers import rate_factor
from bsbench.training.world import World

CPU = torch.device("cpu")


def network_for(config, model=None):
    data = split_source(source_for(config), config.dataset, CPU)
    return Network(model or initial_model(config, data, config.seed), config, data, World(CPU))


def test_default_run(bench):
    result = bench("train")
    [run] = runs_in()
    summary, metrics = run.summary, run.metrics
    assert f"{summary['test_accuracy']:.2%}" in result.out and run.path.name in result.out
    assert summary["test_accuracy"] == metrics.test_accuracy.iloc[-1] > 0.96
    expected = {"format": 1, "status": "finished", "rows": 1797, "classes": 10, "world_size": 1}
    assert summary.items() >= expected.items()
    assert metrics.epoch.tolist() == metrics.gradient_passes.tolist() == list(range(1, 31))
    assert metrics.phase.tolist() == [1] * 12 + [2] * 12 + [3] * 6
    assert metrics.rate_q50.between(metrics.lower_bound, metrics.upper_bound).all()
    assert "optimizer" not in run.checkpoint


def test_loop_equals_a_plain_torch_loop(bench):
    line = "optimizer=sgdm trainer.epochs=5 optimizer.weight_decay=0.01"
    network = network_for(config_of(line))
    model, splits = network.model, network.data.splits
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4])
    for epoch in range(1, 6):
        total = 0
        for inputs, targets, _ in splits["train"].batches(
            128, Shard(), derive_seed(0, "epoch", epoch)
        ):
            optimizer.zero_grad()
            loss = cross_entropy(model(inputs), targets)
            loss.backward()
            optimizer.step()
            total += loss.item() * len(targets)
        scheduler.step()
    [(inputs, targets, _)] = splits["test"].batches(360, Shard())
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
    ],
)
def test_schedules_at_each_epochs_first_step(line, factors):
    schedule = config_of(f"optimizer=adam {line}").scheduler
    assert [rate_factor(schedule, 2 * n, 10, 2) for n in range(10)] == pytest.approx(factors)


def test_divergence_is_a_result(bench):
    result = bench("train optimizer=sgdm optimizer.lr=1e6")
    [run] = runs_in()
    assert result.status == 0 and "diverged in epoch 1" in result.out
    assert run.summary["status"] == "diverged"


def test_uniform_language_model_has_the_vocabularys_perplexity(toy_ptb):
    network = network_for(config_of(toy_ptb))
    nn.init.zeros_(network.model.decoder.weight)
    assert network.evaluate("test", network.data.splits["test"])[
        "test_perplexity"
    ] == pytest.approx(12)
    assert perplexity(1000) == math.inf


@pytest.mark.parametrize("setting", ["trainer.precision=bf16", "trainer.compile=true"])
def test_fast_modes_stay_close(bench, setting):
    line = "optimizer=sgdm trainer.epochs=2"
    plain, fast = bench.train(line), bench.train(f"{line} {setting}")
    assert fast.summary["test_loss"] == pytest.approx(plain.summary["test_loss"], rel=0.02)


@pytest.mark.parametrize("rule", CG)
def test_cg_objective_is_the_whole_set_whatever_the_chunks(rule):
    config = config_of(f"optimizer={rule} trainer.batch_size=100 optimizer.weight_decay=0.01")
    network = network_for(config)
    value = FullBatchStepper(network, config.optimizer, 0).objective()
    [(inputs, targets, _)] = network.train_split.batches(5000, Shard())
    expected = cross_entropy(network.model(inputs), targets)
    expected += 0.005 * sum(weight.square().sum() for weight in network.weights)
    assert value == pytest.approx(expected.item(), rel=1e-6)
    gradients = torch.autograd.grad(expected, network.weights)
    torch.testing.assert_close([weight.grad for weight in network.weights], list(gradients))


def test_cg_objective_repeats_and_statistics_move_once(toy_ptb):
    norm = nn.BatchNorm1d(16)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), norm, nn.Dropout(), nn.Linear(16, 10))
    for line, own in (toy_ptb, None), ("dataset.augment=true trainer.batch_size=2000", model):
        config = config_of(f"optimizer=mpr+ optimizer.c2=0.01 {line}")
        stepper = FullBatchStepper(network_for(config, own), config.optimizer, 0)
        assert stepper.objective() == stepper.objective()
    norm.reset_running_stats()
    for epoch in range(3):
        row = stepper.run_epoch(epoch, lambda: None)
    assert norm.num_batches_tracked == 3 < row["gradient_passes"] - 1
    assert row["train_loss"] == stepper.objective()
