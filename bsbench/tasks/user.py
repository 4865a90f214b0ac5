"""Run a user's Datasets, model, loss and metrics as a task. docs/own-task.md is the contract."""

import hashlib
import re
import statistics
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset, default_collate

from bsbench.caches import per_command
from bsbench.config.schema import Config, CustomTask
from bsbench.custom import notebook
from bsbench.custom.build import custom_task
from bsbench.custom.fingerprint import code_facts
from bsbench.custom.opened_files import with_files_read
from bsbench.custom.targets import load_target
from bsbench.data.folds import validation_rows
from bsbench.errors import InputError
from bsbench.runs.folder import Metric
from bsbench.seeds import aside
from bsbench.tasks.base import Model, Shard, Split, Sums, Task
from bsbench.tasks.streaming import Fetcher, Loaders, Shuffle, StreamedSplit

MAX_WORKERS = 4
# Seconds per example. Data that loads faster is in memory, and workers would only copy it.
SLOW_TO_LOAD = 1e-4
TIMED_EXAMPLES = 16
# The fingerprint reads a fixed sample of each split, up to either of these limits.
SAMPLE_EXAMPLES, SAMPLE_BYTES = 10_000, 8 << 20
USUALLY_MAXIMISED = re.compile(r"(.*_)?(acc|accuracy|auc|auroc|f1|r2|top\d+)", re.IGNORECASE)


