"""The tasks, each a line of overrides, and the made-up data that some of them read."""

from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

DIGITS = "dataset=digits dataset.val_fraction=0.3"
OWN_MODEL = "model=custom model._target_=scripts.regret.models"
# Most rows are held out, so that a small training set can still be scored to within a point.
TABLE = "dataset.folds=2 dataset.val_fraction=0.8 dataset=csv dataset.path={data}"

# The rule was developed on these.
DEVELOPMENT = {
    "MLP": DIGITS,
    "MLP, batch 512": f"{DIGITS} trainer.batch_size=512",
    "MLP, batch 8": f"{DIGITS} trainer.batch_size=8 trainer.epochs=8",
    "MLP, three layers, weight decay": f"{DIGITS} model.hidden=[64,64,64] "
    "optimizer.weight_decay=5e-4",
    "CNN with BatchNorm, weight decay": f"{DIGITS} {OWN_MODEL}.batch_norm_cnn "
    "optimizer.weight_decay=5e-4 trainer.batch_size=64 trainer.epochs=20",
    "Vision transformer": f"{DIGITS} {OWN_MODEL}.VisionTransformer trainer.batch_size=64 "
    "trainer.epochs=25",
    "Table that can be memorised": f"{TABLE}/traits.csv",
    "Table with noisy classes": f"{TABLE}/noisy.csv",
    "ecoli, logistic units, full batch": "dataset=ecoli dataset.val_fraction=0.3",
    "LSTM, clipped": "dataset=text dataset.path={data}/chain model.layers=1 model.units=32 "
    "model.dropout=0.1 dataset.window=10 trainer.epochs=5",
    "Residual MLP, LayerNorm, dropout": f"{DIGITS} {OWN_MODEL}.residual_mlp "
    "trainer.batch_size=32 trainer.epochs=15",
    "Text transformer, unclipped": "dataset=text dataset.path={data}/chain "
    f"{OWN_MODEL}.TextTransformer dataset.window=10 trainer.epochs=6 trainer.clip_norm=null",
    "Wide table, full batch, weight decay": f"{TABLE}/wide.csv trainer.batch_size=null "
    "optimizer.weight_decay=1e-3",
    "Rings, rare class, logistic units, batch 16": f"{TABLE}/rings.csv trainer.batch_size=16 "
    "model.activation=logistic model.hidden=[32] trainer.epochs=60",
    "GRU over rows of pixels, batch 32": f"{DIGITS} {OWN_MODEL}.RowGru trainer.batch_size=32 "
    "trainer.epochs=15",
    "Parity of three among ten, tanh, batch 64": f"{TABLE}/parity.csv {OWN_MODEL}.tanh_mlp "
    "trainer.batch_size=64",
    "CNN with GroupNorm, batch 256, weight decay": f"{DIGITS} {OWN_MODEL}.group_norm_cnn "
    "trainer.batch_size=256 optimizer.weight_decay=1e-4",
    "yeast, two ReLU layers, batch 32": "dataset=yeast dataset.folds=2 dataset.val_fraction=0.5 "
    "model.activation=relu model.hidden=[32,32] trainer.batch_size=32 trainer.epochs=40",
}
# These were written afterwards. docs/bsadam.md says how they first came out.
LATER = {
    "Mixer of rows and columns, batch 48": f"{DIGITS} {OWN_MODEL}.Mixer trainer.batch_size=48 "
    "trainer.epochs=25",
    "diabetes, batch 16, weight decay": "dataset=diabetes dataset.folds=2 dataset.val_fraction=0.5 "
    "trainer.batch_size=16 trainer.epochs=50 optimizer.weight_decay=1e-5",
    "Checkerboard, three ReLU layers, batch 100": f"{TABLE}/checkerboard.csv "
    "model.hidden=[32,32,32] trainer.batch_size=100 trainer.epochs=200",
    "Two-layer LSTM, short windows, dropout": "dataset=text dataset.path={data}/chain "
    "model.layers=2 model.units=24 model.dropout=0.2 dataset.window=5 trainer.batch_size=32 "
    "trainer.epochs=8",
}
TASKS = DEVELOPMENT | LATER


def write_data(folder: Path) -> None:
    (folder / "chain").mkdir(parents=True, exist_ok=True)
    for make in _traits, _noisy, _wide, _rings, _parity, _checkerboard:
        features, labels = make(np.random.default_rng(0))
        table = pd.DataFrame(features).add_prefix("x").round(3).assign(kind=labels)
        table.to_csv(folder / f"{make.__name__[1:]}.csv", index=False)
    words = _chain(np.random.default_rng(0), 30_000)
    parts = {"train": words[:20_000], "valid": words[20_000:29_000], "test": words[29_000:]}
    for name, part in parts.items():
        (folder / "chain" / f"{name}.txt").write_text(" ".join(f"w{word}" for word in part))


def _traits(random: np.random.Generator) -> tuple[NDArray, NDArray]:
    """Seven kinds, each a pattern of 16 yes-or-no traits with a few of them flipped."""
    labels = random.integers(7, size=1000)
    patterns = random.random((7, 16)) < 0.5
    return (patterns[labels] ^ (random.random((1000, 16)) < 0.05)).astype(int), labels


def _noisy(random: np.random.Generator) -> tuple[NDArray, NDArray]:
    """Three classes from a random network of ten numbers; a fifth of the labels are redrawn."""
    features = random.normal(size=(5000, 10))
    labels = (np.tanh(features @ random.normal(size=(10, 8))) @ random.normal(size=(8, 3))).argmax(
        1
    )
    return features, np.where(random.random(5000) < 0.2, random.integers(3, size=5000), labels)


def _wide(random: np.random.Generator) -> tuple[NDArray, NDArray]:
    """More features than training rows, of which a tenth bear on the class."""
    labels = random.integers(4, size=1500)
    centres = random.normal(size=(4, 200)) * (random.random(200) < 0.1)
    return centres[labels] + random.normal(size=(1500, 200)), labels


def _rings(random: np.random.Generator) -> tuple[NDArray, NDArray]:
    """Three rings in a plane, the outer one rare, beside two features of pure noise."""
    labels = random.choice(3, size=3000, p=[0.6, 0.32, 0.08])
    radii, angles = 1 + labels + random.normal(0, 0.25, 3000), random.uniform(0, 2 * np.pi, 3000)
    plane = radii * np.array([np.cos(angles), np.sin(angles)])
    return np.column_stack([*plane, random.normal(size=(3000, 2))]), labels


def _parity(random: np.random.Generator) -> tuple[NDArray, NDArray]:
    """Whether an odd number of the first three of ten noisy signs are positive."""
    signs = random.choice([-1, 1], size=(5000, 10))
    return signs + random.normal(0, 0.3, signs.shape), (signs[:, :3] > 0).sum(1) % 2


def _checkerboard(random: np.random.Generator) -> tuple[NDArray, NDArray]:
    """The colour of a point on a board of four squares by four."""
    points = random.uniform(0, 4, size=(6000, 2))
    return points, points.astype(int).sum(1) % 2


def _chain(random: np.random.Generator, length: int) -> NDArray:
    """Of 40 words, each drawn given the two before it."""
    scores = 2 * random.normal(size=(2, 40, 40))
    words = [0, 0]
    for noise in random.gumbel(size=(length - 2, 40)):
        words.append(int((scores[0, words[-1]] + scores[1, words[-2]] + noise).argmax()))
    return np.array(words)
