"""Read a user's images from a folder that has a subfolder for each class."""

import difflib
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from bsbench.config.schema import ImageFolderData
from bsbench.data.image_files import read_images
from bsbench.data.sources import Source
from bsbench.data.user_files import some_of, visible
from bsbench.errors import InputError

MAX_BYTES = 16 << 30  # of resized pixels
TEST_EVERY = 5  # without a test folder, every fifth image of a class is held out
SPLIT_WORDS = {"train": "train(ing)?", "val": "val|valid|validation|dev", "test": "test(ing|s)?"}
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
    if all(map(_split_named, names)):
        raise InputError(f"{config.path}: {' and '.join(names)} need a subfolder for each class.")
    for split, classes in splits.items():
        if unknown := sorted(set(classes) - set(names)):
            raise InputError(f"{config.path}: class {unknown[0]} is in {split} but not in train.")
        if not any(classes.values()):
            raise InputError(f"{config.path} has no {split} images in class subfolders.")
    counts = {split: sum(map(len, classes.values())) for split, classes in splits.items()}
    check_size(sum(counts.values()), config.size)

    files = [
        file for classes in splits.values() for name in names for file in classes.get(name, [])
    ]
    pixels, scaling = read_images(files, config.size)
    arrays, parts = {}, np.split(pixels, np.cumsum(list(counts.values()))[:-1])
    for (split, classes), images in zip(splits.items(), parts, strict=True):
        sizes = [len(classes.get(name, [])) for name in names]
        arrays[f"{split}_images"] = images
        arrays[f"{split}_labels"] = np.repeat(np.arange(len(names)), sizes)
    lines = [
        f"Read {config.path.name}: {', '.join(f'{n:,} {split}' for split, n in counts.items())} "
        f"images{how}, as {config.size}×{config.size} RGB.",
        f"{len(names)} classes: {some_of(names)}.",
        *filter(None, [scaling]),
    ]
    if others:
        lines.append(f"Left out: {some_of([p.relative_to(config.path) for p in others], 5)}.")
    return Source(arrays, len(names), "\n".join(lines), names)


def check_size(count: int, size: int) -> None:
    if count * size**2 * 3 > MAX_BYTES:
        raise InputError(
            f"{count:,} images at dataset.size={size} are over the limit of "
            f"{MAX_BYTES >> 30} GB; data is held in memory. Lower dataset.size."
        )


def _splits(root: Path, others: list[Path]) -> tuple[dict[str, Classes], str]:
    """Return each split's files by class, and a remark. Unused paths are added to `others`."""
    root, remarks = _unwrapped(root), list[str]()
    if not (folders := _split_folders(root)):
        return _with_test_split({"train": _classes(root, others)}, [])
    others += [path for path in visible(root) if path not in folders.values()]
    splits = {"train": _classes(_unwrapped(folders.pop("train")), others)}
    for split, folder in folders.items():
        strays: list[Path] = []
        classes = _classes(folder, strays)
        if len(classes) == 1 and not difflib.get_close_matches(min(classes), splits["train"]):
            classes = _classes(_unwrapped(folder), strays := [])  # test/images/, or test/test/
            classes = classes if classes.keys() & splits["train"].keys() else {}
        if classes:
            splits[split], others[:] = classes, others + strays
        else:
            remarks.append(f"{folder.name}/ has no labels")
    return _with_test_split(splits, remarks)


def _split_folders(root: Path) -> dict[str, Path]:
    """Return each split's folder, or nothing if the folders are classes (even one named train)."""
    named = {path: _split_named(path.name) for path in visible(root) if path.is_dir()}
    with_classes = [p for p in named if named[p] and any(inner.is_dir() for inner in visible(p))]
    if not with_classes:
        return {}
    folders: dict[str, Path] = {}
    for split in SPLIT_WORDS:
        found = [path for path in named if named[path] == split]
        if len(found) > 1:
            raise InputError(
                f"{root} has two {split} folders, {found[0].name} and {found[1].name}."
            )
        if found:
            folders[split] = found[0]
    if "train" not in folders:
        raise InputError(f"{root} has {with_classes[0].name}/. Name its training folder train.")
    return folders


def _split_named(name: str) -> str | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    for split, word in SPLIT_WORDS.items():
        if re.search(rf"(?<![a-z])({word})(set|data|images)?(?![a-z])", words):
            return split
    return None


def _unwrapped(folder: Path) -> Path:
    """Descend through lone wrapper folders, which unpacking an archive often leaves."""
    inner = [path for path in visible(folder) if path.is_dir()]
    is_wrapper = len(inner) == 1 and any(path.is_dir() for path in visible(inner[0]))
    return _unwrapped(inner[0]) if is_wrapper else folder


def _with_test_split(
    splits: dict[str, Classes], remarks: list[str]
) -> tuple[dict[str, Classes], str]:
    if "test" not in splits and "val" in splits:
        splits["test"] = splits.pop("val")
        remarks.append("the validation folder is the test set")
    elif "test" not in splits:
        splits = _fixed_split(splits["train"])
        remarks.append("a fixed 80/20 split")
    return splits, f" ({'; '.join(remarks)})" if remarks else ""


def _fixed_split(classes: Classes) -> dict[str, Classes]:
    train, test = {}, {}
    for name, files in classes.items():
        shuffled = [files[index] for index in np.random.RandomState(0).permutation(len(files))]
        test[name] = shuffled[1::TEST_EVERY]
        train[name] = sorted(set(files) - set(test[name]))
    return {"train": train, "test": test}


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