@dataclass(eq=False)
class Loaded:
    """This holds the user's task object and data, which all the runs of a process share."""

    task: Any
    datasets: dict[str, Any]
    files_read: list[str]
    last_weights: weakref.WeakValueDictionary = field(default_factory=weakref.WeakValueDictionary)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.files_read).encode())
        for name, dataset in sorted(self.datasets.items()):
            digest.update(f"{name} {len(dataset)}".encode())
            read, sample = 0, np.arange(min(len(dataset), SAMPLE_EXAMPLES))
            with aside(0):
                for index in Shuffle(len(dataset), 0)[sample].tolist():
                    digest.update(content := b"".join(_content(dataset[index])))
                    if (read := read + len(content)) > SAMPLE_BYTES:
                        break
        return digest.hexdigest()

    @cached_property
    def fetcher(self) -> Fetcher:
        return Fetcher(self.datasets, getattr(self.task, "collate", default_collate))

    @cached_property
    def is_slow_to_load(self) -> bool:
        """Return whether workers would save time. Timing is safe, as they change no result."""
        train, seconds = self.datasets["train"], []
        with aside(0):
            for number in range(TIMED_EXAMPLES):
                started = time.perf_counter()
                train[number * len(train) // TIMED_EXAMPLES]
                seconds.append(time.perf_counter() - started)
        return statistics.median(seconds) > SLOW_TO_LOAD


@partial(per_command, most=4)
def load(settings: str) -> Loaded:
    config = CustomTask.model_validate_json(settings)
    load_target("task._target_", config.target)

    def build() -> tuple[Any, Any]:
        with aside(0):  # the data is the same for every seed, even if it is drawn at random
            task = custom_task(config)
            return task, task.datasets()

    (task, datasets), files_read = with_files_read(build)
    names = set(datasets) if isinstance(datasets, Mapping) else set()
    if not {"train", "test"} <= names <= {"train", "val", "test"}:
        found = f"the keys {', '.join(map(str, datasets))}" if names else _kind(datasets)
        raise InputError(
            f'{config.target}.datasets() must return a dict of "train", "test" and perhaps "val". '
            f"It returns {found}."
        )
    for name, dataset in datasets.items():
        is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if isinstance(dataset, IterableDataset | tuple | dict) or not is_indexed:
            raise InputError(
                f'{config.target}.datasets()["{name}"] is {_kind(dataset)}. It must be a '
                "map-style Dataset, with __len__ and __getitem__."
            )
        if not len(dataset):
            raise InputError(f'{config.target}.datasets()["{name}"] is empty.')
    return Loaded(task, dict(datasets), files_read)


def _identity(settings: str) -> tuple[str, str]:
    """Return the digests of a task's data and code, as this process has them."""
    target = CustomTask.model_validate_json(settings).target
    return load(settings).fingerprint, code_facts("task", [target], [])["task_code"]


def _rebuild(settings: str, identity: tuple[str, str], definitions: dict) -> Fetcher | None:
    """Build a task's data again in a worker. The user's files may have been edited meanwhile."""
    notebook.defined.update(definitions)
    with suppress(Exception):  # on failure, the run's own process loads the batches
        if _identity(settings) == identity:
            return load(settings).fetcher
    return None


class UserTask(Task):
    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        assert config.task is not None and config.trainer.batch_size
        settings = config.task.model_dump_json(by_alias=True)
        self.name, self.loaded = config.task.target, load(settings)
        self.user, self.evaluation_batch = self.loaded.task, config.trainer.batch_size
        workers = config.trainer.workers
        if workers is None:
            workers = (
                min(torch.get_num_threads(), MAX_WORKERS) if self.loaded.is_slow_to_load else 0
            )
        rebuild = partial(_rebuild, settings, _identity(settings), dict(notebook.defined))
        self.loaders = Loaders(self.loaded.fetcher, device, workers, rebuild)

    @property
    def fingerprint(self) -> str:
        return self.loaded.fingerprint

    def make_splits(self) -> dict[str, Split]:
        data, datasets = self.config.dataset, self.loaded.datasets
        limits = {"train": data.limit_train, "val": data.limit_test, "test": data.limit_test}
        splits: dict[str, Split] = {
            name: StreamedSplit(self.loaders, name, range(len(datasets[name]))[:limit])
            for name, limit in limits.items()
            if name in datasets
        }
        if "val" not in splits and data.val_fraction:
            held_out = validation_rows(splits["train"].size, data.val_fraction)
            splits["train"], splits["val"] = splits["train"].carve(held_out)
        return {name: splits[name] for name in limits if name in splits}

    def model(self, seed: int) -> nn.Module:
        model = self.user.model()
        if not isinstance(model, nn.Module):
            raise InputError(f"{self.name}.model() must return an nn.Module, not {_kind(model)}.")
        weights = {id(weight): weight for weight in model.parameters() if weight.requires_grad}
        if not weights:
            raise InputError(f"{self.name}.model() has no weights to train.")
        if weights.keys() & self.loaded.last_weights.keys():
            raise InputError(
                f"{self.name}.model() returns weights that it has returned before, so one run "
                "would start from another's training. Build the model anew, or deepcopy it."
            )
        self.loaded.last_weights = weakref.WeakValueDictionary(weights)

        # A first pass finds mistakes before any training, sizes lazy layers and names the metric.
        loaders = Loaders(self.loaded.fetcher, self.device)
        train = StreamedSplit(loaders, "train", range(len(self.loaded.datasets["train"])))
        shard = Shard(pieces=self.config.trainer.accumulate)
        batch, _ = next(train.batches(self.evaluation_batch, shard, seed=0)).pieces[0].data
        with torch.no_grad():
            means = self._means(model.to(self.device).eval(), batch)
        name = next(iter(means))
        higher_is_better = bool(USUALLY_MAXIMISED.fullmatch(name))
        if name != "loss":
            higher_is_better = bool(getattr(self.user, "higher_is_better", higher_is_better))
        self.metric = Metric(name, higher_is_better)
        return model

    def measure(self, model: Model, data: Any, carried: None) -> tuple[Sums, None]:
        batch, examples = data
        return {name: mean * examples for name, mean in self._means(model, batch).items()}, None

    def close(self) -> None:
        self.loaders.idle.clear()

    def _means(self, model: Any, batch: Any) -> dict[str, Tensor]:
        """Return a batch's means, the main metric first. Training skips metrics to save a pass."""
        loss = self.user.loss(model, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError(
                f"{self.name}.loss() must return the batch's mean as a tensor of one number, "
                f"not {_kind(loss)}."
            )
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise InputError(f"{self.name}.loss() returns a tensor that has no gradient.")
        means = {"loss": loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32))}
        if torch.is_grad_enabled() or not hasattr(self.user, "metrics"):
            return means
        metrics = self.user.metrics(model, batch)
        if not isinstance(metrics, Mapping) or not metrics:
            raise InputError(
                f"{self.name}.metrics() must return a dict of the batch's means, "
                f"not {_kind(metrics)}."
            )
        for name, value in metrics.items():
            if not (isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)):
                raise InputError(
                    f'{self.name}.metrics()["{name}"] must be one number, not {_kind(value)}.'
                )
        return {
            str(name): _as_tensor(value, loss.device) for name, value in metrics.items()
        } | means


def _as_tensor(value: Any, device: torch.device) -> Tensor:
    dtype = torch.float32 if device.type == "mps" else torch.float64
    return torch.as_tensor(value, dtype=dtype, device=device).reshape(())


def _kind(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def _content(example: Any) -> Iterator[bytes]:
    if isinstance(example, Tensor):
        yield str(tuple(example.shape)).encode()
        yield (
            example.detach()
            .cpu()
            .to_dense()
            .flatten()
            .contiguous()
            .view(torch.uint8)
            .numpy()
            .tobytes()
        )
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
