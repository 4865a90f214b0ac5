"""This task predicts the next token within independent windows, as a transformer does."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from bsbench.config.schema import Config, TextData
from bsbench.tasks.base import Batch, Shard
from bsbench.tasks.text import PADDING, TextSplit, TextTask

EVALUATION_TOKENS = 2048  # per evaluation batch, unless a training batch has more


@dataclass(frozen=True)
class WindowSplit(TextSplit):
    """Training draws windows at random, as many as the text holds. Evaluation tiles the text."""

    def batch_count(self, batch_size: int) -> int:
        return math.ceil(math.ceil(self.size / self.window) / batch_size)

    def batches(
        self, batch_size: int, shard: Shard, seed: int | None = None, skip: int = 0
    ) -> Iterator[Batch]:
        window, device = min(self.window, self.size), self.tokens.device
        if seed is None:
            starts = torch.arange(0, self.size, window)
            tokens = functional.pad(self.tokens, (0, -self.size % window), value=PADDING)
        else:
            generator = torch.Generator().manual_seed(seed)
            count = self.batch_count(batch_size) * batch_size
            starts = torch.randint(self.size - window + 1, (count,), generator=generator)
            tokens = self.tokens
        starts, offsets = starts.to(device), torch.arange(window + 1, device=device)

        def fetch(span: slice) -> tuple[Tensor, Tensor]:
            windows = tokens[starts[span, None] + offsets]  # [window, time + 1]
            return windows[:, :-1].clamp(min=0), windows[:, 1:].flatten()

        for first in range(skip * batch_size, len(starts), batch_size):
            stop = min(first + batch_size, len(starts))
            end = stop * window if seed is not None else min(stop * window, self.size)
            yield shard.batch(first, stop, fetch, targets=end - first * window)


class WindowTask(TextTask):
    split_type = WindowSplit

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        assert isinstance(config.dataset, TextData) and config.trainer.batch_size
        window = config.dataset.window
        self.input_shape = (window,)
        self.evaluation_batch = max(config.trainer.batch_size, EVALUATION_TOKENS // window)
