import pandas as pd
import pytest
import torch
from support import BOUNDS, CARELESS, OPTIMIZERS, assert_same_run, runs_in

from bsbench.launch.devices import Hardware, prepare_process

pytestmark = pytest.mark.cuda
GPU, CPU = "trainer.accelerator=cuda", "trainer.accelerator=cpu"


TEXT = ["lstm", "transformer"]


def task(model, toy_ptb):
    if model == "transformer":
        return "dataset=ptb model=transformer dataset.window=10 model.dropout=0.1 trainer.steps=60"
    return f"{toy_ptb if model == 'lstm' else 'dataset=digits'} model={model} trainer.epochs=4"


def assert_close_losses(one, other, rtol=0.02):
    pd.testing.assert_series_equal(one.metrics.test_loss, other.metrics.test_loss, rtol=rtol)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizers_agree_with_the_cpu(bench, optimizer):
    line = f"optimizer={optimizer} trainer.epochs=3 {BOUNDS if optimizer == 'bsadam' else ''}"
    if optimizer == "rmsprop":
        line += " optimizer.lr=0.001"  # its default rate is chaotic here
    on_gpu = bench.train(f"{line} {GPU} trainer.precision=fp32")
    assert_close_losses(on_gpu, bench.train(f"{line} {CPU}"))


@pytest.mark.parametrize(
    "model, extra",
    [
        ("mlp", "optimizer=adam trainer.accumulate=2 trainer.clip_norm=0.5"),
        ("mlp", "optimizer=torch.optim.LBFGS optimizer.lr=0.05 +optimizer.max_iter=3"),
        ("mlp", "optimizer=mine.KeepsGradients"),
        ("mlp", "optimizer=mine.ReplacesWeights"),
        ("resnet8", "optimizer=sgdm dataset.augment=true"),
        ("autoencoder", "optimizer=muon"),
        ("transformer", "optimizer=adam"),
    ],
)
def test_graphs_change_no_number(bench, toy_ptb, write_code, monkeypatch, model, extra):
    write_code(mine=CARELESS)
    prepare_process()
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    line = f"{task(model, toy_ptb)} {extra} {GPU}"
    replayed = bench.train(line)
    assert replays or "ReplacesWeights" in extra
    assert_same_run(replayed, bench.train(f"{line} trainer.cuda_graphs=false"))


@pytest.mark.parametrize("model", ["mlp", "cnn", "resnet34", "densenet121", "senet34", *TEXT])
@pytest.mark.parametrize("precision", ["auto", "bf16"])
def test_models_learn(bench, toy_ptb, model, precision):
    line = f"{task(model, toy_ptb)} optimizer=adam trainer.precision={precision}"
    losses = bench.train(f"{line} {GPU}").metrics.train_loss
    assert losses.iloc[-1] < losses.iloc[0]


def test_range_test_text_with_cg_and_tables(bench, toy_ptb):
    assert bench.train(GPU).summary["test_accuracy"] > 0.95
    assert bench.train(f"{toy_ptb} optimizer=mpr+ trainer.epochs=9 {GPU}").summary["test_loss"] < 2
    assert bench.train(f"dataset=iris optimizer=mpr+ {GPU}").summary["success_rate"] == 1


def test_compiled_batch_norm_with_a_short_last_batch(bench):
    line = f"model=resnet8 optimizer.max_lr=0.03 trainer.epochs=2 {GPU}"
    fast = bench.train(f"{line} trainer.compile=true optimizer.fused=true")
    assert_close_losses(fast, bench.train(line), rtol=0.05)
    assert fast.summary["compile_seconds"] > 0


@pytest.mark.parametrize("optimizer", [BOUNDS, "optimizer=adam", "optimizer=mpr+"])
def test_resume(bench, cut, optimizer):
    line = f"{optimizer} trainer.epochs=5 {GPU}"
    cut(line, 2, "cut")
    assert_close_losses(bench.train(line, "cut"), bench.train(line), rtol=1e-4)


@pytest.mark.parametrize("line", [BOUNDS, "optimizer=mpr+", "model=resnet34 optimizer=sgd"])
def test_ranks_agree_with_one(bench, monkeypatch, line):
    """NCCL on every GPU. With only one, two gloo ranks share it."""
    line = f"dataset=digits {line} trainer.epochs=1 dataset.limit_train=300 {GPU}"
    alone = bench.train(line)
    if torch.cuda.device_count() == 1:
        monkeypatch.setattr("bsbench.launch.devices.count_devices", lambda: {"cuda": 2})
        monkeypatch.setattr(Hardware, "device", lambda *_: torch.device("cuda", 0))
    assert_close_losses(bench.train(f"{line} trainer.devices=all"), alone, rtol=0.05)


def test_small_runs_share_a_gpu(bench):
    line = f"train -m optimizer=adam seed=0,1,2 trainer.epochs=2 {GPU} hydra/launcher=joblib"
    assert bench.in_new_process(line).status == 0
    assert [run.summary["accelerator"] for run in runs_in()] == ["cuda"] * 3


def test_a_comparison_with_a_users_optimizer(bench):
    line = "compare optimizer=torch.optim.NAdam,adamw dataset=digits model=cnn trainer.steps=30"
    result = bench(f"{line} compare.seeds=2 compare.trials=3 compare.speedup=true {GPU}")
    assert result.status == 0, result.err
    assert {run.summary["accelerator"] for run in runs_in()} == {"cuda"}
    assert all("precision: tf32" in (run.path / "config.yaml").read_text() for run in runs_in())


def test_a_run_that_breaks_cuda_costs_the_next_nothing(bench, write_code):
    write_code(mine=CARELESS)
    optimizers = "mine.OutOfBounds,mine.KeepsGradients,soap,adam"
    result = bench(f"train -m optimizer={optimizers} trainer.epochs=1 {GPU}")
    assert "1 failed, 3 finished" in result.out, result
