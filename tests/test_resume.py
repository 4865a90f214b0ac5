import errno
import json
import os
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import BOUNDS, OPTIMIZERS, assert_same_run, jobs_of, runs_in, wait_until

from bsbench.runs import identity
from bsbench.runs.folder import RunFolder

SHORT = "optimizer=adam trainer.epochs=4"


def test_every_optimizer_resumes_exactly_in_a_new_process(bench, cut):
    shared = "model=cnn model.filters=4 dataset.augment=true trainer.epochs=4 range_test.steps=300"
    for optimizer in OPTIMIZERS:
        cut(f"{shared} optimizer={optimizer}", 3 if optimizer == "bsadam" else 2, "cut")
    sweep = f"train -m {shared} optimizer={','.join(OPTIMIZERS)}"
    resumed = bench.in_new_process(f"{sweep} output_dir=cut")
    assert resumed.err.count("Resuming after epoch 2") == len(OPTIMIZERS)
    assert "Range test" not in resumed.err
    bench(f"{sweep} output_dir=whole")
    for one, other in zip(runs_in("cut"), runs_in("whole"), strict=True):
        assert_same_run(one, other)


@pytest.mark.parametrize("epoch", range(1, 5))
def test_resume_across_bsadams_phases_with_dropout(bench, cut, toy_ptb, epoch):
    line = f"{toy_ptb} {BOUNDS} trainer.epochs=5"
    assert cut(line, epoch, "cut").summary["status"] == "interrupted"
    assert_same_run(bench.train(line, "cut"), bench.train(line))


@pytest.mark.parametrize(
    "line, checkpoints",
    [
        ("optimizer=mpr+ simulations=3 dataset.block_size=7", 2),
        ("optimizer=adam dataset.folds=3 trainer.batch_size=32 trainer.epochs=4", 7),
    ],
)
def test_resume_inside_a_study(bench, cut, line, checkpoints):
    assert cut(f"dataset=iris {line}", checkpoints, "cut").checkpoint["networks"]
    assert_same_run(bench.train(f"dataset=iris {line}", "cut"), bench.train(f"dataset=iris {line}"))


def test_torn_log_and_half_saved_checkpoint(bench, cut):
    run = cut(SHORT, 2, "cut")
    with (run.path / "metrics.csv").open("a") as log:
        log.write("3,1,1,1,1,1,1,1,1\n4,0.2")
    (run.path / ".checkpoint.pt.partial").write_bytes(b"PK")
    assert_same_run(bench.train(SHORT, "cut"), bench.train(SHORT))


def test_truncated_checkpoint_is_named_and_kept(bench, cut):
    path = cut(SHORT, 2, "cut").path / "checkpoint.pt"
    path.write_bytes(half := path.read_bytes()[:1000])
    assert f"{path} is damaged" in bench.refusal(f"train {SHORT} output_dir=cut", status=1)
    assert path.read_bytes() == half
    assert bench.train(f"{SHORT} force=true", "cut").summary["status"] == "finished"


def test_full_disk_is_named_and_the_run_is_retried(bench, cut, monkeypatch):
    def no_room_for_checkpoints(descriptor):
        if os.fstat(descriptor).st_size > 10_000:
            raise OSError(errno.ENOSPC, "No space left on device")

    cut(SHORT, 2, "cut")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", no_room_for_checkpoints)
        line = bench.refusal(f"train {SHORT} output_dir=cut", status=1)
    assert "checkpoint.pt: No space left" in line
    assert_same_run(bench.train(SHORT, "cut"), bench.train(SHORT))


@contextmanager
def untouched(folder):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in Path(folder).iterdir()}

    before = stamps()
    yield
    assert stamps() == before


def test_finished_run_is_skipped_and_a_changed_setting_is_a_new_run(bench):
    run = bench.train(SHORT, "out")
    with untouched(run.path):
        again = bench(f"train {SHORT} output_dir=out data_dir=elsewhere optimizer.lr=0.001")
        bench(f"train {SHORT} output_dir=out optimizer.eps=1e-7")
    assert "Skipped" in again.out and f"{run.summary['test_accuracy']:.2%}" in again.out
    assert len(runs_in("out")) == 2


def test_force_keeps_the_old_result_until_the_new_one_is_whole(bench, cut):
    run = bench.train(SHORT, "out")
    (run.path / "marker").touch()
    with untouched(run.path):
        cut(f"{SHORT} force=true", 2, "out")
    assert bench.train(f"{SHORT} force=true", "out").path == run.path
    assert not (run.path / "marker").exists() and run.summary["status"] == "finished"


def test_locked_run_is_left_alone_and_told_from_a_dead_one(bench, cut):
    run = cut(SHORT, 2, "out")
    RunFolder(run.path).update_summary(status="running")
    with RunFolder(run.path).locked(), untouched(run.path):
        assert "Another process" in bench.refusal(f"train {SHORT} output_dir=out", status=1)
        assert "1 running" in bench("runs out").out
    assert "1 died" in bench("runs out").out


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_signal_stops_the_whole_sweep(bench, stop):
    process = bench.start("train -m optimizer=adam seed=0,1 trainer.epochs=100000")
    wait_until(lambda: any(p.stat().st_size for p in Path().glob("results/runs/*/metrics.csv")))
    process.send_signal(stop)
    out, err = process.communicate(timeout=20)
    assert process.returncode == 128 + stop and "Traceback" not in err
    assert "1 interrupted, 1 not started" in out
    assert [run.summary["status"] for run in runs_in()] == ["interrupted"]


def name_of(line, **facts):
    [job] = jobs_of(line)
    return identity.run_name(job, {"world_size": 1, "data_fingerprint": "0"} | facts)


def test_what_is_part_of_a_runs_identity(monkeypatch):
    plain = name_of("")
    assert name_of("output_dir=a data_dir=b force=true scheduler=cosine") == plain
    others = [name_of("seed=1"), name_of("", world_size=2), name_of("", data_fingerprint="1")]
    monkeypatch.setitem(identity.REVISIONS, "shared", 99)
    assert len({plain, name_of(""), *others}) == 5


def test_a_parts_revision_renames_only_the_runs_that_use_it(monkeypatch):
    lines = ["", BOUNDS, "optimizer=sgdm", "optimizer=pr", "dataset=iris optimizer=sgdm"]
    users = {"range_test": [0], "bsadam": [0, 1], "conjugate_gradient": [3], "study": [4]}
    before = [name_of(line) for line in lines]
    for part, expected in users.items():
        with monkeypatch.context() as patch:
            patch.setitem(identity.REVISIONS, part, 99)
            assert [n for n, line in enumerate(lines) if name_of(line) != before[n]] == expected


def test_a_later_key_at_its_default_keeps_the_identity(monkeypatch):
    monkeypatch.setitem(identity.ADDED_KEYS, "trainer.new", False)
    assert identity.deciding_settings({"seed": 0, "trainer": {"new": False}}) == {"seed": 0}
    assert identity.deciding_settings({"trainer": {"new": True}}) == {"trainer.new": True}


def test_names_of_stored_runs_do_not_drift():
    """If this fails for a new key, list it in ADDED_KEYS. For a new revision, update the file."""
    expected = json.loads((Path(__file__).parent / "run_names.json").read_text())
    assert {line: name_of(line) for line in expected} == expected
