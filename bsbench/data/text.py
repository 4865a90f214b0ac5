"""Read a user's text, which is plain, JSON Lines, or already an array of tokens."""

import io
import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bsbench.config.schema import OwnTextData
from bsbench.data.json_lines import is_json_lines, texts_of
from bsbench.data.questions import Questions
from bsbench.data.sources import MappedSource, Source
from bsbench.data.text_splits import describe_splits, find_files, with_all_splits
from bsbench.data.token_files import MappedTokens, open_tokens, scan
from bsbench.data.user_files import read_text, suffix_of
from bsbench.errors import InputError
from bsbench.progress import Progress

MAX_BYTES = 1 << 30
MAX_WORDS = 1_000_000
TOKEN_SUFFIXES = (".bin", ".npy")
NOT_TEXT = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".npz", ".pt", ".pkl")


def read_own_text(config: OwnTextData, data_dir: Path) -> Source:
    files = find_files(config.path)
    paths = list(itertools.chain(*files.values()))
    if others := [path for path in paths if suffix_of(path) in NOT_TEXT]:
        raise InputError(
            f"dataset=text cannot read {others[0]}. Save it as plain text, as JSON Lines, or as "
            "tokens in a .npy file."
        )
    kinds = {suffix_of(path) in TOKEN_SUFFIXES: path.name for path in paths}
    if len(kinds) > 1:
        raise InputError(f"{config.path} mixes tokens, {kinds[True]}, and text, {kinds[False]}.")
    return _read_tokens(config, files, data_dir) if True in kinds else _read_words(config, files)


def _read_tokens(config: OwnTextData, files: dict[str, list[Path]], data_dir: Path) -> Source:
    given = {}
    for split, paths in files.items():
        opened = [open_tokens(path, Questions(config)) for path in paths]
        given[split] = MappedTokens(opened, range(sum(file.size for file in opened)))
    parts = with_all_splits(given, files)
    with Progress("checking tokens", sum(map(len, given.values())), unit="token") as progress:
        scans = {
            split: [scan(file, data_dir, progress) for file in tokens.files]
            for split, tokens in given.items()
        }
    highest = max(found.highest for found in itertools.chain(*scans.values()))
    size = config.vocabulary or highest + 1
    if not highest < size <= MAX_WORDS:
        limit = f"dataset.vocabulary={size}" if highest >= size else f"the limit of {MAX_WORDS:,}"
        raise InputError(f"{config.path} has the token {highest:,}, which is beyond {limit}.")
    description = f"Read {config.path.name}: a vocabulary of {size:,}. "
    digests = {split: [found.digest for found in scans[split]] for split in scans}
    return MappedSource(
        {}, size, description + describe_splits(parts, files), tokens=parts, digests=digests
    )


def _read_words(config: OwnTextData, files: dict[str, list[Path]]) -> Source:
    if config.vocabulary:
        raise InputError("dataset.vocabulary is for arrays of tokens, and not for text.")
    remarks = list[str]()

    def tokens_of(paths: list[Path]) -> Iterator[str]:
        for path in paths:
            content, remark = read_text(path, MAX_BYTES, config.encoding)
            remarks.append(remark)
            has_records = config.field is not None or is_json_lines(path, content)
            for text in texts_of(path, content, Questions(config)) if has_records else [content]:
                yield from _tokens(text, config.tokens)

    numbers: dict[str, int] = defaultdict(itertools.count().__next__)
    given = {
        split: np.fromiter(map(numbers.__getitem__, tokens_of(paths)), np.int64)
        for split, paths in files.items()
    }
    parts = with_all_splits(given, files)
    # Words are numbered as they appear, so those of the training split come first.
    words = list(numbers)[: parts["train"].max() + 1]
    is_known = np.arange(len(numbers)) < len(words)
    unit = "word" if config.tokens == "word" else "character"
    if "<unk>" not in words and config.rare_as_unk:
        is_rare = _rarest(parts["train"][: config.limit_train], words)
        is_known[: len(words)] = ~is_rare
        remarks.append(
            f"The training text has no <unk>, so its {is_rare.sum():,} rarest {unit}(s) are read "
            "as <unk>, to stand in for unseen ones."
        )
    words = list(dict.fromkeys([*itertools.compress(words, is_known), "<unk>"]))
    if len(words) > MAX_WORDS:
        raise InputError(
            f"{config.path} has over {MAX_WORDS:,} different words. Replace the rare ones."
        )
    unknown = words.index("<unk>")
    renumbered = np.where(is_known, is_known.cumsum() - 1, unknown)
    arrays = {split: renumbered[tokens] for split, tokens in parts.items()}
    description = (
        f"Read {config.path.name}: {len(words):,} different {unit}s. "
        f"{describe_splits(arrays, files)} "
        f"{(arrays['test'] == unknown).mean():.1%} of the test tokens are <unk>."
    )
    return Source(arrays, len(words), "\n".join([description, *filter(None, remarks)]), words)


def _rarest(tokens: NDArray, words: list[str]) -> NDArray:
    """Return whether each word is seen at most once, and so is to be read as <unk>.

    Together, those words are about as likely as an unseen one (Good and Turing).
    If there are none, the rarest word alone stands in. Otherwise a model would learn that <unk>
    is impossible, and a perplexity would mostly measure how sure of that it had become.
    """
    counts = np.bincount(tokens, minlength=len(words)).astype(float)
    if "<eos>" in words:
        counts[words.index("<eos>")] = np.inf
    is_rare = counts <= 1
    if not (counts == 1).any():
        is_rare[np.where(is_rare, np.inf, counts).argmin()] = True
    return is_rare


def _tokens(text: str, kind: str) -> Iterator[str]:
    for line in io.StringIO(text, newline=None):
        line = unicodedata.normalize("NFC", line)
        if kind == "char":
            yield from line.removesuffix("\n")
            yield "<eos>"
        elif words := line.split():
            yield from words
            yield "<eos>"
