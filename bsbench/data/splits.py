"""From a source to its training, validation and test splits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from bsbench.config.schema import ImageData, TextData
from bsbench.data.batches import ImageSplit, Split, TextSplit
from bsbench.data.sources import Source
from bsbench.errors import InputError

# Fixed, so that a text's perplexity does not depend on the training batch size.
TEXT_EVALUATION_STREAMS = 20
IMAGE_EVALUATION_BATCH = 500


def summed_cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")


@dataclass(frozen=True)
class Dataset:
    splits: Mapping[str, Split]  # train, perhaps val, and test
    input_shape: tuple[int, ...]
    classes: int
    metric: Literal["accuracy", "perplexity"]
    evaluation_batch: int
    sizes: dict[str, int]  # examples or tokens per split
    summed_loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = summed_cross_entropy


def split_source(source: Source, config: ImageData | TextData, device: torch.device) -> Dataset:
    if isinstance(config, TextData):
        return _split_text(source, config, device)
    return _split_images(source, config, device)


def _split_text(source: Source, config: TextData, device: torch.device) -> Dataset:
    limits = {"train": config.limit_train, "val": config.limit_test, "test": config.limit_test}
    texts = {name: source.arrays[name][:limit] for name, limit in limits.items()}
    splits = {
        name: TextSplit(torch.from_numpy(text).to(device), config.window)
        for name, text in texts.items()
    }
    sizes = {name: len(text) for name, text in texts.items()}
    return Dataset(splits, (), source.classes, "perplexity", TEXT_EVALUATION_STREAMS, sizes)


def _split_images(source: Source, config: ImageData, device: torch.device) -> Dataset:
    def subset(split: str, rows: NDArray) -> tuple[NDArray, NDArray]:
        images, labels = source.arrays[f"{split}_images"], source.arrays[f"{split}_labels"]
        if len(rows) == len(labels):
            return images, labels  # no copy
        return images[np.sort(rows)], labels[np.sort(rows)]

    train_rows = _fixed_sample(len(source.arrays["train_labels"]), config.limit_train)
    held_out = validation_rows(len(train_rows), config.val_fraction)
    parts = {"train": subset("train", train_rows[held_out:])}
    if held_out:
        parts["val"] = subset("train", train_rows[:held_out])
    elif "val_labels" in source.arrays:
        parts["val"] = source.arrays["val_images"], source.arrays["val_labels"]
    test_rows = _fixed_sample(len(source.arrays["test_labels"]), config.limit_test)
    parts["test"] = subset("test", test_rows)

    train_images = parts["train"][0]
    _, height, width, channels = train_images.shape
    mean, deviation = (
        torch.tensor(values, dtype=torch.float32, device=device)
        for values in _pixel_statistics(train_images, config)
    )
    splits = {
        name: ImageSplit(
            torch.from_numpy(images).to(device),
            torch.from_numpy(labels).to(device),
            mean,
            deviation,
            config.augment,
        )
        for name, (images, labels) in parts.items()
    }
    sizes = {name: split.targets for name, split in splits.items()}
    shape = (channels, height, width)
    return Dataset(splits, shape, source.classes, "accuracy", IMAGE_EVALUATION_BATCH, sizes)


def validation_rows(training_rows: int, fraction: float) -> int:
    held_out = round(training_rows * fraction)
    if fraction and not 0 < held_out < training_rows:
        raise InputError(
            f"dataset.val_fraction={fraction} of {training_rows} training examples leaves "
            "a split empty. Change it, or use more examples."
        )
    return held_out


def _fixed_sample(size: int, limit: int | None) -> NDArray:
    """The same rows for every seed. RandomState's stream is frozen across NumPy versions."""
    return np.random.RandomState(0).permutation(size)[:limit]


def _pixel_statistics(images: NDArray, config: ImageData) -> tuple[NDArray, NDArray]:
    mean, deviation = (np.multiply(given or [], 255) for given in (config.mean, config.deviation))
    if not (config.mean and config.deviation):
        # Summed by einsum, since std() would first copy every pixel as a float64.
        pixels = images.reshape(-1, images.shape[-1])
        own_mean = pixels.mean(0)
        squares = np.einsum("pc,pc->c", pixels, pixels, dtype=np.float64) / len(pixels)
        own_deviation = np.sqrt(np.maximum(squares - own_mean**2, 0))
        mean = mean if config.mean else own_mean
        deviation = deviation if config.deviation else np.where(own_deviation > 0, own_deviation, 1)
    channels = images.shape[-1]
    if len(mean) != channels or len(deviation) != channels:
        raise InputError(f"dataset.mean and dataset.deviation need {channels} value(s) each.")
    return mean, deviation
