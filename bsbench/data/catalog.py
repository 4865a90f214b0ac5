"""Every data set by name."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from bsbench.config.schema import Config
from bsbench.data import cifar, mnist, ptb, tables
from bsbench.data.sources import Source
from bsbench.errors import InputError

READERS: dict[str, Callable[[Path], Source]] = {
    "digits": lambda _: mnist.read_digits(),
    "mnist": mnist.read_mnist,
    "cifar10": partial(cifar.read_cifar, cifar.CIFAR10),
    "cifar100": partial(cifar.read_cifar, cifar.CIFAR100),
    "ptb": ptb.read_ptb,
    "iris": lambda _: tables.read_iris(),
    "diabetes": tables.read_diabetes,
    "sonar": lambda _: tables.read_bundled("sonar"),
    "yeast": lambda _: tables.read_bundled("yeast"),
    "ecoli": lambda _: tables.read_bundled("ecoli"),
}
FORMATS = {"cifar10": cifar.CIFAR10, "cifar100": cifar.CIFAR100}


@cache  # a sweep reads each set once
def read_source(name: str, data_dir: Path, own_files: Path | None = None) -> Source:
    try:
        if own_files is not None:
            return cifar.read_cifar_format(FORMATS[name], own_files)
        return READERS[name](data_dir)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error


def source_for(config: Config) -> Source:
    return read_source(config.dataset.name, config.data_dir, getattr(config.dataset, "path", None))
