"""Read the five UCI problems of the conjugate-gradient paper."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from scipy.io import arff

from bsbench.data.download import Remote, provide, verify
from bsbench.data.sources import Source

BUNDLED = Path(__file__).parent / "uci"
DIABETES = Remote(
    "uci/diabetes.arff",
    ["https://openml.org/data/v1/download/37/diabetes.arff"],
    "sha256:4eddd5b2b64679e8888348e306520a393d6a28e1ddc9643cfb76fc5d912d6d40",
)


def scikit_learn_table(name: str, heading_lines: int = 0) -> NDArray:
    """Read a table that scikit-learn bundles, without the second that importing it takes."""
    package = Path(str(getattr(find_spec("sklearn"), "origin", None))).parent
    return np.loadtxt(package / "datasets/data" / name, delimiter=",", skiprows=heading_lines)


def read_iris() -> Source:
    table = scikit_learn_table("iris.csv", heading_lines=1)
    return table_source(table[:, :-1], table[:, -1])


def read_diabetes(data_dir: Path) -> Source:
    [path] = provide(DIABETES, data_dir)
    verify(path, DIABETES.checksum)
    rows, attributes = arff.loadarff(path)
    *features, label = attributes.names()
    return table_source(np.column_stack([rows[name] for name in features]), rows[label])


def read_bundled(name: str) -> Source:
    cells = np.loadtxt(BUNDLED / f"{name}.csv", dtype=str, delimiter=",", skiprows=1)
    return table_source(cells[:, :-1], cells[:, -1])


def table_source(features: ArrayLike, class_names: ArrayLike) -> Source:
    """Build a source whose classes are numbered over the whole table, so that all folds agree."""
    names, labels = np.unique(np.asarray(class_names), return_inverse=True)
    arrays = {"features": np.array(features, dtype=np.float64), "labels": labels.astype(np.int64)}
    return Source(arrays, classes=len(names))
