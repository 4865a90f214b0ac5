"""Read a user's text from a training, a validation and a test file."""

import io
import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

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
    remarks = []

    def tokens_of(split: str) -> Iterator[str]:
        text = read_text(paths[split], MAX_BYTES, config.encoding)
        remarks.append(text.remark)
        return _tokens(text.content, config.tokens)

    numbers: dict[str, int] = defaultdict(itertools.count().__next__)
    arrays = {"train": np.fromiter(map(numbers.__getitem__, tokens_of("train")), np.int64)}
    unit = "word" if config.tokens == "word" else "character"
    if "<unk>" not in numbers and config.rare_as_unk and len(arrays["train"]):
        known = len(numbers)
        arrays["train"], words = _rarest_as_unknown(
            arrays["train"], list(numbers), config.limit_train
        )
        numbers = {word: number for number, word in enumerate(words)}
        remarks.append(
            f"{paths['train'].name} has no <unk>, so its {known - len(words) + 1:,} rarest "
            f"{unit}(s) are read as <unk>, to stand in for unseen ones."
        )
    unknown = numbers["<unk>"]
    if len(numbers) > MAX_WORDS:
        raise InputError(
            f"{paths['train']} has over {MAX_WORDS:,} different words. Replace the rare ones."
        )
    for split in "val", "test":
        tokens = (numbers.get(word, unknown) for word in tokens_of(split))
        arrays[split] = np.fromiter(tokens, np.int64)
    for split in arrays:
        if not len(arrays[split]):
            raise InputError(f"{paths[split]} holds no words.")
    sizes = ", ".join(f"{len(arrays[split]):,} in {path.name}" for split, path in paths.items())
    description = (
        f"Read {config.path.name}: {len(numbers):,} different {unit}s. Tokens: {sizes}. "
        f"{(arrays['test'] == unknown).mean():.1%} of the test tokens are <unk>."
    )
    return Source(
        arrays, len(numbers), "\n".join([description, *filter(None, remarks)]), list(numbers)
    )


def _rarest_as_unknown(
    tokens: NDArray, words: list[str], limit: int | None
) -> tuple[NDArray, list[str]]:
    """Replace the words seen once by <unk>, and return the new tokens and vocabulary.

    Together, those words are about as likely as an unseen one (Good and Turing).
    If there are none, the rarest word alone stands in. Otherwise a model would learn that <unk>
    is impossible, and a perplexity would mostly measure how sure of that it had become.
    """
    counts = np.bincount(tokens[:limit], minlength=len(words)).astype(float)
    counts[words.index("<eos>")] = np.inf
    is_rare = counts <= 1
    if not (counts == 1).any():
        is_rare[np.where(is_rare, np.inf, counts).argmin()] = True
    kept = [word for word, rare in zip(words, is_rare, strict=True) if not rare]
    return np.where(is_rare, len(kept), (~is_rare).cumsum() - 1)[tokens], [*kept, "<unk>"]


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


def _tokens(text: str, kind: str) -> Iterator[str]:
    for line in io.StringIO(text, newline=None):
        line = unicodedata.normalize("NFC", line)
        if kind == "char":
            yield from line.removesuffix("\n")
            yield "<eos>"
        elif words := line.split():
            yield from words
            yield "<eos>"
