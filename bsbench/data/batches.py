"""Splits held as tensors on the training device, and the batches cut from them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

PADDING = -100  # a target that `cross_entropy` ignores
CROP_MARGIN = 4


class Shard(NamedTuple):
    """Which part of every batch this process takes."""

    rank: int = 0
    ranks: int = 1

    def of(self, start: int, stop: int) -> slice:
        size = stop - start
        first, last = (size * rank // self.ranks for rank in (self.rank, self.rank + 1))
        return slice(start + first, start + last)


class Batch(NamedTuple):
    inputs: Tensor
    targets: Tensor  # flat, one per row of the model's output
    size: int  # real targets in the whole batch, over all shards


class Split(Protocol):
    @property
    def targets(self) -> int:
        """How many predictions a pass scores."""

    def batch_count(self, batch_size: int) -> int: ...

    def carve(self, count: int) -> tuple["Split", "Split"]:
        """All but `count` of the targets, and those."""

    def batches(self, batch_size: int, shard: Shard, seed: int | None = None) -> Iterator[Batch]:
        """One pass. With a seed it is a training pass: shuffled and augmented, where that applies.

        The whole batches depend on neither the device nor the number of shards.
        """


@dataclass(frozen=True)
class ImageSplit:
    images: Tensor  # uint8 [example, row, column, channel]
    labels: Tensor
    mean: Tensor  # per channel, on the scale of the stored pixels
    deviation: Tensor
    augment: bool
    rows: Tensor | None = None  # the examples that belong to it, if not all

    @property
    def targets(self) -> int:
        return len(self.labels if self.rows is None else self.rows)

    def carve(self, count: int) -> tuple[Split, Split]:
        rest, taken = carve_rows(self.targets, count)
        return replace(self, rows=rest), replace(self, rows=taken)

    def batch_count(self, batch_size: int) -> int:
        return math.ceil(self.targets / batch_size)

    def batches(self, batch_size: int, shard: Shard, seed: int | None = None) -> Iterator[Batch]:
        device, size = self.images.device, self.targets
        order, moves = torch.arange(size), None
        if seed is not None:
            generator = torch.Generator().manual_seed(seed)
            order = torch.randperm(size, generator=generator)
            if self.augment:
                shifts = torch.randint(2 * CROP_MARGIN + 1, (size, 2), generator=generator)
                flips = torch.randint(2, (size, 1), generator=generator)
                moves = torch.cat([shifts, flips], dim=1).to(device)
        order = (order if self.rows is None else self.rows[order]).to(device)
        labels = self.labels[order]

        for start in range(0, size, batch_size):
            stop = min(start + batch_size, size)
            mine = shard.of(start, stop)
            images = self.images.index_select(0, order[mine])
            if moves is not None:
                images = crop_and_flip(images, moves[mine])
            inputs = images.float().sub_(self.mean).div_(self.deviation)
            # The permutation copies nothing: it yields torch's channels_last layout.
            yield Batch(inputs.permute(0, 3, 1, 2), labels[mine], stop - start)


def carve_rows(size: int, count: int) -> tuple[Tensor, Tensor]:
    """A lone example has to serve on both sides."""
    order = torch.randperm(size, generator=torch.Generator().manual_seed(0))
    return order[min(count, size - 1) :], order[:count]


def crop_and_flip(images: Tensor, moves: Tensor) -> Tensor:
    """Pad with black, crop and mirror in one gather. A row of `moves` is (top, left, mirror)."""
    count, height, width, _ = images.shape
    padded = functional.pad(images, (0, 0, *[CROP_MARGIN] * 4))
    top, left, mirror = moves[:, :, None].unbind(1)
    rows = top + torch.arange(height, device=images.device)
    columns = left + torch.arange(width, device=images.device)
    columns = torch.where(mirror.bool(), columns.flip(1), columns)
    examples = torch.arange(count, device=images.device)
    return padded[examples[:, None, None], rows[:, :, None], columns[:, None, :]]


@dataclass(frozen=True)
class TextSplit:
    """A text cut into `batch_size` streams that are read side by side, a window at a time."""

    tokens: Tensor
    window: int

    @property
    def targets(self) -> int:
        return len(self.tokens) - 1

    def carve(self, count: int) -> tuple[Split, Split]:
        rest = self.tokens[: max(len(self.tokens) - count, 2)]
        return replace(self, tokens=rest), replace(self, tokens=self.tokens[-count - 1 :])

    def batch_count(self, batch_size: int) -> int:
        return math.ceil(math.ceil(self.targets / batch_size) / self.window)

    def batches(self, batch_size: int, shard: Shard, seed: int | None = None) -> Iterator[Batch]:
        length = math.ceil(self.targets / batch_size)

        def streams(tokens: Tensor, filler: int) -> Tensor:
            # Padding the end, rather than cutting it, has every token count once.
            padded = functional.pad(tokens, (0, length * batch_size - self.targets), value=filler)
            return padded.view(batch_size, length)[shard.of(0, batch_size)].T.contiguous()

        inputs, targets = streams(self.tokens[:-1], 0), streams(self.tokens[1:], PADDING)
        full_streams, rest = divmod(self.targets, length)
        for start in range(0, length, self.window):
            stop = min(start + self.window, length)
            count = full_streams * (stop - start) + max(min(rest, stop) - start, 0)
            yield Batch(inputs[start:stop], targets[start:stop].flatten(), count)
