"""Find which of a user's text or token files is which split, and hold out any that they lack."""

import re
from collections.abc import Sized
from pathlib import Path
from typing import Protocol, Self

from bsbench.data.user_files import some_of, visible
from bsbench.errors import InputError

SPLIT_WORDS = {
    "train": {"train", "training"},
    "val": {"valid", "val", "validation", "dev"},
    "test": {"test", "testing"},
}
HELD_OUT_SHARE, MOST_HELD_OUT = 0.05, 1_000_000  # tokens, for each split that has no file


class Tokens(Sized, Protocol):
    def __getitem__(self, part: slice, /) -> Self: ...


def find_files(path: Path) -> dict[str, list[Path]]:
    """Return each split's files. Without a test file, the validation file is the test split."""
    if not path.is_dir():
        return {"train": [path]}
    files = [file for file in visible(path) if file.is_file()]
    splits: dict[str, list[Path]] = {}
    for split, words in SPLIT_WORDS.items():
        found = [file for file in files if words & set(re.findall("[a-z]+", file.name.lower()))]
        if len({re.sub(r"\d+", "0", file.name) for file in found}) > 1:
            raise InputError(
                f"{path} has several {split} files: {some_of([file.name for file in found])}. "
                "Keep one, or shards whose names differ only in their numbers."
            )
        if found:
            splits[split] = sorted(found, key=lambda f: [*map(int, re.findall(r"\d+", f.name))])
    if "train" not in splits:
        raise InputError(
            f"{path} has no file with train in its name. Rename one, or name it as dataset.path."
        )
    named = [file for found in splits.values() for file in found]
    if twice := [file for file in named if named.count(file) > 1]:
        raise InputError(f"{twice[0]} is named like two splits. Name it after one.")
    if "val" in splits and "test" not in splits:
        splits["test"] = splits.pop("val")
    return splits


def with_all_splits[T: Tokens](parts: dict[str, T], files: dict[str, list[Path]]) -> dict[str, T]:
    """Cut each split that has no file from the end of the training tokens."""
    count = min(int(HELD_OUT_SHARE * len(parts["train"])), MOST_HELD_OUT)
    parts = dict(parts)
    for split, tokens in parts.items():
        if len(tokens) < 2:
            raise InputError(f"{files[split][0]} holds no text or tokens to predict.")
    for split in "test", "val":
        if split not in parts:
            if count < 2:
                raise InputError(f"{files['train'][0]} is too short to hold out a {split} split.")
            parts["train"], parts[split] = parts["train"][:-count], parts["train"][-count:]
    return {split: parts[split] for split in SPLIT_WORDS}


def describe_splits[T: Tokens](parts: dict[str, T], files: dict[str, list[Path]]) -> str:
    origins = {split: some_of([file.name for file in found], 1) for split, found in files.items()}
    sizes = [
        f"{len(tokens):,} {split} ({origins.get(split, 'from the end of the training text')})"
        for split, tokens in parts.items()
    ]
    return f"Tokens: {', '.join(sizes)}."
