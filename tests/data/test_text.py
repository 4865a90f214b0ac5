"""Text and tokens, in the files that language models are trained from."""

import gzip
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_same_run, config_of, plain_batches, runs_in, task_of

from bsbench import caches
from bsbench.data import token_files
from bsbench.data.catalog import source_for
from bsbench.data.token_files import MappedTokens, TokenFile
from bsbench.errors import InputError
from bsbench.tasks.base import Shard
from bsbench.tasks.text import TextSplit
from bsbench.tasks.windows import WindowSplit

GPT = "model=transformer model.width=8 model.layers=1 dataset.window=4"
LINES = [f"w{n % 7} café w{n % 3}" for n in range(100)]
TOKENS = np.random.default_rng(0).integers(300, size=400)


def read(path, settings=""):
    caches.clear()
    return source_for(config_of(f"dataset=text dataset.path={path} {settings}"))


def write(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else bytes(content))


def words(source, split):
    return [source.names[number] for number in source.arrays[split]]


def records(key="text"):
    return "".join(json.dumps({"id": str(n), key: line}) + "\n" for n, line in enumerate(LINES))


def with_header(tokens, magic=20240520, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, 1, len(tokens)
    return header.tobytes() + tokens.astype(dtype).tobytes()


def test_the_end_of_one_file_is_held_out_and_adds_no_words():
    lines = [*LINES[:-1], "late late late"]
    write("a.txt", "\n".join(lines))
    source, whole = read("a.txt", "dataset.rare_as_unk=false"), " <eos> ".join(lines).split()
    assert (words(source, "train"), words(source, "val")) == (whole[:360], whole[360:380])
    assert words(source, "test") == [*whole[380:396], "<unk>", "<unk>", "<unk>", "<eos>"]


def test_a_file_of_one_line():
    write("a.txt", " ".join(LINES))
    assert len(read("a.txt").arrays["train"]) == 301 - 30


@pytest.mark.parametrize("name", ["val.txt", "test.txt"])
def test_a_second_file_is_the_test_split_and_tuning_has_the_end_of_the_first(name):
    write("c/train.txt", "\n".join(LINES))
    write(f"c/{name}", "w1 w2")
    source = read("c")
    assert words(source, "test") == ["w1", "w2", "<eos>"]
    assert [len(source.arrays[split]) for split in ("train", "val")] == [380, 20]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.jsonl", records()),
        ("a.txt", records()),
        ("a.JSONL", records().replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a.jsonl.gz", gzip.compress(records().encode())),
    ],
    ids=range(4),
)
def test_json_lines_give_their_text(name, content):
    write("plain.txt", "\n".join(LINES))
    write(name, content)
    assert read(name).fingerprint == read("plain.txt").fingerprint


def test_another_key_is_asked_for_with_a_line_that_works():
    write("plain.txt", "\n".join(LINES))
    write("a.jsonl", records("the $(body)"))
    with pytest.raises(InputError, match="no text under the key text") as caught:
        read("a.jsonl")
    line = str(caught.value).rpartition(" Add: ")[2]
    assert len(shlex.split(line)) == 1
    assert read("a.jsonl", line).fingerprint == read("plain.txt").fingerprint


def test_every_kind_of_token_file_gives_the_same_tokens():
    write("plain.bin", TOKENS.astype("<u2"))
    write("header.bin", with_header(TOKENS))
    write("llama.bin", with_header(TOKENS, 20240801, "<u4"))
    np.save("flat.npy", TOKENS)
    np.save("rows.npy", TOKENS.astype(">i4").reshape(-1, 8))
    sources = [read(path) for path in sorted(Path().glob("*.[bn]*"))]
    for source in sources:
        parts = [tokens.take(np.arange(len(tokens))) for tokens in source.tokens.values()]
        assert list(map(len, parts)) == [360, 20, 20]
        assert np.array_equal(np.concatenate(parts), TOKENS) and source.classes == TOKENS.max() + 1
    assert [source.fingerprint for source in sources] == [sources[0].fingerprint] * 5
    assert read("flat.npy", "dataset.vocabulary=512").classes == 512


@pytest.mark.parametrize("width", [4, 8])
def test_wider_tokens_are_not_read_in_halves(width):
    np.save("a.npy", TOKENS * 400)
    write("a.bin", (TOKENS * 400).astype(f"<i{width}"))
    with pytest.raises(InputError, match=f"Add: dataset.token_bytes={width}"):
        read("a.bin")
    assert read("a.bin", f"dataset.token_bytes={width}").fingerprint == read("a.npy").fingerprint


@pytest.mark.parametrize("split", [TextSplit, WindowSplit])
@pytest.mark.parametrize("seed", [None, 1])
def test_shards_give_the_batches_of_tokens_in_memory(split, seed):
    for number, part in zip([2, 9, 10], np.split(TOKENS, [101, 250]), strict=True):
        write(f"c/web_train_{number}.bin", with_header(part))
    write("c/web_val_0.bin", with_header(TOKENS[:9]))
    mapped, held = read("c").tokens["train"], torch.tensor(TOKENS[:380])
    for pair in zip(split(mapped, 7).carve(50), split(held, 7).carve(50), strict=True):
        torch.testing.assert_close(*(plain_batches(each, 3, seed) for each in pair))


