"""Find the inputs and labels of each split among the arrays of a user's .npz file."""

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bsbench.data.text_splits import SPLIT_WORDS
from bsbench.data.user_files import reading_as, some_of
from bsbench.errors import InputError

MAX_BYTES = 16 << 30  # once unpacked
ROLES = {
    "inputs": re.compile("xs?|(feature|image|img|input|embedding)s?|data|arr0"),
    "labels": re.compile("ys?|(label|target)s?|class(es)?|arr1"),
}


class Examples(NamedTuple):
    inputs: NDArray
    labels: NDArray  # one per example
    label_name: str


def read_npz(path: Path) -> tuple[dict[str, Examples], list[str]]:
    """Return each split's examples, and remarks. A validation split stands in for a test split."""
    with path.open("rb") as file, reading_as("NumPy arrays", path):
        with zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise InputError(f"{path} unpacks to over the limit of {MAX_BYTES >> 30} GB.")
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            names = _names_by_split(path, arrays.files)
            splits = {split: _examples(path, arrays, *pair) for split, pair in names.items()}
            unused = [name for name in arrays.files if not any(name in p for p in names.values())]
    remarks = [f"Arrays left out: {some_of(unused)}."] if unused else []
    if len({examples.inputs.shape[1:] for examples in splits.values()}) > 1:
        raise InputError(f"{path} has examples of different shapes in its splits.")
    if len({examples.labels.dtype.kind == "U" for examples in splits.values()}) > 1:
        raise InputError(f"{path} has names as labels in one split, and numbers in another.")
    if "val" in splits and "test" not in splits:
        splits["test"] = splits.pop("val")
        remarks.append("The validation arrays are the test split.")
    return splits, remarks


def _names_by_split(path: Path, names: list[str]) -> dict[str, tuple[str, str]]:
    found: dict[str, dict[str, list[str]]] = {"train": {role: [] for role in ROLES}}
    for name in names:
        words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]
        split = next((split for split, own in SPLIT_WORDS.items() if own & set(words)), "train")
        rest = "".join(word for word in words if word not in SPLIT_WORDS[split])
        for role, pattern in ROLES.items():
            if pattern.fullmatch(rest):
                found.setdefault(split, {role: [] for role in ROLES})[role].append(name)
    # Test inputs without labels, as competitions give them, cannot be scored.
    found = {split: roles for split, roles in found.items() if split == "train" or roles["labels"]}
    if any(len(names) != 1 for roles in found.values() for names in roles.values()):
        raise InputError(
            f"{path} has the arrays {some_of(names) or 'none'}. It needs x and y, or x_train, "
            "y_train, x_test and y_test."
        )
    return {s: (found[s]["inputs"][0], found[s]["labels"][0]) for s in SPLIT_WORDS if s in found}


def _examples(path: Path, arrays: Mapping[str, NDArray], x: str, y: str) -> Examples:
    inputs, labels = np.atleast_1d(arrays[x], arrays[y])
    if inputs.dtype.kind not in "biuf" or labels.dtype.kind not in "biufUS" or not inputs.size:
        raise InputError(f"{path} needs numbers in {x}, and numbers or names in {y}.")
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels, y = labels.argmax(1), f"{y} as a class"
    if labels.shape != inputs.shape[:1]:
        raise InputError(
            f"{path} needs one label for each example, but {x} has the shape {inputs.shape} and "
            f"{y} has {labels.shape}."
        )
    if labels.dtype.kind == "f" and not np.isfinite(labels).all():
        raise InputError(f"{path} has labels in {y} that are missing or infinite.")
    return Examples(inputs, np.strings.decode(labels) if labels.dtype.kind == "S" else labels, y)


def numbered_classes(splits: dict[str, Examples]) -> tuple[dict[str, NDArray], list[str]]:
    """Return each split's labels as class numbers, and the classes' names in sorted order."""
    classes = np.unique(np.concatenate([examples.labels for examples in splits.values()]))
    labels = {split: np.searchsorted(classes, each.labels) for split, each in splits.items()}
    return labels, [f"{name:g}" if classes.dtype.kind == "f" else str(name) for name in classes]
