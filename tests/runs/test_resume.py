import errno
import json
import os
import re
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import BOUNDS, OPTIMIZERS, assert_same_run, config_of, jobs_of, runs_in, wait_until

from bsbench.config.roles import deciding_settings, flatten, role_of
from bsbench.runs import identity
from bsbench.runs.folder import RunFolder
from bsbench.training.objective import Objective

SHORT = "optimizer=adam trainer.epochs=4"
IN_TURN = "optimizer=torch.optim.NAdam"  # whose folds are not trained as a block


def test_every_optimizer_resumes_exactly_in_a_new_process(bench, cut):
    shared = "model=cnn model.filters=4 dataset.augment=true trainer.epochs=4 range_test.steps=300"
    shared += " dataset.limit_train=400"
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


@pytest.mark.parametrize("step", [1, 4, 9])
@pytest.mark.parametrize("more", ["", "trainer.eval_every=4 trainer.accumulate=2"])
def test_resume_in_mid_epoch_with_dropout_and_a_carried_state(bench, cut, toy_ptb, step, more):
    line = f"{toy_ptb} optimizer=adam trainer.epochs=2 {more}"
    cut(line, step, "cut", every_step=True)
    assert f"Resuming after step {step}." in bench(f"train {line} output_dir=cut").err
    assert_same_run(*runs_in("cut"), bench.train(line))


@pytest.mark.parametrize(
    "line",
    [
        f"{BOUNDS} dataset.augment=true trainer.steps=30 trainer.eval_every=7",
        "optimizer=mpr+ trainer.steps=30 trainer.eval_every=7",
        f"dataset=iris dataset.folds=2 trainer.batch_size=8 {IN_TURN} trainer.epochs=2",
    ],
)
def test_resume_between_evaluations(bench, cut, line):
    cut(line, 17, "cut", every_step=True)
    assert_same_run(bench.train(line, "cut"), bench.train(line))


@pytest.mark.parametrize(
    "line, checkpoints",
    [
        ("optimizer=mpr+ simulations=3 dataset.block_size=7", 2),
        (f"{IN_TURN} dataset.folds=3 trainer.batch_size=32 trainer.epochs=4", 7),
    ],
)
def test_resume_inside_a_study(bench, cut, line, checkpoints):
    assert cut(f"dataset=iris {line}", checkpoints, "cut").checkpoint["networks"]
    assert_same_run(bench.train(f"dataset=iris {line}", "cut"), bench.train(f"dataset=iris {line}"))


@pytest.mark.parametrize(
    "line",
    [
        "model=cnn model.filters=2 dataset.augment=true dataset.limit_train=300",
        # The LSTM has dropout and a carried state.
        "dataset=text dataset.path=text dataset.window=5 model.units=8",
    ],
)
def test_range_test_resumes_exactly_and_repeats_no_work(bench, cut, monkeypatch, line):
    def counted(*arguments):
        gradients.append(None)
        return gradient(*arguments)

    Path("text").mkdir()
    for split in "train", "valid", "test":
        Path(f"text/{split}.txt").write_text("a b a c a a a d a a a\n" * 60)
    line += " range_test.steps=120 trainer.steps=60"
    whole, gradient, gradients = bench.train(line), Objective.gradient, []
    monkeypatch.setattr(Objective, "gradient", counted)
    run, seconds, networks = cut(line, 2, "cut", every_step=True), [], set()
    while search := run.checkpoint.get("search"):
        seconds.append(search["seconds"])
        networks.add(len(search["records"]))
        run = cut(line, 29, "cut", every_step=True)
    resumed = bench.train(line, "cut")

    assert {1, 2} < networks  # the starting loss's, the probe's, and then trials'
    assert len(gradients) == whole.summary["range_test_steps"] + 60
    assert seconds == sorted(seconds) and resumed.summary["range_test_seconds"] > seconds[-1]
    assert resumed.summary["range_test_steps"] == whole.summary["range_test_steps"]
    for name in "range_test.csv", "range_trials.csv":
        assert (resumed.path / name).read_bytes() == (whole.path / name).read_bytes()
    assert_same_run(resumed, whole)


def test_range_test_alone_resumes_and_leaves_no_checkpoint(bench, cut):
    line = "range_test.steps=120 dataset.limit_train=300"
    run = cut(line, 30, "out", every_step=True, command="lr-range-test")
    said = bench(f"lr-range-test {line} output_dir=out")
    assert "Resuming the range test after step 31." in said.err and "max_lr" in said.out
    assert not (run.path / "checkpoint.pt").exists()


