import os
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
from support import Bench, runs_in

from bsbench.data.catalog import READERS, own_sources, read_source
from bsbench.data.sources import Source
from bsbench.training import checkpoint

TOY_TEXT = {"train": 1013, "val": 205, "test": 211}


def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        if "real_data" in item.keywords and not os.getenv("BSBENCH_TEST_DATA"):
            item.add_marker(pytest.mark.skip(reason="needs $BSBENCH_TEST_DATA"))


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
        monkeypatch.setattr("bsbench.training.devices.count_devices", lambda: {"cuda": 0, "mps": 0})
    yield
    read_source.cache_clear()
    own_sources.clear()


@pytest.fixture
def bench(capfd):
    bench = Bench(capfd)
    yield bench
    bench.kill_children()


@pytest.fixture
def cut(monkeypatch, bench):
    """Runs a command that is interrupted just after its nth checkpoint."""

    def run(line, checkpoints, folder):
        def save_then_stop(path, content):
            write(path, content)
            saves.append(path)
            if len(saves) == checkpoints:
                raise KeyboardInterrupt

        write, saves = checkpoint.write_atomically, []
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("bsbench.training.loop.CHECKPOINT_SECONDS", 0)
            patch.setattr("bsbench.study.run.SECONDS_BETWEEN_SAVES", 0)
            patch.setattr(checkpoint, "write_atomically", save_then_stop)
            bench(f"train {line} output_dir={folder}")
        return runs_in(folder)[-1]

    return run


@pytest.fixture
def toy_ptb(monkeypatch):
    """dataset=ptb becomes a short text that counts to 11 over and over, in this process."""
    arrays = {name: np.arange(size) % 12 for name, size in TOY_TEXT.items()}
    monkeypatch.setitem(READERS, "ptb", lambda _: Source(arrays, classes=12))
    return "dataset=ptb model.units=8 dataset.window=10"


@pytest.fixture
def real_data():
    return Path(os.environ["BSBENCH_TEST_DATA"])
