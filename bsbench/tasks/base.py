"""What a task is, and how its batches are shared out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from bsbench.config.schema import Config, CustomModel
from bsbench.custom.build import custom_model
from bsbench.data.catalog import source_for
from bsbench.errors import InputError
from bsbench.models import MODELS
from bsbench.runs.folder import Metric

ACCURACY = Metric("accuracy", higher_is_better=True)

Model = Callable[..., Any]  # a module, perhaps compiled
Sums = dict[str, Tensor]  # over examples: "loss", and whatever else the task scores


class Piece(NamedTuple):
    """What goes through the model at once."""

    data: Any  # for `Task.measure`
    examples: int


class Batch(NamedTuple):
    pieces: list[Piece]  # this process's
    targets: int  # what the loss is averaged over, in all processes together
    copies: int  # how many processes have these very pieces


class Shard(NamedTuple):
    """Which part of every batch this process takes, and in how many pieces."""

    rank: int = 0
    ranks: int = 1
    pieces: int = 1

    def batch(
        self, start: int, stop: int, fetch: Callable[[slice], Any], targets: int | None = None
    ) -> Batch:
        """Of the examples from `start` to `stop`.

        Every process gets as many pieces as the others, none of them empty, or collectives would
        hang. So with fewer examples than processes, each takes them all.
        """
        size = stop - start
        rank, ranks = (self.rank, self.ranks) if size >= self.ranks else (0, 1)
        count = min(self.pieces, size // ranks)
        edges = [start + size * (rank * count + n) // (ranks * count) for n in range(count + 1)]
        pieces = [Piece(fetch(slice(a, b)), b - a) for a, b in pairwise(edges)]
        return Batch(pieces, size if targets is None else targets, self.ranks // ranks)


class Split(Protocol):
    @property
    def size(self) -> int:
        """How many predictions a pass scores."""

    def batch_count(self, batch_size: int) -> int: ...

    def carve(self, count: int) -> tuple[Split, Split]:
        """All but `count` of them, and those."""

    def batches(
        self, batch_size: int, shard: Shard, seed: int | None = None, skip: int = 0
    ) -> Iterator[Batch]:
        """One pass, less its first `skip` batches. With a seed, it is shuffled and augmented.

        The whole batches depend on neither the device nor the shard.
        """


class Task(ABC):
    """Making one is cheap. Its data goes to the device when `splits` is first used."""

    metric: Metric
    evaluation_batch: int
    most_held_out = 2000  # of the training split, to judge the range test's trials

    def __init__(self, config: Config, device: torch.device) -> None:
        self.config, self.device = config, device

    @cached_property
    def splits(self) -> Mapping[str, Split]:
        return self.make_splits()

    @abstractmethod
    def make_splits(self) -> Mapping[str, Split]:
        """train, perhaps val, and test."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Of the data's content."""

    @abstractmethod
    def model(self, seed: int) -> nn.Module:
        """A new one, called after seeding. Built on the CPU, so all devices get the same one."""

    @abstractmethod
    def measure(self, model: Model, data: Any, carried: Any) -> tuple[Sums, Any]:
        """One piece's sums, and what to carry to the same piece of the next batch."""

    def scores(self, means: dict[str, float]) -> dict[str, float]:
        """The loss and the metric, from the means of `measure`'s sums."""
        return means

    def for_raw_inputs(self, model: nn.Module) -> nn.Module:
        """A trained model, with what this task does to its inputs in front of it."""
        return model

    def describe(self) -> tuple[str, dict[str, Any]]:
        """What to tell the user about the data, and what the summary keeps."""
        sizes = {f"{name}_rows": split.size for name, split in self.splits.items()}
        return "", {"rows": sum(sizes.values()), **sizes}

    def close(self) -> None:  # noqa: B027
        """End any processes that load its data."""


class ArrayTask(Task):
    """On data that we read and hold in memory, with one of our models or with the user's."""

    input_shape: tuple[int, ...]  # of one example; empty for a token

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        self.source = source_for(config)
        self.outputs = self.source.classes

    @property
    def fingerprint(self) -> str:
        return self.source.fingerprint

    def model(self, seed: int) -> nn.Module:
        settings = self.config.model
        if not isinstance(settings, CustomModel):
            arguments = settings.model_dump(exclude={"name"})
            return MODELS[settings.name](self.input_shape, self.outputs, **arguments)
        model = custom_model(settings, self.input_shape, self.outputs)
        [(data, _)] = next(self.splits["train"].batches(2, Shard())).pieces
        with torch.no_grad():  # a first pass sizes any lazy layers
            data = [t.cpu().float() if t.is_floating_point() else t.cpu() for t in data]
            self.measure(model.eval(), data, None)
        return model

    def checked(self, outputs: Any, rows: int) -> Tensor:
        """In full precision. Too many outputs would train without complaint."""
        shape = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        if shape != (rows, self.outputs):
            raise InputError(
                f"The model gives {shape} for {rows} examples and {self.outputs} outputs. It must "
                f"give one tensor of shape {rows, self.outputs}, in training too; a num_classes "
                "argument is filled in for it."
            )
        return outputs.float() if outputs.element_size() < 4 else outputs

    def describe(self) -> tuple[str, dict[str, Any]]:
        return self.source.description, {
            "classes": self.source.classes or None
        } | super().describe()[1]


def classification_sums(logits: Tensor, labels: Tensor, loss: Tensor | None = None) -> Sums:
    if loss is None:
        loss = nn.functional.cross_entropy(logits, labels, reduction="sum")
    return {"loss": loss, "accuracy": logits.detach().argmax(1).eq(labels).sum()}


def carve_rows(size: int, count: int) -> tuple[Tensor, Tensor]:
    """A lone example has to serve on both sides."""
    order = torch.randperm(size, generator=torch.Generator().manual_seed(0))
    return order[min(count, size - 1) :], order[:count]
