"""A user's images, in a subfolder per class."""

import unicodedata
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from bsbench.config.schema import ImageFolderData
from bsbench.data.sources import Source
from bsbench.data.user_files import some_of, visible
from bsbench.errors import InputError
from bsbench.progress import Progress

MAX_BYTES = 16 << 30  # of resized pixels
TEST_EVERY = 5  # without a test folder, every fifth image of a class is held out
SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
# Pillow cannot open these, and a photo must not be passed over like a stray README.
UNSUPPORTED_IMAGES = (".heic", ".heif", ".jxl", ".svg", ".dcm")

Classes = dict[str, list[Path]]


def read_image_folder(config: ImageFolderData) -> Source:
    others: list[Path] = []
    splits, how = _splits(config.path, others)
    names = sorted(splits["train"])
    if len(names) < 2:
        raise InputError(
            f"{config.path} needs a subfolder of images for each of two or more classes."
        )
    for split, classes in splits.items():
        if strangers := sorted(set(classes) - set(names)):
            raise InputError(f"{config.path}: class {strangers[0]} is in {split} but not in train.")
        if not any(classes.values()):
            raise InputError(f"{config.path} has no {split} images in class subfolders.")
    counts = {split: sum(map(len, classes.values())) for split, classes in splits.items()}
    if (total := sum(counts.values())) * config.size**2 * 3 > MAX_BYTES:
        raise InputError(
            f"{total:,} images at dataset.size={config.size} are over the limit of "
            f"{MAX_BYTES >> 30} GB; data is held in memory. Lower dataset.size."
        )

    arrays = {}
    with Progress("reading images", total, unit="image") as progress:
        for split, classes in splits.items():
            files = [file for name in names for file in classes.get(name, [])]
            arrays[f"{split}_images"] = _pixels(files, config.size, progress)
            sizes = [len(classes.get(name, [])) for name in names]
            arrays[f"{split}_labels"] = np.repeat(np.arange(len(names)), sizes)
    lines = [
        f"Read {config.path.name}: {', '.join(f'{n:,} {split}' for split, n in counts.items())} "
        f"images{how}, as {config.size}×{config.size} RGB.",
        f"{len(names)} classes: {some_of(names)}.",
    ]
    if others:
        lines.append(f"Left out: {some_of([p.relative_to(config.path) for p in others], 5)}.")
    return Source(arrays, len(names), "\n".join(lines), names)


def _splits(root: Path, others: list[Path]) -> tuple[dict[str, Classes], str]:
    folders = {SPLITS.get(path.name.lower()): path for path in visible(root) if path.is_dir()}
    if "train" not in folders:
        splits = {"train": _classes(root, others)}
    else:
        splits = {s: _classes(folders[s], others) for s in ("train", "val", "test") if s in folders}
        others += [path for path in visible(root) if path not in map(folders.get, splits)]
    if "test" in splits:
        return splits, ""
    if "val" in splits:
        return {
            "train": splits["train"],
            "test": splits["val"],
        }, " (the validation folder is the test set)"
    train, test = {}, {}
    for name, files in splits["train"].items():
        shuffled = [files[place] for place in np.random.RandomState(0).permutation(len(files))]
        test[name] = shuffled[1::TEST_EVERY]
        train[name] = sorted(set(files) - set(test[name]))
    return {"train": train, "test": test}, " (a fixed 80/20 split)"


def _classes(folder: Path, others: list[Path]) -> Classes:
    readable = {
        suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN
    }
    suffixes = readable.union(UNSUPPORTED_IMAGES)
    classes = {}
    for entry in visible(folder):
        files = list(_files(entry)) if entry.is_dir() else []
        if images := [file for file in files if file.suffix.lower() in suffixes]:
            classes[unicodedata.normalize("NFC", entry.name)] = images
        others += sorted(set(files) - set(images)) if images else [entry]
    return classes


def _files(folder: Path) -> Iterator[Path]:
    for entry in visible(folder):
        yield from _files(entry) if entry.is_dir() else [entry]


def _pixels(files: list[Path], size: int, progress: Progress) -> NDArray:
    pixels = np.empty((len(files), size, size, 3), np.uint8)
    with ThreadPoolExecutor(4) as pool:
        for start in range(0, len(files), 64):  # few at a time, so that an error ends it at once
            some = list(pool.map(lambda file: _read_image(file, size), files[start : start + 64]))
            pixels[start : start + 64] = some
            progress.advance(len(some))
    return pixels


def _read_image(path: Path, size: int) -> NDArray:
    try:
        with Image.open(path) as file:
            file.draft("RGB", (2 * size, 2 * size))  # a JPEG can skip most of its decoding
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
                image = Image.fromarray((np.asarray(image) // 257).clip(0, 255).astype(np.uint8))
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            return np.asarray(ImageOps.fit(image.convert("RGB"), (size, size)))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"Cannot read the image {path} ({error}). Remove or replace it."
        ) from error
