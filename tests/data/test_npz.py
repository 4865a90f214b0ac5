"""Features or images with labels, as NumPy saves them."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import config_of, task_of

from bsbench import caches
from bsbench.data import npz_files
from bsbench.data.catalog import source_for
from bsbench.errors import InputError

RANDOM = np.random.default_rng(0)
Y = np.arange(60) % 3
X = RANDOM.normal(size=(60, 4)) + 5 * Y[:, None]
PIXELS = RANDOM.integers(256, size=(60, 8, 8, 3), dtype=np.uint8)
ROWS, IMAGES = "dataset=csv dataset.path=a.npz", "dataset=image_folder dataset.path=a.npz"


def read(line, **arrays):
    caches.clear()
    np.savez(Path("a.npz"), **arrays)
    return source_for(config_of(line))


@pytest.mark.parametrize(
    "arrays",
    [
        {"X": X, "y": Y},
        {"arr_0": X, "arr_1": Y.astype(float)},
        {"data": X, "target": Y[:, None], "target_names": np.array([{}])},
        {"features": X, "labels": np.eye(3)[Y]},
        {"trainX": X, "trainY": np.array([b"a", b"b", b"c"])[Y], "testX": X},
    ],
    ids=range(5),
)
def test_features_under_their_usual_names(arrays):
    source = read(ROWS, **arrays)
    assert np.array_equal(source.arrays["features"], X) and source.classes == 3
    assert np.array_equal(source.arrays["labels"], Y)


def test_values_are_regressed_on_and_doubtful_ones_asked_about():
    assert np.array_equal(read(ROWS, x=X[:, 1:], y=X[:, 0]).arrays["labels"], X[:, 0])
    with pytest.raises(InputError, match=r"Add: dataset\.regression=true"):
        read(ROWS, x=X, y=100 * Y)
    assert read(f"{ROWS} dataset.regression=false", x=X, y=100 * Y).names == ["0", "100", "200"]


def test_a_file_s_test_rows_are_never_trained_or_tuned_on(bench):
    read(ROWS, x_train=X[:45], y_train=Y[:45], x_test=X[45:], y_test=Y[45:])
    assert len(task_of(ROWS).labels) == 45
    task = task_of(line := f"{ROWS} dataset.folds=null dataset.val_fraction=0.2")
    rows = {split: sorted(task.features[own, 0]) for split, own in task.rows.items()}
    assert rows["test"] == sorted(X[45:, 0]) and len(rows["val"]) == 9
    assert sorted(rows["train"] + rows["val"]) == sorted(X[:45, 0])
    run = bench.train(f"{line} optimizer=adam optimizer.lr=0.03 trainer.epochs=10")
    assert run.summary["test_accuracy"] > 0.9


@pytest.mark.parametrize(
    "images", [PIXELS, PIXELS.transpose(0, 3, 1, 2), PIXELS / np.float32(255), PIXELS.astype(int)]
)
def test_images_in_any_layout_and_scale(images):
    arrays = {
        "train_images": images[9:],
        "train_labels": Y[9:],
        "x_val": images[:9],
        "y_val": Y[:9],
    }
    source = read(f"{IMAGES} dataset.size=8", **arrays)
    assert np.array_equal(source.arrays["train_images"], PIXELS[9:])
    assert np.array_equal(source.arrays["test_images"], PIXELS[:9])


def test_grey_images_are_scaled_split_and_learnt(bench):
    grey = PIXELS[..., 0] // 4 + 90 * Y[:, None, None].astype(np.uint8)
    arrays = read(f"{IMAGES} dataset.size=12", x=grey, y=Y).arrays
    assert np.bincount(arrays["test_labels"]).tolist() == [4, 4, 4]
    scaled = [Image.fromarray(image).resize((12, 12)).tobytes() for image in grey]
    both = [*arrays["train_images"], *arrays["test_images"]]
    assert sorted(image.tobytes() for image in both) == sorted(scaled)
    run = bench.train(
        f"{IMAGES} dataset.size=12 optimizer=adam optimizer.lr=0.01 trainer.epochs=25"
    )
    assert run.summary["test_accuracy"] == 1


@pytest.mark.parametrize(
    "line, arrays, message",
    [
        (ROWS, {"a": X, "b": Y}, "has the arrays a, b"),
        (ROWS, {"x": X, "y": Y[1:]}, "one label for each"),
        (ROWS, {"x": X, "y": Y.astype(object)}, "Cannot read"),
        (ROWS, {"x": X, "y": Y * np.nan}, "missing or infinite"),
        (ROWS, {"x": X + np.inf, "y": Y}, "infinite features"),
        (ROWS, {"x": X, "y": 0 * Y}, "1 class"),
        (ROWS, {"x": X, "y": Y, "x_test": X[:, 1:], "y_test": Y}, "different shapes"),
        (ROWS, {"x": PIXELS, "y": Y}, "dataset=image_folder"),
        (f"{ROWS} dataset.ignore=1", {"x": X, "y": Y}, "dataset.ignore is for"),
        (IMAGES, {"x": X, "y": Y}, "dataset=csv"),
        (IMAGES, {"x": PIXELS, "y": Y / 2}, "fractions"),
        (IMAGES, {"x": PIXELS / 255, "y": Y, "x_test": PIXELS, "y_test": Y}, "different scales"),
        (f"{IMAGES} dataset.size=99999", {"x": PIXELS, "y": Y}, "over the limit"),
    ],
    ids=range(13),
)
def test_bad_input(line, arrays, message):
    with pytest.raises(InputError, match=message):
        read(line, **arrays)


def test_the_limit_is_on_what_the_arrays_unpack_to(monkeypatch):
    monkeypatch.setattr(npz_files, "MAX_BYTES", 999)
    with pytest.raises(InputError, match="over the limit"):
        read(ROWS, x=X, y=Y)
