"""Read MNIST in torchvision's layout, and scikit-learn's 8×8 digits."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bsbench.data.download import Remote, provide, verify
from bsbench.data.sources import Source, image_source
from bsbench.data.tables import scikit_learn_table

DIGITS_TESTED = 360
MIRRORS = ["https://ossci-datasets.s3.amazonaws.com/mnist/", "http://yann.lecun.com/exdb/mnist/"]
# Per file: the MD5 of its archive, and the SHA-256 of the unpacked file.
CHECKSUMS = {
    "train-images-idx3-ubyte": (
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    ),
    "train-labels-idx1-ubyte": (
        "d53e105ee54ea40749a09fcbcd1e9432",
        "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    ),
    "t10k-images-idx3-ubyte": (
        "9fb629c4189551a2d022fa330f9573f3",
        "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    ),
    "t10k-labels-idx1-ubyte": (
        "ec29112dd5afa0611ce80d1b7f02629c",
        "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    ),
}


def read_mnist(data_dir: Path) -> Source:
    def split(prefix: str) -> tuple[NDArray, NDArray]:
        images = _read_idx(data_dir, f"{prefix}-images-idx3-ubyte", header_bytes=16)
        labels = _read_idx(data_dir, f"{prefix}-labels-idx1-ubyte", header_bytes=8)
        return images.reshape(-1, 28, 28, 1), labels

    return image_source(split("train"), split("t10k"), classes=10)


def read_digits() -> Source:
    """Read the digits, split as scikit-learn's stratified `train_test_split` does with seed 0."""
    table = scikit_learn_table("digits.csv.gz")
    images, labels = table[:, :-1].reshape(-1, 8, 8, 1), table[:, -1]
    order = np.array(Path(__file__).with_name("digits_order.txt").read_text().split(), int)
    train, test = np.split(order, [-DIGITS_TESTED])
    return image_source((images[train], labels[train]), (images[test], labels[test]), classes=10)


def _read_idx(data_dir: Path, name: str, header_bytes: int) -> NDArray:
    archive_md5, sha256 = CHECKSUMS[name]
    urls = [f"{mirror}{name}.gz" for mirror in MIRRORS]
    remote = Remote(f"MNIST/raw/{name}.gz", urls, f"md5:{archive_md5}", [f"MNIST/raw/{name}"])
    [path] = provide(remote, data_dir)
    verify(path, f"sha256:{sha256}")
    return np.fromfile(path, dtype=np.uint8, offset=header_bytes)
