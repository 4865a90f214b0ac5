"""Read CIFAR-10 and CIFAR-100 from the official binary files or an existing torchvision root."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
lazy import torchvision

from bsbench.data.download import Remote, damaged, provide, verify
from bsbench.data.sources import Source, image_source
from bsbench.errors import InputError

SITE = "https://www.cs.toronto.edu/~kriz/"
PIXELS = 3 * 32 * 32


@dataclass(frozen=True)
class Cifar:
    classes: int
    label_bytes: int  # CIFAR-100 has a coarse label before the fine one
    remote: Remote  # its last file is the test set
    images_per_file: tuple[int, ...]
    torchvision_folder: str


CIFAR10 = Cifar(
    classes=10,
    label_bytes=1,
    remote=Remote(
        "cifar-10-binary.tar.gz",
        [f"{SITE}cifar-10-binary.tar.gz"],
        "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        [f"cifar-10-batches-bin/data_batch_{number}.bin" for number in range(1, 6)]
        + ["cifar-10-batches-bin/test_batch.bin"],
    ),
    images_per_file=(10_000,) * 6,
    torchvision_folder="cifar-10-batches-py",
)
CIFAR100 = Cifar(
    classes=100,
    label_bytes=2,
    remote=Remote(
        "cifar-100-binary.tar.gz",
        [f"{SITE}cifar-100-binary.tar.gz"],
        "sha256:58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        ["cifar-100-binary/train.bin", "cifar-100-binary/test.bin"],
    ),
    images_per_file=(50_000, 10_000),
    torchvision_folder="cifar-100-python",
)


def read_cifar(cifar: Cifar, data_dir: Path) -> Source:
    has_binary = all((data_dir / name).exists() for name in cifar.remote.unpacks_to)
    if not has_binary and (data_dir / cifar.torchvision_folder).is_dir():
        return _read_through_torchvision(cifar, data_dir)
    paths = provide(cifar.remote, data_dir)
    for path, images in zip(paths, cifar.images_per_file, strict=True):
        size, expected = path.stat().st_size, images * (cifar.label_bytes + PIXELS)
        if size != expected:
            raise damaged(path, f"{size:,} bytes instead of {expected:,}")
    return _read_binary(cifar, paths)


def read_cifar_format(cifar: Cifar, folder: Path) -> Source:
    """Read the user's own images from files named and laid out as CIFAR's, of any length."""
    paths = [folder / Path(name).name for name in cifar.remote.unpacks_to]
    for path in paths:
        if not path.is_file():
            names = ", ".join(path.name for path in paths)
            raise InputError(f"{path} is missing. dataset.path must be a folder with {names}.")
    return _read_binary(cifar, paths)


def _read_binary(cifar: Cifar, paths: list[Path]) -> Source:
    def split(files: list[Path]) -> tuple[NDArray, NDArray]:
        count = sum(path.stat().st_size for path in files) // (cifar.label_bytes + PIXELS)
        images, labels = np.empty((count, 32, 32, 3), np.uint8), np.empty(count, np.uint8)
        start = 0
        for path in files:  # filled in place, so that the set is never in memory twice
            records = _read_records(cifar, path)
            rows = slice(start, start + len(records))
            images[rows] = records[:, -PIXELS:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            labels[rows] = records[:, cifar.label_bytes - 1]
            start = rows.stop
        return images, labels

    return image_source(split(paths[:-1]), split(paths[-1:]), cifar.classes)


def _read_records(cifar: Cifar, path: Path) -> NDArray:
    content, record_bytes = np.fromfile(path, dtype=np.uint8), cifar.label_bytes + PIXELS
    if len(content) == 0 or len(content) % record_bytes:
        raise damaged(path, f"not a whole number of {record_bytes:,}-byte images")
    records = content.reshape(-1, record_bytes)
    if records[:, : cifar.label_bytes].max() >= cifar.classes:
        raise damaged(path, f"a label is above {cifar.classes - 1}")
    if records.max(axis=1).min() == 0:  # what an interrupted copy leaves in a preallocated file
        raise damaged(path, "an image and its label are all zeros")
    return records


def _read_through_torchvision(cifar: Cifar, data_dir: Path) -> Source:
    reader = getattr(torchvision.datasets, f"CIFAR{cifar.classes}")
    meta = reader.meta["filename"], reader.meta["md5"]
    for name, md5 in [*reader.train_list, *reader.test_list, meta]:
        # torchvision checks these too, but does not say which file is at fault.
        path = data_dir / cifar.torchvision_folder / name
        if not path.is_file():
            raise InputError(f"{path} is missing. Restore it, or delete its folder and run again.")
        verify(path, f"md5:{md5}")
    train, test = reader(data_dir, train=True), reader(data_dir, train=False)
    return image_source((train.data, train.targets), (test.data, test.targets), cifar.classes)
