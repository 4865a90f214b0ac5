"""Define what a task is, and how its batches are shared among processes."""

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
# Over examples: "loss", and whatever else the task scores. A sum over something else, such as the
# tokens of padded text, has its count beside it.
Sums = dict[str, Tensor]


def count_key(name: str) -> str:
    """Return the key under which `Sums` has the count for one of its sums."""
    return f"count\x1f{name}"


class Piece(NamedTuple):
    """A piece is the part of a batch that goes through the model at once."""

    data: Any  # for `Task.measure`
    examples: int


class Batch(NamedTuple):
    pieces: list[Piece]  # this process's share of the batch
    targets: int  # how many predictions the loss is averaged over, in all processes together
    copies: int  # how many processes have these same pieces


class Shard(NamedTuple):
    """A shard says which part of every batch this process takes, and in how many pieces."""

    rank: int = 0
    ranks: int = 1
    pieces: int = 1

    def batch(
        self, start: int, stop: int, fetch: Callable[[slice], Any], targets: int | None = None
    ) -> Batch:
        """Return this process's share of the examples from `start` to `stop`.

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
        """Return how many predictions one pass over the split scores."""

    def batch_count(self, batch_size: int) -> int: ...

    def carve(self, count: int) -> tuple[Split, Split]:
        """Hold out `count` predictions. Return the remaining split, and then the held-out one."""

    def batches(
        self, batch_size: int, shard: Shard, seed: int | None = None, skip: int = 0
    ) -> Iterator[Batch]:
        """Yield one pass, after its first `skip` batches. A seed shuffles and augments it.

        What a batch holds over all processes depends on neither the device nor the shard.
        """


class Task(ABC):
    """A task is cheap to create. Its data goes to the device when `splits` is first used."""

    metric: Metric
    evaluation_batch: int
    has_outputs = False
    most_held_out = 2000  # the most training examples held out to judge the range test's trials

    def __init__(self, config: Config, device: torch.device) -> None:
        self.config, self.device = config, device

    @cached_property
    def splits(self) -> Mapping[str, Split]:
        return self.make_splits()

    @abstractmethod
    def make_splits(self) -> Mapping[str, Split]:
        """Build the splits: "train", "test" and perhaps "val"."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Return a digest of the data's content."""

    @abstractmethod
    def model(self, seed: int) -> nn.Module:
        """Build a new model, after seeding. It is built on the CPU, to be equal on all devices."""

    @abstractmethod
    def measure(self, model: Model, data: Any, carried: Any) -> tuple[Sums, Any]:
        """Return one piece's sums, and the state to carry to the same piece of the next batch."""

    def piece_outputs(self, model: Model, data: Any) -> list[Tensor]:
        """Return what `scores` needs of one piece beyond its sums, if the task `has_outputs`."""
        raise NotImplementedError

    def scores(self, means: dict[str, float], outputs: list | None = None) -> dict[str, float]:
        """Return the loss and the metrics, from the means of the sums and any pieces' outputs."""
        return means

    def check_scores(self, model: nn.Module) -> None:  # noqa: B027
        """Raise an InputError if the means of this model's scores would not be the real ones."""

    def for_raw_inputs(self, model: nn.Module) -> nn.Module:
        """Wrap a trained model in this task's preprocessing, so that it takes raw inputs."""
        return model

    def describe(self) -> tuple[str, dict[str, Any]]:
        """Return a description of the data for the user, and its facts for the summary."""
        sizes = {f"{name}_rows": split.size for name, split in self.splits.items()}
        return "", {"rows": sum(sizes.values()), **sizes}

    def close(self) -> None:  # noqa: B027
        """End any processes that load its data."""


class ArrayTask(Task):
    """An array task holds its data in memory, and trains a built-in model or the user's."""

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
        """Check the outputs' shape, as the loss allows too many, and widen half precision."""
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
    """Return the remaining rows and `count` held-out ones. A lone example is in both."""
    order = torch.randperm(size, generator=torch.Generator().manual_seed(0))
    return order[min(count, size - 1) :], order[:count]
