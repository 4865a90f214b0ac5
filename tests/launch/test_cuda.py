import pandas as pd
import pytest
import torch
from support import BOUNDS, OPTIMIZERS, runs_in

from bsbench.launch.devices import Hardware

pytestmark = pytest.mark.cuda
GPU, CPU = "trainer.accelerator=cuda", "trainer.accelerator=cpu"


def assert_close_losses(one, other, rtol=0.02):
    pd.testing.assert_series_equal(one.metrics.test_loss, other.metrics.test_loss, rtol=rtol)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizers_agree_with_the_cpu(bench, optimizer):
    line = f"optimizer={optimizer} trainer.epochs=3 {BOUNDS if optimizer == 'bsadam' else ''}"
    if optimizer == "rmsprop":
        line += " optimizer.lr=0.001"  # its default rate is chaotic here
    assert_close_losses(bench.train(f"{line} {GPU}"), bench.train(f"{line} {CPU}"))


@pytest.mark.parametrize("model", ["mlp", "cnn", "resnet34", "densenet121", "senet34", "lstm"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_models_learn(bench, toy_ptb, model, precision):
    data = toy_ptb if model == "lstm" else "dataset=digits"
    line = f"{data} model={model} optimizer=adam trainer.epochs=4 trainer.precision={precision}"
    losses = bench.train(f"{line} {GPU}").metrics.train_loss
    assert losses.iloc[-1] < losses.iloc[0]


def test_range_test_text_with_cg_and_tables(bench, toy_ptb):
    assert bench.train(GPU).summary["test_accuracy"] > 0.95
    assert bench.train(f"{toy_ptb} optimizer=mpr+ trainer.epochs=9 {GPU}").summary["test_loss"] < 2
    assert bench.train(f"dataset=iris optimizer=mpr+ {GPU}").summary["success_rate"] == 1


def test_compile_with_a_short_last_batch(bench):
    line = f"model=cnn {BOUNDS} trainer.epochs=3 {GPU}"
    fast = bench.train(f"{line} trainer.compile=true optimizer.fused=true")
    assert_close_losses(fast, bench.train(line))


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


def test_one_job_per_gpu(bench):
    line = f"train -m optimizer=adam seed=0,1,2 trainer.epochs=2 {GPU} hydra/launcher=joblib"
    assert bench.in_new_process(line).status == 0
    assert [run.summary["accelerator"] for run in runs_in()] == ["cuda"] * 3
