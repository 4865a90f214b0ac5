"""This task predicts the next token in streams of text that are read a window at a time."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bsbench.config.schema import Lstm, TextData
from bsbench.data.sources import MappedSource
from bsbench.data.token_files import MappedTokens
from bsbench.runs.folder import Metric
from bsbench.seeds import CPU
from bsbench.tasks.base import ArrayTask, Batch, Model, Shard, Split, Sums

PADDING = -100  # a target that `cross_entropy` ignores
# A file of tokens can hold far more than an evaluation has time for. Unless dataset.limit_test is
# set, a split is scored up to so many tokens, or so many logits if the vocabulary is large.
MAPPED_TOKENS_SCORED, MAPPED_LOGITS_SCORED = 200_000, 10**9


@dataclass(frozen=True)
class TextSplit:
    """A text split is cut into `batch_size` streams that are read side by side."""

    tokens: Tensor | MappedTokens
    window: int
    device: torch.device = CPU  # of its batches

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

        def fetch(start: int, stop: int, mine: slice) -> tuple[Tensor, Tensor]:
            times = torch.arange(start, stop + 1, device=self.places_device)
            # Padding the end, rather than cutting it, makes every token count once.
            tokens = self.padded(times[:, None] + starts[mine])  # [time + 1, stream]
            return tokens[:-1].masked_fill(tokens[1:] == PADDING, 0), tokens[1:].flatten()

        starts = length * torch.arange(batch_size, device=self.places_device)
        full_streams, rest = divmod(self.size, length)
        for start in range(skip * self.window, length, self.window):
            stop = min(start + self.window, length)
            real = full_streams * (stop - start) + max(min(rest, stop) - start, 0)
            yield shard.batch(0, batch_size, partial(fetch, start, stop), real)

    @property
    def places_device(self) -> torch.device:
        """Return where to compute the places of tokens, which is where the tokens are."""
        return self.device if isinstance(self.tokens, Tensor) else CPU

    def take(self, places: Tensor) -> Tensor:
        if isinstance(self.tokens, Tensor):
            return self.tokens[places]
        return torch.from_numpy(self.tokens.take(places.numpy())).to(self.device)

    def padded(self, places: Tensor) -> Tensor:
        """Return the tokens at these places, and padding for any past the end."""
        is_past = (places > self.size).to(self.device)
        return self.take(places.clamp(max=self.size)).masked_fill(is_past, PADDING)


class TextTask(ArrayTask):
    metric = Metric("perplexity", higher_is_better=False)
    input_shape: tuple[int, ...] = ()
    evaluation_batch = 20  # fixed, so that a perplexity does not depend on the training batch size
    most_held_out = 20_000
    split_type = TextSplit

    def make_splits(self) -> dict[str, Split]:
        data = self.config.dataset
        assert isinstance(data, TextData)
        texts: Mapping[str, Tensor | MappedTokens]
        scored = data.limit_test
        if isinstance(self.source, MappedSource):
            texts = self.source.tokens
            scored = scored or min(MAPPED_TOKENS_SCORED, MAPPED_LOGITS_SCORED // self.outputs)
        else:
            texts = {name: torch.from_numpy(array) for name, array in self.source.arrays.items()}
        splits: dict[str, Split] = {}
        for name, limit in ("train", data.limit_train), ("val", scored), ("test", scored):
            text = texts[name][:limit]
            text = text.to(self.device) if isinstance(text, Tensor) else text
            splits[name] = self.split_type(text, data.window, self.device)
        return splits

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
        if isinstance(self.source, MappedSource) and any(
            sizes[f"{name}_rows"] < len(self.source.tokens[name]) for name in ("val", "test")
        ):
            scored = max(sizes["val_rows"], sizes["test_rows"])
            text += f"\nOnly a split's first {scored:,} tokens are scored; see dataset.limit_test."
        return text, facts | sizes | {"rows": sum(sizes.values())}


def perplexity(mean_loss: float) -> float:
    try:
        return math.exp(mean_loss)
    except OverflowError:
        return math.inf
