"""A user's task."""

from pathlib import Path

import pandas as pd
import pytest
import torch
from support import assert_same_run, dark_and_light, runs_in, task_of
from torch.utils.data import TensorDataset, default_collate, random_split

import bsbench
from bsbench.tasks.base import Batch, Piece, Shard
from bsbench.tasks.streaming import Fetcher, Request

MINE = """
import os, random, time, numpy, torch, torchvision
from torch import nn
from torch.utils.data import Dataset, TensorDataset, get_worker_info

class Line:
    def __init__(self, scale=1.0):
        self.scale = scale

    def datasets(self):
        def points(count):
            x = torch.randn(count, 3)
            y = x[:, :1] - 2 * x[:, 1:2] + 0.1 * torch.randn(count, 1)
            return TensorDataset(x, self.scale * y)
        return {"train": points(203), "test": points(37)}

    def model(self):
        return nn.Linear(3, 1)

    def loss(self, model, batch):
        assert model.in_features == 3  # the module itself, under DDP too
        return (model(batch[0]) - batch[1]).square().mean()

class Scored(Line):
    higher_is_better = True

    def metrics(self, model, batch):
        error = (model(batch[0]) - batch[1]).abs()
        return {"close": (error < 0.15).float().mean().item(), "mae": error.mean()}

class Jittered(Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        noise = torch.rand(()) + numpy.random.rand() + random.random()
        values = [float(index), float(noise)][: 1 + index % 2]
        return {"x": values}

class Ragged:
    def datasets(self):
        return dict.fromkeys(["train", "test"], Jittered())

    def collate(self, examples):
        rows = [torch.tensor(example["x"]) for example in examples]
        return {"x": nn.utils.rnn.pad_sequence(rows + [torch.ones(2)], True)[:-1] / 50}

    def model(self):
        return nn.Sequential(nn.Linear(2, 4), nn.Dropout(), nn.Linear(4, 1))

    def loss(self, model, batch):
        return (model(batch["x"]) - 1).square().mean()

class Uncollated(Ragged):
    def collate(self, examples):
        return [example | {"worker": bool(get_worker_info())} for example in examples]

class FromOpenFile(Line):
    def datasets(self):
        file = open("rows.bin", "rb", buffering=0)
        decode = lambda byte: torch.full((3,), 1.0 * byte)

        class Rows(Dataset):
            def __len__(self):
                return 200

            def __getitem__(self, index):
                file.seek(index)
                time.sleep(2e-4)
                return decode(file.read(1)[0])

        return dict.fromkeys(["train", "test"], Rows())

    def collate(self, rows):
        return torch.stack(rows), torch.tensor([bool(get_worker_info())])

class Photos:
    def datasets(self):
        T = torchvision.transforms
        moves = T.Compose([T.RandomResizedCrop(8), T.RandomHorizontalFlip(), T.ToTensor()])
        return dict.fromkeys(["train", "test"], torchvision.datasets.ImageFolder("pics", moves))

    def model(self):
        return nn.Sequential(nn.Flatten(), nn.LazyLinear(2))

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def metrics(self, model, batch):
        return {"accuracy": (model(batch[0]).argmax(1) == batch[1]).float().mean()}

class Endless(Line):
    class Rows(Dataset):
        def __len__(self):
            return 10**11

        def __getitem__(self, index):
            return torch.full((3,), index / 10**11), torch.ones(1)

    def datasets(self):
        return super().datasets() | {"train": self.Rows()}

class FromFile(Line):
    def datasets(self):
        self.scale = float(open("scale.txt").read())
        return super().datasets()

class Wrong(Line):
    def __init__(self, how):
        self.scale, self.kept = 1, nn.Linear(3, 1)
        vars(self).update(eval(how))
"""
SHORT = "trainer.epochs=3 trainer.batch_size=16 trainer.workers=0"


@pytest.fixture(autouse=True)
def own_files(write_code):
    write_code(mine=MINE)


