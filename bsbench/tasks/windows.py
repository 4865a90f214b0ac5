"""This task predicts the next token within independent windows, as a transformer does."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from bsbench.config.schema import Config, TextData
from bsbench.tasks.base import Batch, Shard
from bsbench.tasks.text import TextSplit, TextTask

EVALUATION_TOKENS = 2048  # per evaluation batch, unless a training batch has more
BATCHES_AT_ONCE = 1024


@dataclass(frozen=True)
class WindowSplit(TextSplit):
    """Training draws windows at random, as many as the text holds. Evaluation tiles the text."""

    def batch_count(self, batch_size: int) -> int:
        return math.ceil(math.ceil(self.size / self.window) / batch_size)

    def batches(
        self, batch_size: int, shard: Shard, seed: int | None = None, skip: int = 0
    ) -> Iterator[Batch]:
        window = min(self.window, self.size)
        offsets = torch.arange(window + 1, device=self.places_device)
        read = self.padded if seed is None else self.take

        def fetch(starts: Tensor, mine: slice) -> tuple[Tensor, Tensor]:
            windows = read(starts[mine, None] + offsets)  # [window, time + 1]
            return windows[:, :-1].clamp(min=0), windows[:, 1:].flatten()

        for number, starts in enumerate(self._starts(batch_size, window, seed, skip), skip):
            targets = len(starts) * window
            if seed is None:
                targets = min(targets, self.size - number * batch_size * window)
            yield shard.batch(0, len(starts), partial(fetch, starts), targets)

    def _starts(
        self, batch_size: int, window: int, seed: int | None, skip: int
    ) -> Iterator[Tensor]:
        """Yield where each batch's windows start. A whole pass of them may not fit in memory."""
        generator = torch.Generator().manual_seed(seed or 0)
        batches = self.batch_count(batch_size)
        for first in range(0, batches, BATCHES_AT_ONCE):
            begin, end = first * batch_size, min(first + BATCHES_AT_ONCE, batches) * batch_size
            if seed is None:
                starts = torch.arange(begin * window, min(end * window, self.size), window)
            else:
                starts = torch.randint(self.size - window + 1, (end - begin,), generator=generator)
            if skip < first + BATCHES_AT_ONCE:
                yield from starts.to(self.places_device).split(batch_size)[max(skip - first, 0) :]


class WindowTask(TextTask):
    split_type = WindowSplit

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        assert isinstance(config.dataset, TextData) and config.trainer.batch_size
        window = config.dataset.window
        self.input_shape = (window,)
        self.evaluation_batch = max(config.trainer.batch_size, EVALUATION_TOKENS // window)
