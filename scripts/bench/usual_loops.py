"""The scripts that a researcher would write: our baselines."""

from collections.abc import Iterable
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms

from bsbench.data.catalog import source_for
from bsbench.models.mlp import mlp
from bsbench.models.resnet import resnet34

from .timing import Work

Batches = Iterable[tuple[Tensor, Tensor]]


def _train(model: nn.Module, optimizer: torch.optim.Optimizer, batches: Batches) -> None:
    model.train()
    device = next(model.parameters()).device
    for inputs, targets in batches:
        optimizer.zero_grad()
        cross_entropy(model(inputs.to(device)), targets.to(device)).backward()
        optimizer.step()


def _train_and_log(model: nn.Module, optimizer: torch.optim.Optimizer, batches: Batches) -> None:
    """With the sums behind our columns of training loss, accuracy and gradient norm."""
    model.train()
    weights, losses, hits, norms = list(model.parameters()), 0.0, 0, 0.0
    for inputs, targets in batches:
        optimizer.zero_grad()
        logits = model(inputs)
        loss = cross_entropy(logits, targets)
        loss.backward()
        losses += loss.item()
        hits += int((logits.argmax(1) == targets).sum())
        norms += nn.utils.get_total_norm([weight.grad for weight in weights]).item()  # type: ignore[misc]
        optimizer.step()


@torch.no_grad()
def _count_correct(model: nn.Module, batches: Batches) -> int:
    model.eval()
    return sum(int((model(inputs).argmax(1) == targets).sum()) for inputs, targets in batches)


def mnist_with_loader(config: Any) -> Work:
    source_for(config)  # fetches the files
    normalise = transforms.Normalize(config.dataset.mean, config.dataset.deviation)
    transform = transforms.Compose([transforms.ToTensor(), normalise])
    train, test = (datasets.MNIST(config.data_dir, is_train, transform) for is_train in (1, 0))
    model = mlp(784, 10, [256], "relu")
    optimizer = torch.optim.Adam(model.parameters())

    def work() -> int:
        _train(model, optimizer, DataLoader(train, 128, shuffle=True))
        _count_correct(model, DataLoader(test, 1000))
        return 1

    return work


def mnist_bare(config: Any, logs: bool = False) -> Work:
    arrays = {name: torch.from_numpy(array) for name, array in source_for(config).arrays.items()}
    train, test = ((arrays[f"{s}_images"] / 255 - 0.1307) / 0.3081 for s in ("train", "test"))
    labels, epoch = arrays["train_labels"], _train_and_log if logs else _train

    def work() -> int:
        model = mlp(784, 10, [256], "relu")
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        for _ in range(config.trainer.epochs):
            order = torch.randperm(len(train)).split(128)
            epoch(model, optimizer, ((train[rows], labels[rows]) for rows in order))
            _count_correct(model, [(test, arrays["test_labels"])])
        return config.trainer.epochs

    torch.set_flush_denormal(True)  # or Adam's idle moments would slow this baseline down
    return work


class CifarImages(Dataset):
    """What torchvision's class does for each image. That class reads only the pickled files."""

    def __init__(self, config: Any) -> None:
        arrays, limit = source_for(config).arrays, config.dataset.limit_train
        self.images, self.labels = arrays["train_images"][:limit], arrays["train_labels"][:limit]
        augment = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
        normalise = transforms.Normalize(config.dataset.mean, config.dataset.deviation)
        self.transform = transforms.Compose([*augment, transforms.ToTensor(), normalise])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


def cifar_with_loader(config: Any, workers: int = 0) -> Work:
    torch.backends.cudnn.benchmark = True
    model = resnet34(3, 10).to(config.trainer.accelerator)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    options: Any = {"num_workers": workers, "persistent_workers": True, "pin_memory": True}
    loader = DataLoader(CifarImages(config), 128, shuffle=True, **options if workers else {})

    def work() -> int:
        _train(model, optimizer, loader)
        return len(loader)

    return work


def ptb_plain(config: Any) -> Work:
    torch.set_flush_denormal(True)
    source, units, share = source_for(config), config.model.units, config.model.dropout
    tokens = torch.from_numpy(source.arrays["train"][: config.dataset.limit_train])
    tokens = tokens.to(config.trainer.accelerator)
    inputs, targets = (text.view(20, -1).T.contiguous() for text in (tokens[:-1], tokens[1:]))
    embed, decode = nn.Embedding(source.classes, units), nn.Linear(units, source.classes)
    lstm, drop = nn.LSTM(units, units, config.model.layers, dropout=share), nn.Dropout(share)
    weights = list(nn.ModuleList([embed, lstm, decode]).to(tokens.device).parameters())
    optimizer = torch.optim.SGD(weights, 50)

    def work() -> int:
        state = None
        for window, wanted in zip(inputs.split(35), targets.split(35), strict=True):
            optimizer.zero_grad()
            outputs, (hidden, cell) = lstm(drop(embed(window)), state)
            state = hidden.detach(), cell.detach()
            cross_entropy(decode(drop(outputs)).flatten(0, 1), wanted.flatten()).backward()
            nn.utils.clip_grad_norm_(weights, 0.25)
            optimizer.step()
        return len(inputs.split(35))

    return work
