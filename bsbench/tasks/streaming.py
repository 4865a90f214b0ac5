"""Stream batches through DataLoaders from a user's Datasets, which may be larger than memory."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate, get_worker_info

from bsbench.processes import leave_stopping_to_parent, server_context, without_main_module
from bsbench.progress import note
from bsbench.seeds import aside, derive_seed, seed_all
from bsbench.tasks.base import Batch, Piece, Shard, Split

FEISTEL_ROUNDS = 12
MAX_LISTED = 1 << 20  # a longer permutation is computed on demand, not stored


class Shuffle:
    """A shuffle permutes `size` indices in little memory, since token data can have billions."""

    def __init__(self, size: int, seed: int) -> None:
        generator = np.random.RandomState(seed % 2**32)  # its stream is the same in every NumPy
        self.size = size
        self.listed = generator.permutation(size) if size <= MAX_LISTED else None
        self.keys = generator.randint(2**63, size=FEISTEL_ROUNDS, dtype=np.uint64)

    def __getitem__(self, positions: NDArray) -> NDArray:
        if self.listed is not None:
            return self.listed[positions]
        # A Feistel network permutes a power of four. What lands past the end goes through again.
        half = np.uint64(math.ceil((self.size - 1).bit_length() / 2))
        values, waiting = positions.astype(np.uint64), np.ones(len(positions), bool)
        while waiting.any():
            left, right = np.divmod(values[waiting], np.uint64(1) << half)
            for key in self.keys:
                mixed = (right ^ key) * np.uint64(0x9E3779B97F4A7C15)
                mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
                left, right = right, left ^ (mixed >> (np.uint64(64) - half))
            values[waiting] = (left << half) | right
            waiting = values >= self.size
        return values.astype(np.int64)


class Request(NamedTuple):
    """A request tells a worker which batch to load."""

    dataset: str
    seed: int
    batch: Batch  # its pieces hold the examples' indices


@dataclass(frozen=True)
class Fetcher:
    """A fetcher seeds each example, so random transforms depend on no worker, rank or past run."""

    datasets: Mapping[str, Any]
    collate: Callable[[list], Any]

    def __getitem__(self, request: Request) -> Batch:
        dataset, pieces = self.datasets[request.dataset], []
        if self.collate is default_collate and _is_tensors(dataset):  # which is far quicker whole
            pieces = [Piece(_rows(dataset, indices), n) for indices, n in request.batch.pieces]
            return request.batch._replace(pieces=pieces)
        with nullcontext() if get_worker_info() else aside(0):
            for indices, count in request.batch.pieces:
                examples = self.examples(request.dataset, indices, request.seed)
                pieces.append(Piece(self.collate(examples), count))
        return request.batch._replace(pieces=pieces)

    def examples(self, dataset: str, indices: list[int], seed: int) -> list[Any]:
        examples = []
        for index in indices:
            seed_all(derive_seed(seed, index))
            examples.append(self.datasets[dataset][index])
        return examples


def _is_tensors(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return _is_tensors(dataset.dataset)
    return type(dataset) is TensorDataset and all(
        t.layout == torch.strided for t in dataset.tensors
    )


def _rows(dataset: Any, indices: list[int]) -> list[torch.Tensor]:
    if type(dataset) is Subset:
        return _rows(dataset.dataset, [int(dataset.indices[index]) for index in indices])
    rows = torch.tensor(indices)
    return [tensor[rows].contiguous() for tensor in dataset.tensors]


@dataclass(eq=False)
class WorkersFetcher:
    """This fetcher loads batches in a worker process, which builds its own copy of the data.

    Forking would share the data, but it can deadlock a process that has threads, and the workers
    would move each other's open files. Pickling would refuse many Datasets, and read a mapped file
    whole.
    """

    rebuild: Callable[[], Fetcher | None]  # None if the copy is not the same as the run's data

    @cached_property
    def fetcher(self) -> Fetcher | None:
        return self.rebuild()

    def __getitem__(self, request: Request) -> Batch | Request:
        """Return the batch, or hand the request back for the run's own process to load."""
        return self.fetcher[request] if self.fetcher else request


class Loaders:
    """This pool keeps workers between passes, as starting them can take longer than an epoch."""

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

    def load(self, requests: Iterator[Request]) -> Iterator[Batch]:
        loader = self.idle.pop() if self.idle else self._new_loader()
        loader.sampler.requests = requests  # type: ignore[attr-defined]
        try:
            with without_main_module():
                loaded = iter(loader)
            for item in loaded:
                batch = self._load_here(item) if isinstance(item, Request) else item
                # A task weights its means by the count, which collating may have hidden.
                pieces = [Piece((to_device(data, self.device), n), n) for data, n in batch.pieces]
                yield batch._replace(pieces=pieces)
        finally:
            self.idle.append(loader)

    def _load_here(self, request: Request) -> Batch:
        if not self.has_warned:
            self.has_warned = True
            note("Workers could not build the same code and data again, so this run loads its own.")
        return self.fetcher[request]

    def _new_loader(self) -> DataLoader:
        return DataLoader(
            self.source,  # type: ignore[arg-type]
            batch_size=None,
            sampler=_RequestSampler(),
            collate_fn=_as_it_is,
            num_workers=self.workers,
            persistent_workers=self.workers > 0,
            multiprocessing_context=server_context() if self.workers else None,
            worker_init_fn=_start_worker,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # or starting a pass would draw from the run's own stream
        )


class _RequestSampler:
    requests: Iterator[Request]

    def __iter__(self) -> Iterator[Request]:
        return self.requests


def _as_it_is(batch: Any) -> Any:
    return batch


def _start_worker(_: int) -> None:
    leave_stopping_to_parent()


@dataclass(frozen=True)
class StreamedSplit:
    loaders: Loaders
    dataset: str
    positions: range  # into the data set, or into a fixed shuffle of it if this is a subset

    @property
    def size(self) -> int:
        return len(self.positions)

    def carve(self, count: int) -> tuple[Split, Split]:
        rest = self.positions[min(count, self.size - 1) :]  # a lone example serves on both sides
        return replace(self, positions=rest), replace(self, positions=self.positions[:count])

    def batch_count(self, batch_size: int) -> int:
        return math.ceil(self.size / batch_size)

    def batches(
        self, batch_size: int, shard: Shard, seed: int | None = None, skip: int = 0
    ) -> Iterator[Batch]:
        whole = len(self.loaders.fetcher.datasets[self.dataset])
        shuffle = None if seed is None else Shuffle(self.size, seed)
        sample = None if self.size == whole else Shuffle(whole, 0)

        def indices(span: slice) -> list[int]:
            positions = np.arange(span.start, span.stop)
            positions = self.positions.start + (
                positions if shuffle is None else shuffle[positions]
            )
            return (positions if sample is None else sample[positions]).tolist()

        starts = range(skip * batch_size, self.size, batch_size)
        batches = (shard.batch(at, min(at + batch_size, self.size), indices) for at in starts)
        return self.loaders.load(Request(self.dataset, seed or 0, batch) for batch in batches)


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