@pytest.mark.parametrize("optimizer", ["bsadam", "sgdm", "mpr+"])
def test_every_kind_of_optimizer_reaches_least_squares(bench, optimizer):
    line = "task=mine.Line trainer.workers=0 range_test.steps=200 trainer.steps=100"
    summary = bench.train(f"{line} optimizer={optimizer}").summary
    x, y = task_of(line).loaded.datasets["train"].tensors
    x = torch.cat([x, torch.ones_like(y)], 1)
    least = (x @ torch.linalg.lstsq(x, y).solution - y).square().mean()
    assert summary["train_loss"] == pytest.approx(least.item(), rel=0.1)
    assert (summary["metric"], summary["higher_is_better"]) == ("loss", False)


def test_means_are_exact_and_the_model_loads(bench):
    run = bench.train(f"task=mine.Scored optimizer=sgd {SHORT} trainer.accumulate=3")
    x, y = task_of("task=mine.Scored").loaded.datasets["test"].tensors
    errors = (bsbench.load_model(run.path)(x) - y).abs().detach()
    expected = [errors.square().mean(), errors.mean(), (errors < 0.15).float().mean()]
    assert [run.summary[f"test_{key}"] for key in ("loss", "mae", "close")] == pytest.approx(
        [value.item() for value in expected]
    )
    assert (run.summary["metric"], run.summary["higher_is_better"]) == ("close", True)


def test_random_transforms_depend_on_the_epoch_and_not_on_workers_or_resuming(bench, cut):
    line = f"task=mine.Ragged optimizer=adam {SHORT}"
    cut(f"{line} trainer.workers=2", 6, "cut", every_step=True)
    assert_same_run(bench.train(f"{line} trainer.workers=1", "cut"), bench.train(line))

    task = task_of("task=mine.Uncollated trainer.workers=1")
    first, second = (
        next(task.splits["train"].batches(50, Shard(), seed)).pieces[0].data[0] for seed in (1, 2)
    )
    assert all(example["worker"] for example in first)
    assert sorted(example["x"][0] for example in first) == list(range(50))
    assert len({example["x"][1] for example in first + second if example["x"][1:]}) == 50
    task.close()


def one_pass(task):
    batches = [batch.pieces[0].data[0] for batch in task.splits["train"].batches(20, Shard())]
    task.close()
    inputs, by_worker = map(torch.cat, zip(*batches, strict=True))
    return inputs[:, 0].tolist(), set(by_worker.flatten().tolist())


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_workers_share_no_open_file_and_need_nothing_pickled():
    Path("rows.bin").write_bytes(bytes(range(200)))
    assert one_pass(task_of("task=mine.FromOpenFile trainer.workers=2")) == ([*range(200)], {True})


@pytest.mark.parametrize("edit", [MINE.replace("1.0 * byte", "2.0 * byte"), "half a line ("])
def test_an_edit_during_a_command_does_not_reach_its_workers(edit):
    Path("rows.bin").write_bytes(bytes(range(200)))
    task = task_of("task=mine.FromOpenFile trainer.workers=1")
    Path("mine.py").write_text(edit)
    assert one_pass(task) == ([*range(200)], {False})


def test_only_data_that_is_slow_to_load_gets_workers_and_only_for_a_long_run():
    Path("rows.bin").write_bytes(bytes(range(200)))
    lines = "FromOpenFile trainer.epochs=1000", "FromOpenFile", "Line trainer.epochs=1000"
    assert [task_of(f"task=mine.{line}").loaders.workers for line in lines] == [1, 0, 0]


def test_torchvision_dataset_with_transforms(bench):
    dark_and_light()
    summary = bench.train(
        "task=mine.Photos optimizer=adam optimizer.lr=0.03 trainer.steps=60 trainer.eval_every=60"
    ).summary
    assert summary["test_accuracy"] == 1 and summary["higher_is_better"]


