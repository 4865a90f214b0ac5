"""Run a user's Datasets, model, loss and metrics as a task. docs/own-task.md is the contract."""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bsbench.config.schema import CgConfig, Config
from bsbench.custom import notebook
from bsbench.data.folds import validation_rows
from bsbench.errors import InputError
from bsbench.seeds import aside
from bsbench.tasks.base import Model, Shard, Split, Sums, Task, count_key
from bsbench.tasks.endless import EndlessSplit
from bsbench.tasks.streaming import Loaders, Shuffle, StreamedSplit, to_device
from bsbench.tasks.text import perplexity
from bsbench.tasks.user_data import identity_of, kind_of, load, rebuild
from bsbench.tasks.user_scores import Scorer

MAX_WORKERS = 4
# Seconds per example. Data that loads faster is in memory, and workers would only copy it.
SLOW_TO_LOAD = 1e-4
SECONDS_TO_START_WORKERS = 10.0
SMALL_GROUP = 5  # examples: so few differ most in their lengths, and so in their counts


class UserTask(Task):
    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        assert config.task is not None and config.trainer.batch_size
        settings = config.task.model_dump_json(by_alias=True)
        self.name, self.loaded = config.task.target, load(settings)
        self.user, self.evaluation_batch = self.loaded.task, config.trainer.batch_size
        self.scorer = Scorer(self.user, self.name, device)
        self.has_outputs = hasattr(self.user, "outputs")
        if self.has_outputs != hasattr(self.user, "score"):
            raise InputError(f"{self.name} needs both outputs() and score(), or neither.")
        if self.loaded.is_streamed:
            self._check_stream()
        again = partial(rebuild, settings, identity_of(settings), dict(notebook.defined))
        self.loaders = Loaders(self.loaded.fetcher, device, self._workers(), again)

    @property
    def fingerprint(self) -> str:
        return self.loaded.fingerprint

    def make_splits(self) -> dict[str, Split]:
        data, datasets = self.config.dataset, self.loaded.datasets
        limits = {"train": data.limit_train, "val": data.limit_test, "test": data.limit_test}
        splits: dict[str, Any] = {
            name: StreamedSplit(self.loaders, name, range(len(datasets[name]))[:limit])
            for name, limit in limits.items()
            if name in datasets
        }
        if self.loaded.is_streamed:
            size = (self.config.trainer.steps or 0) * self.evaluation_batch
            splits["train"] = EndlessSplit(self.loaded.new_stream, splits["train"], size)
        elif "val" not in splits and data.val_fraction:
            held_out = validation_rows(splits["train"].size, data.val_fraction)
            splits["train"], splits["val"] = splits["train"].carve(held_out)
        return {name: splits[name] for name in limits if name in splits}

    def model(self, seed: int) -> nn.Module:
        self.loaded.reset()
        model = self.user.model()
        if not isinstance(model, nn.Module):
            raise InputError(f"{self.name}.model() must return an nn.Module, not {kind_of(model)}.")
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
        [examples] = self._groups([self._piece_size])
        with torch.no_grad():
            names = list(self.scorer.means(model.to(self.device).eval(), self._collate(examples)))
            if self.has_outputs:
                names = list(self._first_scores(model, examples))
        self.metric = self.scorer.metric(names[0])
        return model

    def check_scores(self, model: nn.Module) -> None:
        groups = self._groups([max(self._piece_size, SMALL_GROUP)] * 2 + [SMALL_GROUP] * 4)
        was_training = model.training
        self.scorer.check_means(model.eval(), groups, self._collate)
        # A network may predict one class for all, or score all alike. Then another shows more.
        with _other_last_layer(model):
            self.scorer.check_means(model, groups, self._collate)
        model.train(was_training)

    def measure(self, model: Model, data: Any, carried: None) -> tuple[Sums, None]:
        batch, examples = data
        sums = {}
        for name, (mean, count) in self.scorer.means(model, batch).items():
            if count is None:
                sums[name] = mean * examples
            else:
                sums[name] = mean * count if count else mean.nan_to_num() * 0
                sums[count_key(name)] = mean.new_tensor(count)
        return sums, None

    def piece_outputs(self, model: Model, data: Any) -> list[Tensor]:
        return self.scorer.outputs(model, data[0])

    def scores(self, means: dict[str, float], outputs: list | None = None) -> dict[str, float]:
        derived = dict.fromkeys(self.scorer.perplexities & means.keys(), perplexity(means["loss"]))
        whole = self.scorer.score(outputs) if outputs else {}
        return whole | means | derived | whole | {"loss": means["loss"]}

    def close(self) -> None:
        self.loaders.idle.clear()

    @property
    def _piece_size(self) -> int:
        return max(self.evaluation_batch // self.config.trainer.accumulate, 1)

    def _collate(self, examples: list) -> Any:
        return to_device(self.loaded.fetcher.collate(examples), self.device)

    def _groups(self, sizes: list[int]) -> list[list]:
        """Return groups of training examples, the same in every run."""
        total = len(self.loaded.datasets["train"])
        order = Shuffle(total, 0)
        with aside(0):
            return [
                self.loaded.fetcher.examples("train", order[places[:total] % total].tolist(), 0)
                for places in np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
            ]

    def _first_scores(self, model: nn.Module, examples: list) -> dict[str, float]:
        outputs: Callable = partial(self.scorer.outputs, model)
        try:
            with warnings.catch_warnings(action="ignore"):
                return self.scorer.score([outputs(self._collate(examples))])
        except ValueError:  # such as for a class that these few examples lack
            split = self.splits.get("val") or self.splits["test"]
            batches = split.batches(self._piece_size, Shard())
            return self.scorer.score([outputs(batch.pieces[0].data[0]) for batch in batches])

    def _workers(self) -> int:
        """Return how many processes load the data. Timing is safe, as they change no result."""
        trainer, seconds = self.config.trainer, self.loaded.seconds_per_example
        if trainer.workers is not None:
            return trainer.workers
        examples = (trainer.steps or 0) * self.evaluation_batch
        examples = examples or (trainer.epochs or 0) * len(self.loaded.datasets["train"])
        gains = seconds > SLOW_TO_LOAD and seconds * examples > SECONDS_TO_START_WORKERS
        return min(torch.get_num_threads(), MAX_WORKERS) if gains else 0

    def _check_stream(self) -> None:
        config, stream = self.config, f"The training data of {self.name} is an IterableDataset"
        if not config.trainer.steps:
            raise InputError(f"{stream}, which has no epochs. Set trainer.steps.")
        if isinstance(config.optimizer, CgConfig) or config.dataset.limit_train:
            what = "dataset.limit_train" if config.dataset.limit_train else config.optimizer.name
            raise InputError(f"{stream}, and {what} needs a map-style Dataset.")
        if config.dataset.val_fraction and "val" not in self.loaded.datasets:
            raise InputError(f'{stream}, from which none can be held out. Give it a "val" split.')


@contextmanager
def _other_last_layer(model: nn.Module) -> Iterator[None]:
    """Turn the last weights around, with a little noise, and afterwards put them back."""
    weights = [weight.data for weight in model.parameters() if weight.requires_grad][-2:]
    kept = [weight.clone() for weight in weights]
    with aside(0):
        for weight in weights:
            weight.neg_().add_(torch.randn(weight.shape).to(weight), alpha=0.05)
    try:
        yield
    finally:
        torch._foreach_copy_(weights, kept)
