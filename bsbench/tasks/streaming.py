"""Batches from a user's Datasets, which may be larger than memory, through DataLoaders."""

import math
import multiprocessing
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, get_worker_info

from bsbench.processes import leave_stopping_to_parent, without_main_module
from bsbench.progress import note
from bsbench.seeds import aside, derive_seed, seed_all
from bsbench.tasks.base import Batch, Piece, Shard, Split

FEISTEL_ROUNDS = 12
MAX_LISTED = 1 << 20  # a longer order is computed as it is needed


class Shuffle:
    """A random order of `size` places, in little memory. A token data set can have billions."""

    def __init__(self, size: int, seed: int) -> None:
        generator = np.random.RandomState(seed % 2**32)  # its stream is the same in every NumPy
        self.size = size
        self.listed = generator.permutation(size) if size <= MAX_LISTED else None
        self.keys = generator.randint(2**63, size=FEISTEL_ROUNDS, dtype=np.uint64)

    def __getitem__(self, places: NDArray) -> NDArray:
        if self.listed is not None:
            return self.listed[places]
        # A Feistel network permutes a power of four. What lands past the end goes through again.
        half = np.uint64(math.ceil((self.size - 1).bit_length() / 2))
        values, waiting = places.astype(np.uint64), np.ones(len(places), bool)
        while waiting.any():
            left, right = np.divmod(values[waiting], np.uint64(1) << half)
            for key in self.keys:
                mixed = (right ^ key) * np.uint64(0x9E3779B97F4A7C15)
                mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
                left, right = right, left ^ (mixed >> (np.uint64(64) - half))
            values[waiting] = (left << half) | right
            waiting = values >= self.size
        return values.astype(np.int64)


class Order(NamedTuple):
    """What a worker is to load."""

    dataset: str
    seed: int
    batch: Batch  # whose pieces hold the examples' indices


@dataclass(frozen=True)
class Fetcher:
    """Seeds every example, so that a random transform depends on no worker, rank or earlier run."""

    datasets: Mapping[str, Any]
    collate: Callable[[list], Any]

    def __getitem__(self, order: Order) -> Batch:
        pieces = []
        with nullcontext() if get_worker_info() else aside(0):
            for indices, count in order.batch.pieces:
                examples = []
                for index in indices:
                    seed_all(derive_seed(order.seed, index))
                    examples.append(self.datasets[order.dataset][index])
                pieces.append(Piece(self.collate(examples), count))
        return order.batch._replace(pieces=pieces)


@dataclass(eq=False)
class WorkersFetcher:
    """Loads batches in a worker process, from a copy of the data that the worker builds itself.

    Forking would share the data, but it can deadlock a process that has threads, and the workers
    would move each other's open files. Pickling would refuse many Datasets, and read a mapped file
    whole.
    """

    rebuild: Callable[[], Fetcher | None]  # None if the copy is not the same as the run's data

    @cached_property
    def fetcher(self) -> Fetcher | None:
        return self.rebuild()

    def __getitem__(self, order: Order) -> Batch | Order:
        """Return the batch, or hand the order back for the run's own process to load."""
        return self.fetcher[order] if self.fetcher else order


class Loaders:
    """Keeps its workers between passes, as starting them takes longer than a short epoch."""

    def __init__(
        self,
        fetcher: Fetcher,
        device: torch.device,
        workers: int = 0,
        rebuild: Callable[[], Fetcher | None] | None = None,
    ) -> None:
        self.fetcher, self.device, self.workers = fetcher, device, workers
        self.source = WorkersFetcher(rebuild) if workers and rebuild else fetcher
        self.idle: list[DataLoader] = []
        self.has_warned = False

    def load(self, orders: Iterator[Order]) -> Iterator[Batch]:
        loader = self.idle.pop() if self.idle else self._new_loader()
        loader.sampler.orders = orders  # type: ignore[attr-defined]
        try:
            with without_main_module():
                loaded = iter(loader)
            for item in loaded:
                batch = self._load_here(item) if isinstance(item, Order) else item
                # A task weights its means by the count, which collating may have hidden.
                pieces = [Piece((to_device(data, self.device), n), n) for data, n in batch.pieces]
                yield batch._replace(pieces=pieces)
        finally:
            self.idle.append(loader)

    def _load_here(self, order: Order) -> Batch:
        if not self.has_warned:
            self.has_warned = True
            note("Workers could not build the same code and data again, so this run loads its own.")
        return self.fetcher[order]

    def _new_loader(self) -> DataLoader:
        # Workers are forked from a server that has imported torch once, and has no threads.
        server = multiprocessing.get_context("forkserver")
        server.set_forkserver_preload([__name__])
        return DataLoader(
            self.source,  # type: ignore[arg-type]
            batch_size=None,
            sampler=_Orders(),
            collate_fn=_as_it_is,
            num_workers=self.workers,
            persistent_workers=self.workers > 0,
            multiprocessing_context=server if self.workers else None,
            worker_init_fn=_start_worker,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # or starting a pass would draw from the run's own stream
        )


class _Orders:
    orders: Iterator[Order]

    def __iter__(self) -> Iterator[Order]:
        return self.orders


def _as_it_is(batch: Any) -> Any:
    return batch


def _start_worker(_: int) -> None:
    leave_stopping_to_parent()


@dataclass(frozen=True)
class StreamedSplit:
    loaders: Loaders
    dataset: str
    places: range  # in a fixed shuffle of the data set, if they are not all of it

    @property
    def size(self) -> int:
        return len(self.places)

    def carve(self, count: int) -> tuple[Split, Split]:
        rest = self.places[min(count, self.size - 1) :]  # a lone example serves on both sides
        return replace(self, places=rest), replace(self, places=self.places[:count])

    def batch_count(self, batch_size: int) -> int:
        return math.ceil(self.size / batch_size)

    def batches(
        self, batch_size: int, shard: Shard, seed: int | None = None, skip: int = 0
    ) -> Iterator[Batch]:
        whole = len(self.loaders.fetcher.datasets[self.dataset])
        shuffle = None if seed is None else Shuffle(self.size, seed)
        sample = None if self.size == whole else Shuffle(whole, 0)

        def indices(span: slice) -> list[int]:
            places = np.arange(span.start, span.stop)
            places = self.places.start + (places if shuffle is None else shuffle[places])
            return (places if sample is None else sample[places]).tolist()

        starts = range(skip * batch_size, self.size, batch_size)
        batches = (shard.batch(at, min(at + batch_size, self.size), indices) for at in starts)
        return self.loaders.load(Order(self.dataset, seed or 0, batch) for batch in batches)


def to_device(data: Any, device: torch.device) -> Any:
    if isinstance(data, torch.Tensor):
        return data.to(device, non_blocking=device.type == "cuda")
    if hasattr(data, "to"):  # such as a tokenizer's output or a graph
        return data.to(device)
    if isinstance(data, Mapping):
        return {key: to_device(value, device) for key, value in data.items()}
    if isinstance(data, tuple | list):
        items = [to_device(item, device) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    return data