def test_state_of_another_type_than_the_weights_resumes_exactly(bench, cut, write_code):
    write_code(
        mine="""
import torch
class Precise(torch.optim.SGD):
    def step(self):
        for w in self.param_groups[0]["params"]:
            total = self.state[w].setdefault("total", torch.zeros_like(w, dtype=torch.float64))
            w.data -= 0.01 * total.mul_(0.9).add_(w.grad)
"""
    )
    line = "optimizer=mine.Precise trainer.epochs=2"
    cut(line, 1, "cut")
    assert_same_run(bench.train(line, "cut"), bench.train(line))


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


def test_force_keeps_the_old_result_until_the_new_one_is_whole_and_the_users_files(bench, cut):
    run = bench.train(SHORT, "out")
    started, _ = run.summary["started"], (run.path / "notes.txt").write_text("mine")
    with untouched(run.path):
        cut(f"{SHORT} force=true", 2, "out")
    assert "Resuming after epoch 2" in bench(f"train {SHORT} force=true output_dir=out").err
    assert [each.path for each in runs_in("out")] == [run.path] and run.summary["started"] > started
    assert (run.path / "notes.txt").read_text() == "mine"
    assert_same_run(run, bench.train(SHORT))


def test_force_starts_an_unfinished_run_afresh(bench, cut):
    cut(SHORT, 2, "out")
    assert "Resuming" not in bench(f"train {SHORT} force=true output_dir=out").err


def test_an_interrupted_forced_sweep_redoes_each_run_once(bench, cut):
    sweep = f"-m {SHORT} seed=0,1,2 force=true"
    bench(f"train {sweep} output_dir=out")
    cut(sweep, 6, "out")
    assert "1 skipped, 2 finished" in bench(f"train {sweep} output_dir=out").out
    assert "3 finished" in bench(f"train {sweep} output_dir=out").out


@pytest.mark.parametrize("keep_checkpoint", [True, False])
@pytest.mark.parametrize(
    "line, file",
    [
        (SHORT, "metrics.csv"),
        (SHORT, "config.yaml"),
        ("dataset=iris optimizer=pr", "simulations.csv"),
    ],
)
def test_all_commands_agree_on_a_truncated_file(bench, monkeypatch, line, file, keep_checkpoint):
    monkeypatch.setattr("bsbench.report.write.MAX_FIGURES", 0)
    run = bench.train(line, "out")
    whole = (run.path / file).read_text()
    for short in whole[:-4], "".join(whole.splitlines(keepends=True)[:-1]):
        (run.path / file).write_text(short.replace("force: fa", "force: "))
        if not keep_checkpoint:
            (run.path / "checkpoint.pt").unlink()
        for command in "runs out", "report out":
            assert re.search(f"damaged +{file} .* Run its command again", bench(command).out)
        assert "Restoring it" in bench(f"train {line} output_dir=out").err
        assert bench("runs out").out.endswith("1 finished\n")
    assert_same_run(run, bench.train(line))


def test_a_linked_folder_is_a_run_to_every_command(bench):
    run = bench.train(SHORT, "elsewhere")
    Path("out").mkdir()
    Path("out", run.path.name).symlink_to(run.path.absolute())
    Path("out/loop").symlink_to(".")
    assert "Skipped" in bench(f"train {SHORT} output_dir=out").out
    assert "1 finished" in bench("runs out").out and "adam" in bench("report out").out
    bench(f"train {SHORT} output_dir=out force=true")
    assert Path("out", run.path.name).is_symlink() and "forced_at" in run.summary


def test_naming_the_default_target_is_the_same_run(bench):
    Path("t.csv").write_text("x,y\n" + "".join(f"{n}.5,{'ab'[n % 2]}\n" for n in range(20)))
    line = f"train dataset=csv dataset.path=t.csv {SHORT}"
    bench(line)
    assert "Skipped" in bench(f"{line} dataset.target=y").out
    bench(f"{line} dataset.target=2 optimizer=sgd")
    assert bench("report").out.count("csv t.csv") == 1


def test_locked_run_is_left_alone_and_told_from_a_dead_one(bench, cut):
    run = cut(SHORT, 2, "out")
    (run.path / "summary.json").write_text(json.dumps(run.summary | {"status": "running"}))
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


def test_a_later_key_at_its_default_keeps_the_identity():
    assert deciding_settings({"seed": 0, "trainer": {"accumulate": 1}}) == {"seed": 0}
    assert deciding_settings({"trainer": {"accumulate": 2}}) == {"trainer.accumulate": 2}
    assert name_of("trainer.tensorboard=true trainer.workers=3") == name_of("")
    assert all(map(role_of, flatten(config_of("").plain())))


def test_names_of_stored_runs_do_not_drift():
    """If this fails for a new key, mark it ADDED. For a new revision, update the file."""
    expected = json.loads((Path(__file__).parent / "run_names.json").read_text())
    assert {line: name_of(f"{line} trainer.precision=fp32") for line in expected} == expected
