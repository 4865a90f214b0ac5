"""Take batches from a user's IterableDataset, which has no length and no indices."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from bsbench import interrupts
from bsbench.errors import InputError
from bsbench.seeds import aside, derive_seed
from bsbench.tasks.base import Batch, Shard, Split
from bsbench.tasks.streaming import StreamedSplit, to_device


@dataclass(frozen=True)
class EndlessSplit:
    """A run is one pass over this split, which starts its stream again whenever that ends.

    Every rank reads the whole stream, and a resumed run reads it again up to where it was.
    """

    new_stream: Callable[[], Iterable]
    start: StreamedSplit  # its first examples
    size: int  # the examples that the run takes

    def batch_count(self, batch_size: int) -> int:
        """Return 1, so that a run's epochs are its steps whatever its budget is."""
        return 1

    def carve(self, count: int) -> tuple[Split, Split]:
        """Give the first examples to judge by. A stream that repeats itself has them too."""
        return self, self.start

    def batches(
        self, batch_size: int, shard: Shard, seed: int | None = None, skip: int = 0
    ) -> Iterator[Batch]:
        if seed is None:
            yield from self.start.batches(batch_size, shard)
            return
        examples, loaders = self._for_ever(), self.start.loaders
        for number in itertools.count():
            interrupts.check()
            with aside(derive_seed(seed, number)):
                taken = list(itertools.islice(examples, batch_size))
                if number < skip:
                    continue

                def fetch(span: slice, taken: list = taken) -> tuple[Any, int]:
                    collated = loaders.fetcher.collate(taken[span])
                    return to_device(collated, loaders.device), len(taken[span])

                batch = shard.batch(0, batch_size, fetch)
            yield batch

    def _for_ever(self) -> Iterator[Any]:
        while True:
            is_empty = True
            for example in self.new_stream():
                is_empty = False
                yield example
            if is_empty:
                raise InputError(
                    "The training stream is used up. datasets() must make a new one each time."
                )
