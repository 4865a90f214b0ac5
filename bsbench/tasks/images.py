"""This task classifies images, which are held on the device and normalised batch by batch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from bsbench.config.schema import Config, CustomModel, ImageData
from bsbench.data.folds import validation_rows
from bsbench.errors import InputError
from bsbench.tasks.base import (
    ACCURACY,
    ArrayTask,
    Batch,
    Model,
    Shard,
    Split,
    Sums,
    carve_rows,
    classification_sums,
)

CROP_MARGIN = 4


@dataclass(frozen=True)
class ImageSplit:
    images: Tensor  # uint8 [example, row, column, channel]
    labels: Tensor
    mean: Tensor  # per channel, on the scale of the stored pixels
    deviation: Tensor
    augment: bool
    rows: Tensor | None = None  # the examples in this split; None means all

    @property
    def size(self) -> int:
        return len(self.labels if self.rows is None else self.rows)

    def carve(self, count: int) -> tuple[Split, Split]:
        rest, taken = carve_rows(self.size, count)
        return replace(self, rows=rest), replace(self, rows=taken)

    def batch_count(self, batch_size: int) -> int:
        return math.ceil(self.size / batch_size)

    def batches(
        self, batch_size: int, shard: Shard, seed: int | None = None, skip: int = 0
    ) -> Iterator[Batch]:
        device, size = self.images.device, self.size
        order, moves = torch.arange(size), None
        if seed is not None:
            generator = torch.Generator().manual_seed(seed)
            order = torch.randperm(size, generator=generator)
            if self.augment:
                shifts = torch.randint(2 * CROP_MARGIN + 1, (size, 2), generator=generator)
                flips = torch.randint(2, (size, 1), generator=generator)
                moves = torch.cat([shifts, flips], dim=1).to(device)
        order = (order if self.rows is None else self.rows[order]).to(device)
        labels = self.labels[order]

        def fetch(span: slice) -> tuple[Tensor, Tensor]:
            images = self.images.index_select(0, order[span])
            if moves is not None:
                images = crop_and_flip(images, moves[span])
            inputs = images.float().sub_(self.mean).div_(self.deviation)
            # The permutation copies nothing: it yields torch's channels_last layout.
            return inputs.permute(0, 3, 1, 2), labels[span]

        for start in range(skip * batch_size, size, batch_size):
            yield shard.batch(start, min(start + batch_size, size), fetch)


class ImageTask(ArrayTask):
    metric, evaluation_batch = ACCURACY, 500

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        assert isinstance(config.dataset, ImageData)
        self.settings = config.dataset
        if self.settings.val_fraction and "val_labels" in self.source.arrays:
            raise InputError(
                "These images have a validation split, which dataset.val_fraction would replace. "
                "Remove that key, or that split."
            )
        _, height, width, channels = self.source.arrays["train_images"].shape
        self.input_shape = channels, height, width

    def make_splits(self) -> dict[str, ImageSplit]:
        arrays, settings = self.source.arrays, self.settings

        def subset(split: str, rows: NDArray) -> tuple[NDArray, NDArray]:
            images, labels = arrays[f"{split}_images"], arrays[f"{split}_labels"]
            if len(rows) == len(labels):
                return images, labels  # no copy
            return images[np.sort(rows)], labels[np.sort(rows)]

        train_rows = _fixed_sample(len(arrays["train_labels"]), settings.limit_train)
        held_out = validation_rows(len(train_rows), settings.val_fraction)
        parts = {"train": subset("train", train_rows[held_out:])}
        if held_out:
            parts["val"] = subset("train", train_rows[:held_out])
        elif "val_labels" in arrays:
            parts["val"] = arrays["val_images"], arrays["val_labels"]
        test_rows = _fixed_sample(len(arrays["test_labels"]), settings.limit_test)
        parts["test"] = subset("test", test_rows)

        mean, deviation = (
            torch.tensor(values, dtype=torch.float32, device=self.device)
            for values in _pixel_statistics(parts["train"][0], settings)
        )
        return {
            name: ImageSplit(
                torch.from_numpy(images).to(self.device),
                torch.from_numpy(labels).to(self.device),
                mean,
                deviation,
                settings.augment,
            )
            for name, (images, labels) in parts.items()
        }

    def measure(self, model: Model, data: Any, carried: None) -> tuple[Sums, None]:
        images, labels = data
        # With channels last a user's `view` could fail, and mps gets BatchNorm's gradients wrong.
        if isinstance(self.config.model, CustomModel) or images.is_mps:
            images = images.clone(memory_format=torch.contiguous_format)
        return classification_sums(self.checked(model(images), len(labels)), labels), None

    def for_raw_inputs(self, model: nn.Module) -> nn.Module:
        train = self.splits["train"]
        assert isinstance(train, ImageSplit)
        # scikit-learn gives its digits as floats from 0 to 16, which is how we store them.
        float_scale = 1 if self.config.dataset.name == "digits" else 255
        return nn.Sequential(Normalise(train.mean, train.deviation, float_scale), model)


class Normalise(nn.Module):
    """This layer standardises [example, channel, row, column] uint8 or `ToTensor` pixels."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: Tensor, deviation: Tensor, float_scale: int) -> None:
        super().__init__()
        self.register_buffer("mean", mean[:, None, None])
        self.register_buffer("deviation", deviation[:, None, None])
        self.float_scale = float_scale

    def forward(self, images: Tensor) -> Tensor:
        pixels = images.float() * (self.float_scale if images.is_floating_point() else 1)
        return ((pixels - self.mean) / self.deviation).contiguous()


def crop_and_flip(images: Tensor, moves: Tensor) -> Tensor:
    """Pad with black, crop and mirror in one gather. A row of `moves` is (top, left, mirror)."""
    count, height, width, _ = images.shape
    padded = functional.pad(images, (0, 0, *[CROP_MARGIN] * 4))
    top, left, mirror = moves[:, :, None].unbind(1)
    rows = top + torch.arange(height, device=images.device)
    columns = left + torch.arange(width, device=images.device)
    columns = torch.where(mirror.bool(), columns.flip(1), columns)
    examples = torch.arange(count, device=images.device)
    return padded[examples[:, None, None], rows[:, :, None], columns[:, None, :]]


def _fixed_sample(size: int, limit: int | None) -> NDArray:
    """Sample the same rows for every seed. RandomState is stable across NumPy versions."""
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
