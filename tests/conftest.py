import gc
import os
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import Bench, runs_in

from bsbench import caches
from bsbench.config.compose import Composer
from bsbench.custom import opened_files
from bsbench.data.catalog import READERS
from bsbench.data.sources import Source
from bsbench.runs.writer import RunWriter
from bsbench.training.clocks import CheckpointClock
from bsbench.training.loop import Training
from bsbench.training.search_networks import SearchNetworks

TOY_TEXT = {"train": 1013, "val": 205, "test": 211}


def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        if "real_data" in item.keywords and not os.getenv("BSBENCH_TEST_DATA"):
            item.add_marker(pytest.mark.skip(reason="needs $BSBENCH_TEST_DATA"))


@pytest.fixture(scope="session", autouse=True)
def quicker():
    """Hydra composes each choice of our own options once, as it does within a sweep."""

    def sharing(composer, config_dir=None):
        start(composer, config_dir)
        if config_dir is None:
            composer._bases = bases

    start, bases = Composer.__init__, {}
    gc.freeze()  # or every collection would go through all of torch
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Composer, "__init__", sharing)
        yield


@pytest.fixture(scope="session")
def dead_port():
    with socket.socket() as held:  # bound but not listening, so connections are refused
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, dead_port, request):
    """A working directory of its own, and no way to the network."""
    monkeypatch.chdir(tmp_path)
    real = "real_data" in request.keywords
    monkeypatch.setenv("BSBENCH_DATA", os.environ["BSBENCH_TEST_DATA"] if real else "data")
    for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{dead_port}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")
    monkeypatch.setattr("bsbench.data.download.PAUSE_SECONDS", 0)
    # Bit-equality holds for one thread count, in this process and in those that it starts.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    if "cuda" not in request.keywords:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr("bsbench.launch.devices.count_devices", lambda: {"cuda": 0, "mps": 0})
    yield
    caches.clear()


@pytest.fixture(autouse=True)
def without_figures(monkeypatch, request):
    """Drawing is slow, so only a test with "figures" in its name gets any."""
    if "figures" not in request.node.name:
        monkeypatch.setattr("bsbench.report.write.draw_all", lambda plots: [{}] * len(plots))


@pytest.fixture
def bench(capfd):
    bench = Bench(capfd)
    yield bench
    bench.kill_children()


@pytest.fixture
def cut(monkeypatch, bench):
    """Runs a command that saves at every evaluation, and is interrupted after its nth checkpoint.

    With `every_step`, it saves at every step, the range test's too.
    """

    def run(line, checkpoints, folder, every_step=False, command="train"):
        def save_then_stop(writer, content):
            save(writer, content)
            saves.append(content)
            if len(saves) == checkpoints:
                raise KeyboardInterrupt

        def noting_rows(training):
            for row in steps(training):
                is_due[0] = every_step or bool(row)
                yield row

        save, steps, saves, is_due = RunWriter.save_checkpoint, Training.run, [], [True]
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(CheckpointClock, "is_due", lambda _: is_due[0])
            patch.setattr(Training, "run", noting_rows)
            if not every_step:
                patch.setattr(SearchNetworks, "_save_if_due", lambda *_: None)
            patch.setattr(RunWriter, "save_checkpoint", save_then_stop)
            bench(f"{command} {line} output_dir={folder}")
        return runs_in(folder)[-1]

    return run


@pytest.fixture
def write_code(isolated, monkeypatch):
    """Writes files of the user's, and forgets whatever a new process would not remember."""

    def forget():
        caches.clear()
        opened_files._by_importing_module.clear()
        for path in here.glob("*.py"):
            sys.modules.pop(path.stem, None)

    def write(**files):
        for name, content in files.items():
            Path(f"{name}.py").write_text(content)
        forget()

    here = Path.cwd()
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield write
    forget()


@pytest.fixture
def toy_ptb(monkeypatch):
    """dataset=ptb becomes a short text that counts to 11 over and over, in this process."""
    arrays = {name: np.arange(size) % 12 for name, size in TOY_TEXT.items()}
    monkeypatch.setitem(READERS, "ptb", lambda _: Source(arrays, classes=12))
    return "dataset=ptb model.units=8 dataset.window=10"


@pytest.fixture
def real_data():
    return Path(os.environ["BSBENCH_TEST_DATA"])