def test_data_larger_than_memory(bench):
    line = "task=mine.Endless optimizer=sgd trainer.steps=4 dataset.val_fraction=1e-9"
    summary = bench.train(line).summary
    assert (summary["train_rows"], summary["val_rows"]) == (10**11 - 100, 100)


def test_two_ranks_equal_one(bench):
    line = f"task=mine.Scored optimizer=sgd {SHORT} trainer.batch_size=101 trainer.workers=1"
    one, two = (bench.train(f"{line} trainer.devices={count}") for count in (1, 2))
    pd.testing.assert_frame_equal(one.metrics, two.metrics, rtol=1e-5)


def test_divergence_goes_by_the_starting_loss(bench):
    line = f"task=mine.Line +task.scale=1e5 optimizer=sgd {SHORT}"
    summary = bench.train(line).summary
    assert summary["status"] == "finished" and summary["train_loss"] > 1e7
    assert bench.train(f"{line} optimizer.lr=3").summary["status"] == "diverged"


def test_other_data_is_another_run_and_another_table(bench, write_code):
    for scale in 1, 1, 2:
        Path("scale.txt").write_text(str(scale))
        write_code()
        bench(f"train task=mine.FromFile optimizer=sgd {SHORT}")
    assert len(runs_in()) == 2
    assert bench("report").out.count("FromFile, epochs=3") == 2


@pytest.mark.parametrize(
    "how, advice",
    [
        ("dict(loss=None)", "has no loss method"),
        ("dict(datasets=lambda: [1, 2])", "It returns a list"),
        ("dict(datasets=lambda: dict(train=[1], valid=[2]))", "the keys train, valid"),
        ("dict(datasets=lambda: dict(train=iter([1]), test=[2]))", "map-style"),
        ("dict(datasets=lambda: dict(train=[], test=[2]))", "is empty"),
        ("dict(model=lambda: None)", "not None"),
        ("dict(model=lambda kept=self.kept: kept)", "returned before"),
        ("dict(loss=lambda model, batch: model(batch[0]))", "not a tensor of shape (16, 1)"),
        ("dict(loss=lambda model, batch: 1.0)", "not a float"),
        ("dict(loss=lambda model, batch: torch.ones(()))", "has no gradient"),
        ("dict(metrics=lambda model, batch: 0.5)", "must return a dict"),
        ("dict(metrics=lambda model, batch: dict(a=batch[0]))", '["a"] must be one number'),
    ],
)
def test_mistakes_get_one_line(bench, how, advice):
    assert advice in bench.refusal(
        f"train task=mine.Wrong '+task.how=\"{how}\"' optimizer=sgd {SHORT}"
    )


@pytest.mark.parametrize("broken", ["self.scale * y", "return nn.Linear(3", "assert model.in_"])
def test_an_error_in_the_users_code_keeps_its_traceback(bench, write_code, broken):
    line = next(n for n, text in enumerate(MINE.splitlines(), 1) if broken in text)
    lines = MINE.splitlines()
    lines[line - 1] = lines[line - 1].replace(lines[line - 1].strip(), "1 / 0")
    write_code(mine="\n".join(lines))
    result = bench(f"train task=mine.Line optimizer=sgd {SHORT}")
    assert result.status == 1 and f'mine.py", line {line}' in result.err


def test_tensors_are_fetched_whole_as_torch_would_collate_them():
    whole = TensorDataset(torch.randn(4, 30).T, torch.arange(30))
    for dataset in whole, random_split(whole, [20, 10])[0]:
        request = Request("train", 0, Batch([Piece([7, 2, 19], 3)], 3, 1))
        [(batch, _)] = Fetcher({"train": dataset}, default_collate)[request].pieces
        expected = default_collate([dataset[index] for index in (7, 2, 19)])
        assert type(batch) is type(expected)
        torch.testing.assert_close(batch, expected, rtol=0, atol=0, check_stride=True)