def test_ten_billion_tokens_are_drawn_from_without_being_listed():
    (TOKENS.repeat(2500) + 1).astype("<u2").tofile("a.bin")
    tokens = MappedTokens(
        [TokenFile(Path("a.bin"), np.dtype("<u2"), 0, 10**6)] * 10**4, range(10**10)
    )
    for split in WindowSplit(tokens, 4), TextSplit(tokens, 4):
        [((inputs, targets), _)] = next(split.batches(8, Shard(), seed=0, skip=5000)).pieces
        assert inputs.min() > 0 and len(targets) == 32


def test_a_large_file_is_scanned_once_until_it_changes(monkeypatch):
    monkeypatch.setattr(token_files, "WORTH_REMEMBERING", 100)
    monkeypatch.setattr(token_files, "SCAN_TOKENS", 64)
    write("a.bin", TOKENS.astype("<u2"))
    first = read("a.bin")
    with monkeypatch.context() as patch:
        patch.delattr(token_files, "_scan")
        assert read("a.bin").fingerprint == first.fingerprint
    write("a.bin", np.where(np.arange(400) == 217, 999, TOKENS).astype("<u2"))
    assert read("a.bin").classes == 1000 and read("a.bin").fingerprint != first.fingerprint


def test_evaluation_is_bounded_unless_more_is_asked_for(monkeypatch):
    monkeypatch.setattr("bsbench.tasks.text.MAPPED_TOKENS_SCORED", 10)
    np.save("a.npy", TOKENS)
    usual, whole = (
        task_of(f"dataset=text dataset.path=a.npy dataset.limit_test={n}") for n in ("null", 99)
    )
    assert (usual.splits["test"].size, whole.splits["test"].size) == (9, 19)
    assert "first 10 tokens" in usual.describe()[0] and "first" not in whole.describe()[0]


@pytest.mark.parametrize(
    "files, settings, message",
    [
        ({"a.txt": "a b c"}, "", "too short"),
        ({"a.csv": "text\nab"}, "", "cannot read"),
        ({"a.jsonl": records() + '{"text": "cut'}, "", "line 101"),
        ({"a.jsonl": records() + '{"text": null}'}, "", "line 101.*no text"),
        ({"a.bin": b"plain bytes" * 500}, "", "Add: dataset.token_bytes=1"),
        ({"a.bin": b""}, "", "holds no"),
        ({"a.bin": b"abc"}, "", "whole tokens"),
        ({"a.bin": with_header(TOKENS)[:-2]}, "", "400 tokens that its header"),
        ({"a.bin": b"PK\3\4" * 99}, "", "not a plain array"),
        ({"a.bin": TOKENS.astype("<u2")}, "dataset.vocabulary=99", "beyond dataset.vocabulary"),
        ({"c/a.txt": "a"}, "", "no file with train"),
        ({"c/train.txt": "a", "c/char.train.txt": "a"}, "", "several train files"),
        ({"c/train.bin": "ab", "c/val.txt": "a"}, "", "mixes tokens"),
    ],
    ids=range(13),
)
def test_bad_input(files, settings, message):
    for name, content in files.items():
        write(name, content)
    with pytest.raises(InputError, match=message):
        read(name.partition("/")[0], settings)


@pytest.mark.parametrize(
    "array, message",
    [(TOKENS / 2, "whole numbers"), (-TOKENS, "below 0"), (TOKENS.astype(object), "Cannot read")],
    ids=range(3),
)
def test_an_array_that_is_not_tokens(array, message):
    np.save("a.npy", array)
    with pytest.raises(InputError, match=message):
        read("a.npy")


def test_mapped_tokens_are_learnt_and_resume(bench, cut):
    write("a.bin", (np.arange(999) % 50).astype("<u2"))
    line = (
        f"dataset=text dataset.path=a.bin {GPT} optimizer=adam optimizer.lr=0.05 trainer.steps=40"
    )
    whole = bench.train(line)
    assert whole.summary["test_perplexity"] < 3
    cut(line, 7, "cut", every_step=True)
    assert_same_run(bench.train(line, "cut"), whole)


def test_a_comparison_tunes_without_the_validation_file(bench):
    write("c/train.bin", TOKENS.astype("<u2"))
    write("c/val.bin", TOKENS[:33].astype("<u2"))
    line = "optimizer=sgd,adam compare.trials=0 compare.seeds=1 trainer.steps=2"
    assert (
        bench(f"compare dataset=text dataset.path=c {GPT} {line} hydra/launcher=basic").status == 0
    )
    assert {(run.summary["val_rows"], run.summary["test_rows"]) for run in runs_in()} == {(20, 33)}
