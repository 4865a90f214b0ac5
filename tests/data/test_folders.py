"""A user's images and text."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import IMAGES, config_of, dark_and_light, runs_in, save_image

from bsbench.data.catalog import source_for

TEXT = "dataset=text dataset.path=words"


def test_flat_folder_is_split_and_learnt(bench):
    dark_and_light()
    for stray in ".DS_Store", "dark/._0.png", "dark/Thumbs.db", "README.txt":
        Path("pics", stray).write_text("not an image")
    summary = bench.train(f"{IMAGES} optimizer=adam trainer.epochs=5").summary
    assert (summary["model"], summary["train_rows"], summary["test_rows"]) == ("cnn", 16, 4)
    assert summary["test_accuracy"] == 1


def test_given_splits_and_image_modes():
    dark_and_light("train/", 1)
    dark_and_light("val/", 2)
    save_image("test/light/a.png", Image.new("RGBA", (5, 5), (0, 0, 0, 0)))
    save_image("test/light/b.png", Image.fromarray(np.full((5, 5), 257 * 100, np.uint16)))
    save_image("test/light/c.gif", Image.new("RGB", (5, 5), (255, 0, 0)))
    arrays = source_for(config_of(IMAGES)).arrays
    assert arrays["test_images"][:, 9, 9].tolist() == [[255] * 3, [100] * 3, [255, 0, 0]]
    assert (arrays["test_labels"].tolist(), arrays["val_labels"].tolist()) == (
        [1] * 3,
        [0, 0, 1, 1],
    )


@pytest.mark.parametrize(
    "kind, dark, light, expected",
    [
        (np.float32, 0.2, 0.8, [51, 204]),
        (np.float32, -3, 5, [0, 255]),
        (np.float32, 0.001, 0.002, [0, 255]),
        (np.uint16, 819, 3276, [51, 204]),  # 12 bits
        (np.int32, 10**6, 10**9, [0, 255]),
    ],
)
def test_deep_images_share_one_scale(kind, dark, light, expected):
    for n in range(2):
        for name, value in ("dark", dark), ("light", light):
            save_image(f"{name}/{n}.tif", Image.fromarray(np.full((5, 5), value, kind)))
    source = source_for(config_of(IMAGES))
    assert source.arrays["train_images"][:, 3, 3, 0].tolist() == expected
    assert "is black" in source.description


def test_deep_images_that_have_no_scale_are_refused(bench):
    dark_and_light(count=2)
    save_image("dark/a.tif", Image.fromarray(np.full((5, 5), np.nan, np.float32)))
    assert "not finite" in bench.refusal(f"train {IMAGES}")
    save_image("dark/a.tif", Image.fromarray(np.ones((5, 5), np.float32)))
    save_image("dark/b.tif", Image.fromarray(np.ones((5, 5), np.int32)))
    assert "no one scale" in bench.refusal(f"train {IMAGES}")


def test_twelve_bit_colour_is_refused(bench):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    dark_and_light(count=2)
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0))
    pixel = chunk(b"IDAT", zlib.compress(b"\0" + struct.pack(">3H", 4000, 4000, 4000)))
    Path("pics/light/a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + head + pixel + chunk(b"IEND", b""))
    assert "16-bit colour" in bench.refusal(f"train {IMAGES}")


@pytest.mark.parametrize(
    "train, test",
    [
        ("training_set", "test_set"),
        ("Train", "Test"),
        ("TrainData", "validation"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/train", "archive/testing"),
    ],
)
def test_splits_under_their_usual_names(train, test):
    dark_and_light(f"{train}/", 4)
    dark_and_light(f"{test}/", 2)
    assert "8 train, 4 test" in source_for(config_of(IMAGES)).description


@pytest.mark.parametrize("unlabelled", ["test/0.png", "test/images/0.png"])
def test_validation_stands_in_for_an_unlabelled_test_folder(unlabelled):
    dark_and_light("train/", 4)
    dark_and_light("val/", 2)
    save_image(unlabelled, Image.new("L", (5, 5)))
    said = "8 train, 4 test images (test/ has no labels; the validation folder is the test set)"
    assert said in source_for(config_of(IMAGES)).description


def test_a_class_may_be_called_train():
    for name in "car/0.png", "car/1.png", "train/0.png", "train/1.png":
        save_image(name, Image.new("L", (5, 5)))
    assert source_for(config_of(IMAGES)).names == ["car", "train"]


def test_own_validation_folder_is_never_replaced(bench):
    for split in "train/", "val/", "test/":
        dark_and_light(split, 3)
    assert "would replace" in bench.refusal(f"train {IMAGES} dataset.val_fraction=0.5")
    line = f"optimizer=sgd,adam {IMAGES} compare.trials=1 compare.seeds=1 trainer.steps=1"
    assert bench(f"compare {line} hydra/launcher=basic").status == 0
    assert {(run.summary["train_rows"], run.summary["val_rows"]) for run in runs_in()} == {(6, 6)}


def test_image_errors(bench):
    assert "pics: No such file" in bench.refusal(f"train {IMAGES}")
    dark_and_light("train/", 2)
    assert "over the limit" in bench.refusal(f"train {IMAGES} dataset.size=99999")
    cut_short = Path("pics/train/dark/1.png")
    cut_short.write_bytes(cut_short.read_bytes()[:50])
    assert "dark/1.png" in bench.refusal(f"train {IMAGES}")
    save_image("test/lihgt/0.png", Image.new("L", (5, 5)))
    assert "lihgt is in test but not in train" in bench.refusal(f"train {IMAGES}")


@pytest.fixture
def words():
    Path("words").mkdir()
    Path("words/my.train.txt").write_bytes("a café\r\n\r\n b  a\r\n".encode("utf-8-sig"))
    Path("words/valid.txt").write_text("b a b a")
    Path("words/test.txt").write_text("a new\n")


def test_text_maps_unseen_words_to_unk(bench, words):
    source = source_for(config_of(f"{TEXT} dataset.rare_as_unk=false"))
    assert source.arrays["train"].tolist() == [0, 1, 2, 3, 0, 2]
    assert (source.arrays["test"].tolist(), source.classes) == ([0, 4, 2], 5)
    summary = bench.train(f"{TEXT} optimizer=adam model.units=8 trainer.epochs=1").summary
    assert summary["test_perplexity"] == pytest.approx(3, rel=0.2)


@pytest.mark.parametrize(
    "train, limit, expected",
    [
        ("a b a c", "null", "a <unk> a <unk> <eos>"),
        ("a b a b a", "null", "a <unk> a <unk> a <eos>"),
        ("a a b c c b", 3, "a a <unk> <unk> <unk> <unk> <eos>"),
        ("a b <unk>", "null", "a b <unk> <eos>"),
    ],
)
def test_rarest_words_stand_in_for_unseen_ones(words, train, limit, expected):
    Path("words/my.train.txt").write_text(train)
    source = source_for(config_of(f"{TEXT} dataset.limit_train={limit}"))
    assert " ".join(source.names[number] for number in source.arrays["train"]) == expected
    assert source.names[source.arrays["test"][1]] == "<unk>"
    assert ("has no <unk>" in source.description) == ("<unk>" not in train)


def test_text_in_another_encoding(words):
    Path("words/my.train.txt").write_bytes("<unk> café".encode("cp850"))
    source = source_for(config_of(f"{TEXT} dataset.encoding=cp850"))
    assert "café" in source.names and "read as cp850" in source.description


def test_running_out_of_memory_on_a_cpu(bench, words):
    line = f"train {TEXT} optimizer=adam model.units={10**14}"
    assert "Out of memory" in bench.refusal(line, status=1)
