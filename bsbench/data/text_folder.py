"""A user's text: a training, a validation and a test file of words."""

import io
import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bsbench.config.schema import TextFolderData
from bsbench.data.sources import Source
from bsbench.data.user_files import read_text, some_of, visible
from bsbench.errors import InputError

MAX_BYTES = 1 << 30
MAX_WORDS = 1_000_000
FILE_WORDS = {
    "train": {"train", "training"},
    "val": {"valid", "val", "validation", "dev"},
    "test": {"test", "testing"},
}


def read_text_folder(config: TextFolderData) -> Source:
    paths = {split: _find(config.path, split) for split in FILE_WORDS}
    numbers: dict[str, int] = defaultdict(itertools.count().__next__)
    arrays = {"train": np.fromiter(map(numbers.__getitem__, _words(paths["train"])), np.int64)}
    unknown = numbers["<unk>"]
    if len(numbers) > MAX_WORDS:
        raise InputError(
            f"{paths['train']} has over {MAX_WORDS:,} different words. Replace the rare ones."
        )
    for split in "val", "test":
        known = (numbers.get(word, unknown) for word in _words(paths[split]))
        arrays[split] = np.fromiter(known, np.int64)
    for split, tokens in arrays.items():
        if not len(tokens):
            raise InputError(f"{paths[split]} holds no words.")
    sizes = ", ".join(f"{len(arrays[split]):,} in {path.name}" for split, path in paths.items())
    description = (
        f"Read {config.path.name}: {len(numbers):,} different words. Tokens: {sizes}. "
        f"{(arrays['test'] == unknown).mean():.1%} of the test tokens are <unk>."
    )
    return Source(arrays, len(numbers), description)


def _find(folder: Path, split: str) -> Path:
    files = [path for path in visible(folder) if path.is_file()]
    found = [p for p in files if FILE_WORDS[split] & set(re.findall("[a-z]+", p.name.lower()))]
    if len(found) != 1:
        has = some_of([path.name for path in found]) or "none"
        raise InputError(
            f"{folder} needs one {split} file and has {has}. "
            "Name the three train.txt, valid.txt and test.txt."
        )
    return found[0]


def _words(path: Path) -> Iterator[str]:
    for line in io.StringIO(read_text(path, MAX_BYTES), newline=None):
        if words := unicodedata.normalize("NFC", line).split():
            yield from words
            yield "<eos>"
