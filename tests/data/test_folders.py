"""A user's images and text."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import IMAGES, config_of, dark_and_light, save_image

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


def test_text_needs_its_three_files(bench, words):
    Path("words/valid.txt").unlink()
    assert "valid.txt" in bench.refusal(f"train {TEXT}")
