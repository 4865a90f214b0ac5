"""Steps of the `small` suite and of a user's task, against a plain loop with the same model."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from bsbench.config.schema import Config
from bsbench.seeds import CPU
from bsbench.tasks import make_task
from bsbench.tasks.base import Shard

from .epochs import training_pass
from .timing import Comparison, Work, interleave, job_for

TEXT = "dataset=ptb model=transformer dataset.tokens=char"
TASKS = {  # each with the steps of one round
    "MNIST CNN": ("dataset=mnist model=cnn trainer.batch_size=64", 100),
    "MNIST autoencoder": ("dataset=mnist model=autoencoder model.hidden=[256,128,64,30]", 100),
    "Transformer": (TEXT, 100),
    "ResNet-8": ("dataset=cifar10 model=resnet8 trainer.batch_size=64", 15),
    "Transformer of width 384": (f"{TEXT} model.width=384 dataset.window=64", 5),
}


class Blobs:
    """This is a task as a user would write it."""

    def datasets(self) -> dict[str, TensorDataset]:
        points = TensorDataset(torch.randn(20_000, 100), torch.randint(10, (20_000,)))
        return {"train": points, "test": points}

    def model(self) -> nn.Module:
        hidden = [nn.Linear(100, 300), nn.ReLU(), nn.Linear(300, 300), nn.ReLU()]
        return nn.Sequential(*hidden, nn.Linear(300, 10))

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        return cross_entropy(model(batch[0]), batch[1])


def suite_rows() -> Iterator[Comparison]:
    for name, (line, steps) in TASKS.items():
        config = job_for(*line.split(), "optimizer=adamw", "trainer.accelerator=cpu").config
        contenders = [partial(_ours, config, steps), partial(_plain, config, steps)]
        yield Comparison(f"{name} step, one core", "a plain loop", *interleave(contenders, 9))
    config = job_for(f"task={__name__}.Blobs", "optimizer=adamw", "trainer.accelerator=cpu").config
    times = interleave([partial(_ours, config, 157), _with_loader], 9)
    yield Comparison("A user's MLP on a TensorDataset, one core", "DataLoader", *times)


def _ours(config: Config, steps: int) -> Work:
    torch.set_num_threads(1)
    return training_pass(config, steps)


def _plain(config: Config, steps: int) -> Work:
    """Train with torch's defaults, on batches that were made beforehand."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    task = make_task(config, CPU)
    model, clip = task.model(0), config.trainer.clip_norm
    optimizer = torch.optim.AdamW(model.parameters())
    batches = task.splits["train"].batches(config.trainer.batch_size or 0, Shard(), 0)
    ready = [[t.contiguous() for t in b.pieces[0].data] for b in itertools.islice(batches, steps)]

    def work() -> int:
        for data in ready:
            optimizer.zero_grad()
            (task.measure(model, data, None)[0]["loss"] / len(data[1])).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
        return len(ready)

    return work


def _with_loader() -> Work:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    task = Blobs()
    model, loader = task.model(), DataLoader(task.datasets()["train"], 128, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters())

    def work() -> int:
        for batch in loader:
            optimizer.zero_grad()
            task.loss(model, batch).backward()
            optimizer.step()
        return len(loader)

    return work
