"""Read a user's .npz file as a table of features, or as images."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from bsbench.config.schema import CsvData, ImageFolderData, TableData
from bsbench.data.image_files import Range, shared_scale
from bsbench.data.image_folder import TEST_EVERY, check_size
from bsbench.data.npz_files import Examples, numbered_classes, read_npz
from bsbench.data.questions import Questions
from bsbench.data.sources import Source, describe_target
from bsbench.errors import InputError
lazy from bsbench.data.csv_table import MAX_ENCODED_CELLS
lazy from bsbench.data.table_target import holds_values, most_classes

MAX_CHANNELS = 4


def read_npz_features(config: CsvData) -> Source:
    usable = {*TableData.model_fields, "name", "path", "regression"}
    if unusable := sorted(config.model_dump(exclude_defaults=True).keys() - usable):
        raise InputError(f"dataset.{unusable[0]} is for files with columns, and not for .npz.")
    splits, remarks = read_npz(config.path)
    train, questions = splits["train"], Questions(config)
    if train.inputs.ndim > 2:
        raise InputError(f"{config.path} holds images, and not rows. Use dataset=image_folder.")
    if sum(examples.inputs.size for examples in splits.values()) > MAX_ENCODED_CELLS:
        raise InputError(f"{config.path} is over the limit of {MAX_ENCODED_CELLS:,} cells.")
    regression, is_text = config.regression, train.labels.dtype.kind == "U"
    if regression and is_text:
        raise InputError(
            f"{config.path} has names as labels, and dataset.regression needs numbers."
        )
    if regression is None and not is_text:
        regression = holds_values(train.label_name, train.labels.astype(float), questions, True)
        questions.check()
    labels, classes = {split: each.labels for split, each in splits.items()}, list[str]()
    if regression:
        labels = {split: values.astype(float) for split, values in labels.items()}
    else:
        labels, classes = _classes(config.path, splits)

    arrays: dict[str, NDArray] = {"is_numeric": np.full(width := train.inputs[0].size, True)}
    for split, examples in splits.items():
        features = examples.inputs.reshape(len(examples.inputs), -1).astype(float, order="C")
        if np.isinf(features).any():
            raise InputError(f"{config.path} has infinite features. NaN marks a missing one.")
        prefix = "" if split == "train" else f"{split}_"
        arrays |= {f"{prefix}features": features, f"{prefix}labels": labels[split]}
    if "test" in splits:
        remarks.append(
            "Folds are drawn from the training rows. dataset.folds=null scores the test rows."
        )
    lines = [
        f"Read {config.path.name}: {_sizes(labels)} rows of {width:,} features.",
        f"Target: {train.label_name}. {describe_target(labels['train'], classes)}",
    ]
    return Source(arrays, len(classes), "\n".join(lines + remarks), classes)


def read_npz_images(config: ImageFolderData) -> Source:
    splits, remarks = read_npz(config.path)
    if splits["train"].inputs.ndim < 3:
        raise InputError(f"{config.path} holds rows, and not images. Use dataset=csv.")
    if any(each.labels.dtype.kind == "f" and (each.labels % 1).any() for each in splits.values()):
        raise InputError(f"{config.path} has fractions as labels, and images need classes.")
    labels, classes = _classes(config.path, splits)
    check_size(sum(map(len, labels.values())), config.size)
    images = {split: _channels_last(config.path, each.inputs) for split, each in splits.items()}
    if any(pixels.dtype != np.uint8 for pixels in images.values()):
        scale = _scale(config.path, list(images.values()))
        images = {split: _as_bytes(pixels, scale) for split, pixels in images.items()}
        remarks.append(f"{scale.low:g} is black and {scale.high:g} white.")
    if "test" not in splits:
        # Shuffled within each class, so that every class gives its share.
        order = np.lexsort((np.random.RandomState(0).random(len(labels["train"])), labels["train"]))
        is_test = np.isin(np.arange(len(order)), order[1::TEST_EVERY])
        for parts in images, labels:
            parts["train"], parts["test"] = parts["train"][~is_test], parts["train"][is_test]
        remarks.append("A fixed fifth is the test split.")

    arrays = {f"{split}_images": _fitted(pixels, config.size) for split, pixels in images.items()}
    arrays |= {f"{split}_labels": numbers for split, numbers in labels.items()}
    _, height, width, channels = images["train"].shape
    lines = [
        f"Read {config.path.name}: {_sizes(labels)} images of {height}×{width} with {channels} "
        f"channel(s), as {config.size}×{config.size}.",
        describe_target(labels["train"], classes),
    ]
    return Source(arrays, len(classes), "\n".join(lines + remarks), classes)


def _classes(path: Path, splits: dict[str, Examples]) -> tuple[dict[str, NDArray], list[str]]:
    labels, classes = numbered_classes(splits)
    rows = sum(map(len, labels.values()))
    if not 2 <= len(classes) <= most_classes(rows):
        raise InputError(f"{path} has {len(classes):,} class(es) for its {rows:,} examples.")
    return labels, classes


def _sizes(labels: dict[str, NDArray]) -> str:
    return ", ".join(f"{len(numbers):,} {split}" for split, numbers in labels.items())


def _channels_last(path: Path, images: NDArray) -> NDArray:
    if images.ndim == 3:
        return images[..., None]
    if images.ndim == 4 and images.shape[3] <= MAX_CHANNELS:
        return images
    if images.ndim == 4 and images.shape[1] <= MAX_CHANNELS:
        return images.transpose(0, 2, 3, 1)
    raise InputError(
        f"{path} has inputs of the shape {images.shape}. Images need rows and columns, with up "
        f"to {MAX_CHANNELS} channels before or after them."
    )


def _scale(path: Path, splits: list[NDArray]) -> Range:
    ranges = [
        Range(float(each.min()), float(each.max()), each.dtype.kind == "f") for each in splits
    ]
    if not np.isfinite(ranges).all():
        raise InputError(f"{path} has pixels that are not finite.")
    if len({shared_scale([each]).high <= 1 for each in ranges}) > 1:
        raise InputError(f"{path} has pixels on different scales in its splits. Save them alike.")
    return shared_scale(ranges)


def _as_bytes(images: NDArray, scale: Range) -> NDArray:
    levels = np.empty(images.shape, np.uint8)
    for index, image in enumerate(images):  # one by one, since floats take eight times the memory
        levels[index] = ((image.astype(float) - scale.low) * 255 / (scale.high - scale.low)).round()
    return levels


def _fitted(images: NDArray, size: int) -> NDArray:
    """Scale and centre-crop every channel of [example, row, column, channel] images."""
    if images.shape[1:3] == (size, size):
        return np.require(images, requirements=["C", "W"])
    fitted = np.empty((len(images), size, size, images.shape[3]), np.uint8)
    for index, channel in np.ndindex(len(images), images.shape[3]):
        plane = Image.fromarray(images[index, :, :, channel])
        fitted[index, :, :, channel] = np.asarray(ImageOps.fit(plane, (size, size)))
    return fitted
