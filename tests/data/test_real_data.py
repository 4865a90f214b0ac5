import numpy as np
import pytest
import torchvision
from support import BOUNDS

from bsbench.data.catalog import read_source

pytestmark = pytest.mark.real_data


def test_mnist_equals_torchvisions(real_data):
    arrays, theirs = read_source("mnist", real_data).arrays, torchvision.datasets.MNIST(real_data)
    assert np.array_equal(arrays["train_images"][..., 0], theirs.data.numpy())
    assert np.array_equal(arrays["train_labels"], theirs.targets.numpy())


def test_cifar10(real_data):
    arrays = read_source("cifar10", real_data).arrays
    means = [arrays["train_images"][..., channel].mean() / 255 for channel in range(3)]
    assert means == pytest.approx([0.4914, 0.4822, 0.4465], abs=1e-4)
    assert np.bincount(arrays["test_labels"]).tolist() == [1000] * 10


def test_ptb(real_data):
    source = read_source("ptb", real_data)
    assert [len(text) for text in source.arrays.values()] == [929_589, 73_760, 82_430]
    assert source.classes == 10_000


def test_mnist_learns_with_automatic_bounds(bench):
    summary = bench.train("dataset=mnist trainer.epochs=3").summary
    assert summary["test_accuracy"] > 0.97 and 0.1 < summary["max_lr"] < 2.5


def test_resnet_steps_on_cifar10(bench):
    limits = "dataset.limit_train=16 dataset.limit_test=8 trainer.batch_size=8 trainer.epochs=1"
    summary = bench.train(f"model=resnet34 {BOUNDS} {limits}").summary
    assert (summary["status"], summary["rows"], summary["reduced"]) == ("finished", 24, True)


def test_lstm_beats_a_uniform_guess_on_ptb(bench):
    limits = "dataset.limit_train=14000 dataset.limit_test=2000 trainer.epochs=1 model.units=32"
    assert bench.train(f"dataset=ptb optimizer=sgd {limits}").summary["val_perplexity"] < 3000


def test_diabetes(bench):
    summary = bench.train("dataset=diabetes optimizer=mpr+").summary
    assert summary["rows"] == 768 and summary["test_accuracy"] > 0.73
