"""Look up a data set by its name or settings, and read it once per process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from bsbench.caches import per_command, per_command_dict
from bsbench.config.schema import Config, CsvData, ImageFolderData, OwnData, PtbData
from bsbench.data import cifar, mnist, ptb, tables
from bsbench.data.image_folder import read_image_folder
from bsbench.data.npz_sources import read_npz_features, read_npz_images
from bsbench.data.sources import Source
from bsbench.data.text import read_own_text
from bsbench.errors import InputError
lazy from bsbench.data.csv_table import read_csv_table

READERS: dict[str, Callable[[Path], Source]] = {
    "digits": lambda _: mnist.read_digits(),
    "mnist": mnist.read_mnist,
    "cifar10": partial(cifar.read_cifar, cifar.CIFAR10),
    "cifar100": partial(cifar.read_cifar, cifar.CIFAR100),
    "ptb": ptb.read_ptb,
    "ptb-char": partial(ptb.read_ptb, tokens="char"),
    "iris": lambda _: tables.read_iris(),
    "diabetes": tables.read_diabetes,
    "sonar": lambda _: tables.read_bundled("sonar"),
    "yeast": lambda _: tables.read_bundled("yeast"),
    "ecoli": lambda _: tables.read_bundled("ecoli"),
}
FORMATS = {"cifar10": cifar.CIFAR10, "cifar100": cifar.CIFAR100}

own_sources: dict[str, Source] = per_command_dict({})  # users' data sets, cached by their settings


def source_for(config: Config) -> Source:
    dataset = config.dataset
    if isinstance(dataset, OwnData):
        # A text's vocabulary depends on how much of it is trained on.
        unused = {"limit_test", "val_fraction", "folds"}
        key = dataset.model_dump_json(
            exclude=unused if dataset.task == "text" else {"limit_train", *unused}
        )
        if key not in own_sources:
            with _named_if_unreadable():
                own_sources[key] = _read_own(dataset, config.data_dir)
        return own_sources[key]
    if isinstance(dataset, PtbData) and dataset.tokens == "char":
        return read_source("ptb-char", config.data_dir)
    return read_source(dataset.name, config.data_dir, getattr(dataset, "path", None))


@per_command  # a sweep reads each set once
def read_source(name: str, data_dir: Path, own_files: Path | None = None) -> Source:
    with _named_if_unreadable():
        if own_files is not None:
            return cifar.read_cifar_format(FORMATS[name], own_files)
        return READERS[name](data_dir)


def _read_own(dataset: OwnData, data_dir: Path) -> Source:
    is_npz = dataset.path.suffix.lower() == ".npz"
    if isinstance(dataset, CsvData):
        return read_npz_features(dataset) if is_npz else read_csv_table(dataset)
    if isinstance(dataset, ImageFolderData):
        return read_npz_images(dataset) if is_npz else read_image_folder(dataset)
    return read_own_text(dataset, data_dir)


@contextmanager
def _named_if_unreadable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
