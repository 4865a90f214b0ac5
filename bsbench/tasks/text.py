"""This task predicts the next token in streams of text that are read a window at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bsbench.config.schema import Lstm, TextData
from bsbench.runs.folder import Metric
from bsbench.tasks.base import ArrayTask, Batch, Model, Shard, Split, Sums

PADDING = -100  # a target that `cross_entropy` ignores


@dataclass(frozen=True)
class TextSplit:
    """A text split is cut into `batch_size` streams that are read side by side."""

    tokens: Tensor
    window: int

    @property
    def size(self) -> int:
        return len(self.tokens) - 1

    def carve(self, count: int) -> tuple[Split, Split]:
        rest = self.tokens[: max(len(self.tokens) - count, 2)]
        return replace(self, tokens=rest), replace(self, tokens=self.tokens[-count - 1 :])

    def batch_count(self, batch_size: int) -> int:
        return math.ceil(math.ceil(self.size / batch_size) / self.window)

    def batches(
        self, batch_size: int, shard: Shard, seed: int | None = None, skip: int = 0
    ) -> Iterator[Batch]:
        length = math.ceil(self.size / batch_size)

        def streams(tokens: Tensor, filler: int) -> Tensor:
            # Padding the end, rather than cutting it, makes every token count once.
            padded = functional.pad(tokens, (0, length * batch_size - self.size), value=filler)
            return padded.view(batch_size, length).T.contiguous()  # [time, stream]

        def fetch(times: slice, mine: slice) -> tuple[Tensor, Tensor]:
            return inputs[times, mine].contiguous(), targets[times, mine].flatten()

        inputs, targets = streams(self.tokens[:-1], 0), streams(self.tokens[1:], PADDING)
        full_streams, rest = divmod(self.size, length)
        for start in range(skip * self.window, length, self.window):
            stop = min(start + self.window, length)
            real = full_streams * (stop - start) + max(min(rest, stop) - start, 0)
            yield shard.batch(0, batch_size, partial(fetch, slice(start, stop)), real)


class TextTask(ArrayTask):
    metric = Metric("perplexity", higher_is_better=False)
    input_shape: tuple[int, ...] = ()
    evaluation_batch = 20  # fixed, so that a perplexity does not depend on the training batch size
    most_held_out = 20_000
    split_type = TextSplit

    def make_splits(self) -> dict[str, Split]:
        data = self.config.dataset
        assert isinstance(data, TextData)
        limits = {"train": data.limit_train, "val": data.limit_test, "test": data.limit_test}
        texts = {name: torch.from_numpy(self.source.arrays[name][:n]) for name, n in limits.items()}
        return {
            name: self.split_type(text.to(self.device), data.window) for name, text in texts.items()
        }

    def measure(self, model: Model, data: Any, carried: Any) -> tuple[Sums, Any]:
        tokens, targets = data
        if isinstance(self.config.model, Lstm):
            logits, carried = model(tokens, carried)
        else:
            logits = model(tokens)
        logits = logits.flatten(0, -2) if isinstance(logits, Tensor) else logits
        logits = self.checked(logits, len(targets))
        return {"loss": functional.cross_entropy(logits, targets, reduction="sum")}, carried

    def scores(self, means: dict[str, float], outputs: list | None = None) -> dict[str, float]:
        return means | {"perplexity": perplexity(means["loss"])}

    def describe(self) -> tuple[str, dict[str, Any]]:
        """Describe the data, counting every token, including the first, which is not predicted."""
        text, facts = super().describe()
        sizes = {f"{name}_rows": split.size + 1 for name, split in self.splits.items()}
        return text, facts | sizes | {"rows": sum(sizes.values())}


def perplexity(mean_loss: float) -> float:
    try:
        return math.exp(mean_loss)
    except OverflowError:
        return math.inf
