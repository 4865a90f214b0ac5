import gzip
import hashlib
import http.server
import io
import os
import pickle
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torchvision
from sklearn import datasets
from sklearn.model_selection import train_test_split

from bsbench.data import cifar
from bsbench.data.catalog import read_source
from bsbench.data.download import Remote, provide
from bsbench.errors import InputError

CONTENT = bytes(range(256)) * 40
DATA = Path("data")


def sha256(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


@pytest.fixture
def server():
    """Gives the answers in `script`, each a status and a body; the last one for ever."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = served.script[min(served.requests, len(served.script) - 1)]
            served.requests += 1
            if served.piece:  # it drops the connection after so many bytes
                start = int(self.headers.get("Range", "bytes=0-")[6:-1])
                self.send_response(206 if start else 200)
                self.send_header("Content-Length", str(len(body) - start))
                self.end_headers()
                self.wfile.write(body[start : start + served.piece])
                return
            self.send_response(status)
            self.send_header("Content-Length", str(len(served.script[-1][1])))
            self.end_headers()
            self.wfile.write(body)

    served = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    served.requests, served.url = 0, f"http://127.0.0.1:{served.server_port}/file"
    served.piece = None
    threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
    yield served
    served.shutdown()
    served.server_close()


def visible_files():
    return sorted(path.name for path in DATA.rglob("*") if not path.name.endswith(".lock"))


def test_refusal_then_half_a_file_then_a_good_one(server):
    server.script = [(403, b""), (200, CONTENT[:5000]), (200, CONTENT)]
    [path] = provide(Remote("file", [server.url], sha256(CONTENT)), DATA)
    assert path.read_bytes() == CONTENT and visible_files() == ["file"]


def test_dropped_connections_resume_and_show_progress(server, monkeypatch, capfd):
    monkeypatch.setattr("bsbench.progress.SECONDS_BETWEEN_LINES", 0)
    content = CONTENT * 8
    server.script, server.piece = [(200, content)], 8192
    [path] = provide(Remote("file", [server.url], sha256(content)), DATA)
    assert path.read_bytes() == content and server.requests == 10
    assert "file: kB 40/80" in capfd.readouterr().err


def test_colleagues_can_read_a_download(server):
    server.script = [(200, archive := gzip.compress(CONTENT))]
    before = os.umask(0o022)
    provide(Remote("set/file.gz", [server.url], sha256(archive), ["set/file"]), DATA)
    os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in DATA.glob("set/file*")} == {0o644}


def test_two_cold_starts_download_once(server):
    archive = gzip.compress(CONTENT)
    server.script = [(200, archive)]
    remote = Remote("file.gz", [server.url], sha256(archive), ["file"])
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(provide, [remote] * 2, [DATA] * 2))
    assert [path.read_bytes() for [path] in results] == [CONTENT] * 2
    assert server.requests == 1


def test_wrong_content_never_lands(server):
    server.script = [(200, b"<html>sign in</html>")]
    with pytest.raises(InputError, match="wrong checksum"):
        provide(Remote("file", [server.url], sha256(CONTENT)), DATA)
    assert visible_files() == []


def test_no_network_says_which_file_goes_where(bench):
    line = bench.refusal("train model=resnet34")
    assert "https://" in line and line.endswith(str(DATA.absolute() / "cifar-10-binary.tar.gz"))
    assert "ptb/ptb.train.txt" in bench.refusal("download iris ptb")


@pytest.mark.parametrize(
    "name, file",
    [
        ("mnist", "MNIST/raw/train-images-idx3-ubyte"),
        ("ptb", "ptb/ptb.train.txt"),
        ("diabetes", "uci/diabetes.arff"),
        ("cifar10", "cifar-10-binary.tar.gz"),
    ],
)
def test_damaged_file_is_refused_by_name(bench, name, file):
    (DATA / file).parent.mkdir(parents=True)
    (DATA / file).write_bytes(CONTENT)
    assert f"{file} is short or damaged" in bench.refusal(f"train dataset={name}")


def cifar100_records():
    records = np.random.default_rng(0).integers(100, size=(5, 3074), dtype=np.uint8)
    return {"train": records[:3], "test": records[3:]}


def test_cifar_from_its_archive(server):
    records, archive = cifar100_records(), io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for split, rows in records.items():
            member = tarfile.TarInfo(f"cifar-100-binary/{split}.bin")
            member.size = rows.size
            tar.addfile(member, io.BytesIO(rows.tobytes()))
    server.script = [(200, archive.getvalue())]
    remote = replace(cifar.CIFAR100.remote, urls=[server.url], checksum=sha256(archive.getvalue()))
    small = replace(cifar.CIFAR100, remote=remote, images_per_file=(3, 2))
    arrays = cifar.read_cifar(small, DATA).arrays
    assert arrays["train_labels"].tolist() == records["train"][:, 1].tolist()
    assert arrays["test_images"][1, 5, 7, 2] == records["test"][1, 2 + 2 * 1024 + 5 * 32 + 7]
    with pytest.raises(InputError, match=r"train\.bin is short"):  # whole images, but too few
        cifar.read_cifar(cifar.CIFAR100, DATA)


def test_torchvision_root_gives_the_same_data(monkeypatch):
    def store(name, content):
        (DATA / "cifar-100-python" / name).write_bytes(pickled := pickle.dumps(content))
        return hashlib.md5(pickled).hexdigest()

    (DATA / "cifar-100-python").mkdir(parents=True)
    reader = torchvision.datasets.CIFAR100
    for split, rows in cifar100_records().items():
        md5 = store(split, {"data": rows[:, 2:], "fine_labels": rows[:, 1].tolist()})
        monkeypatch.setattr(reader, f"{split}_list", [[split, md5]])
        rows.tofile(f"{split}.bin")
    monkeypatch.setitem(reader.meta, "md5", store("meta", {"fine_label_names": []}))
    binary = read_source("cifar100", DATA, Path())
    assert read_source("cifar100", DATA).fingerprint == binary.fingerprint


@pytest.mark.parametrize(
    "name, shape, classes, total",
    [
        ("sonar", (208, 60), [111, 97], 3510.8897),
        ("yeast", (1484, 8), [463, 429, 244, 163, 51, 44, 35, 30, 20, 5], 4525.57),
        ("ecoli", (336, 7), [143, 77, 52, 35, 20, 5, 2, 2], 1174.98),
    ],
)
def test_bundled_tables(name, shape, classes, total):
    arrays = read_source(name, DATA).arrays
    assert arrays["features"].shape == shape and arrays["features"].sum() == pytest.approx(total)
    assert sorted(np.bincount(arrays["labels"]), reverse=True) == classes


def test_digits_and_iris_are_scikit_learns():
    images, labels = datasets.load_digits(return_X_y=True)
    split = train_test_split(images, labels, test_size=0.2, stratify=labels, random_state=0)
    arrays = read_source("digits", Path()).arrays
    ours = [arrays[f"{part}_{kind}"] for kind in ("images", "labels") for part in ("train", "test")]
    for mine, theirs in zip(ours, split, strict=True):
        np.testing.assert_array_equal(mine.reshape(theirs.shape), theirs)
    iris = list(read_source("iris", Path()).arrays.values())
    np.testing.assert_equal(iris, list(datasets.load_iris(return_X_y=True)))
