"""Load a user's task and its data sets, and take the data's fingerprint."""

import hashlib
import itertools
import statistics
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from bsbench.caches import per_command
from bsbench.config.schema import CustomTask
from bsbench.custom import notebook
from bsbench.custom.build import custom_task
from bsbench.custom.fingerprint import code_facts
from bsbench.custom.lazy_files import lazy_files_digest
from bsbench.custom.loose_state import tensor_bytes
from bsbench.custom.opened_files import recording, with_files_read
from bsbench.custom.targets import load_target
from bsbench.errors import InputError
from bsbench.seeds import aside
from bsbench.tasks.streaming import Fetcher, Shuffle

TIMED_EXAMPLES = 16
# The fingerprint reads a fixed sample of each split, up to either of these limits.
SAMPLE_EXAMPLES, SAMPLE_BYTES = 10_000, 8 << 20
STREAM_SAMPLE = 256  # examples from the start of a training stream, which stand in for it
MAX_LISTED = 100_000  # examples of a validation or test stream, which are kept in memory


@dataclass(eq=False)
class Loaded:
    """This holds the user's task object and its data."""

    task: Any
    datasets: dict[str, Any]  # all map-style
    files_read: list[str]
    is_streamed: bool  # if so, `datasets` has only the start of the training data
    attributes: dict[str, Any]  # the task's, as they were once its data was loaded
    last_weights: weakref.WeakValueDictionary = field(default_factory=weakref.WeakValueDictionary)

    def reset(self) -> None:
        """Undo what training another network has left on the task, such as a count of steps."""
        attributes = getattr(self.task, "__dict__", {})
        attributes.clear()
        attributes |= _copied(self.attributes)

    def new_stream(self) -> IterableDataset:
        """Make the training stream again, since one that has been read may remember its place."""
        with aside(0):
            return self.task.datasets()["train"]

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.files_read).encode())
        for name, dataset in sorted(self.datasets.items()):
            digest.update(f"{name} {len(dataset)}".encode())
            read, sample = 0, np.arange(min(len(dataset), SAMPLE_EXAMPLES))
            unread = len(dataset)
            with aside(0), recording() as opened:
                for index in Shuffle(len(dataset), 0)[sample].tolist():
                    digest.update(content := b"".join(_content(dataset[index])))
                    unread -= 1
                    if (read := read + len(content)) > SAMPLE_BYTES:
                        break
                if self.is_streamed and name == "train":
                    next(iter(dataset := self.new_stream()))
                    unread = 1
            if unread:
                digest.update(lazy_files_digest(dataset, opened, bool(self.files_read)))
        return digest.hexdigest()

    @cached_property
    def fetcher(self) -> Fetcher:
        return Fetcher(self.datasets, getattr(self.task, "collate", default_collate))

    @cached_property
    def seconds_per_example(self) -> float:
        train, seconds = self.datasets["train"], []
        with aside(0):
            for number in range(TIMED_EXAMPLES):
                started = time.perf_counter()
                train[number * len(train) // TIMED_EXAMPLES]
                seconds.append(time.perf_counter() - started)
        return statistics.median(seconds)


@partial(per_command, most=4)
def load(settings: str) -> Loaded:
    config = CustomTask.model_validate_json(settings)
    load_target("task._target_", config.target)

    def build() -> tuple[Any, Any]:
        with aside(0):  # the data is the same for every seed, even if it is drawn at random
            task = custom_task(config)
            return task, task.datasets()

    (task, given), files_read = with_files_read(build)
    names = set(given) if isinstance(given, Mapping) else set()
    if not {"train", "test"} <= names <= {"train", "val", "test"}:
        found = f"the keys {', '.join(map(str, given))}" if names else kind_of(given)
        raise InputError(
            f'{config.target}.datasets() must return a dict of "train", "test" and perhaps "val". '
            f"It returns {found}."
        )
    datasets = {name: _map_style(config.target, name, each) for name, each in given.items()}
    is_streamed = isinstance(given["train"], IterableDataset)
    return Loaded(task, datasets, files_read, is_streamed, _copied(getattr(task, "__dict__", {})))


def _map_style(task: str, name: str, dataset: Any) -> Any:
    where = f'{task}.datasets()["{name}"]'
    if isinstance(dataset, IterableDataset):
        with aside(0):
            most = STREAM_SAMPLE if name == "train" else MAX_LISTED + 1
            dataset = list(itertools.islice(dataset, most))
        if len(dataset) > MAX_LISTED:
            raise InputError(
                f"{where} is a stream of over {MAX_LISTED:,} examples. Make it end sooner, or "
                "make it a map-style Dataset."
            )
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, tuple | dict) or not is_indexed:
        raise InputError(
            f"{where} is {kind_of(dataset)}. It must be a map-style Dataset, with __len__ and "
            "__getitem__, or an IterableDataset."
        )
    if not len(dataset):
        raise InputError(f"{where} is empty.")
    return dataset


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return {k: copy(v) if type(v) in (list, dict, set) else v for k, v in attributes.items()}


def identity_of(settings: str) -> tuple[str, str]:
    """Return the digests of a task's data and code, as this process has them."""
    target = CustomTask.model_validate_json(settings).target
    return load(settings).fingerprint, code_facts("task", [target], [])["task_code"]


def rebuild(settings: str, identity: tuple[str, str], definitions: dict) -> Fetcher | None:
    """Build a task's data again in a worker. The user's files may have been edited meanwhile."""
    notebook.defined.update(definitions)
    with suppress(Exception):  # on failure, the run's own process loads the batches
        if identity_of(settings) == identity:
            return load(settings).fetcher
    return None


def kind_of(value: Any) -> str:
    """Return what a value is, for a message."""
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def _content(example: Any) -> Iterator[bytes]:
    if isinstance(example, Tensor):
        yield str(tuple(example.shape)).encode()
        yield tensor_bytes(example)
    elif isinstance(example, str | bytes | Real | None):
        yield repr(example).encode()
    elif isinstance(example, Mapping | tuple | list):
        for item in example.items() if isinstance(example, Mapping) else example:
            yield from _content(item)
    elif hasattr(example, "tobytes") and getattr(example, "dtype", None) != np.dtype(object):
        yield example.tobytes()  # an array or an image
    else:
        yield from _content(
            {k: v for k, v in getattr(example, "__dict__", {}).items() if k[0] != "_"}
        )
