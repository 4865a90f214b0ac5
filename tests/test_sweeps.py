import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from support import alive, assert_same_run, runs_in, wait_until

from bsbench.sweep import job
from bsbench.sweep.slots import claim_slots

ENDLESS = "optimizer=adam trainer.epochs=100000"
TWO_WORKERS = "hydra/launcher=joblib hydra.launcher.n_jobs=2"


def training_runs():
    return [path for path in Path().glob("results/runs/*/metrics.csv") if path.stat().st_size]


def test_failures_do_not_stop_the_others(bench):
    result = bench("train -m range_test.steps=300,3,4,301 trainer.epochs=1")
    assert result.status == 1 and "2 finished, 2 failed" in result.out
    assert "steps=3 is too few" in result.out and "steps=4 is too few" in result.out
    assert "steps=3 is too few" in bench("runs").out
    assert (
        "2 skipped, 2 failed" in bench("train -m range_test.steps=300,3,4,301 trainer.epochs=1").out
    )


def test_out_of_memory_names_the_batch_size(bench, monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.\nA long explanation")

    monkeypatch.setattr(job, "run_single", exhaust)
    assert "trainer.batch_size=128" in bench.refusal("train", status=1)


def test_damaged_folder_is_listed_beside_the_rest(bench):
    bench("train -m optimizer=adam seed=0,1 trainer.epochs=1")
    (runs_in()[0].path / "summary.json").write_text("{")
    assert "1 damaged, 1 finished" in bench("runs").out


def test_jobs_of_unequal_length_never_share_a_device():
    busy, used = set(), set()

    def work(wanted, seconds):
        with claim_slots(Path(), wanted, available=2) as slots:
            assert len(slots) == wanted and not busy & set(slots)
            busy.update(slots)
            used.update(slots)
            time.sleep(seconds)
            busy.difference_update(slots)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [1, 1, 1, 2, 1, 1], [0.4, 0.05, 0.05, 0.05, 0.2, 0.05]))
    assert used == {0, 1}


@pytest.mark.parametrize("launcher", [TWO_WORKERS, "hydra/launcher=submitit_local"])
def test_launchers_give_the_serial_results(bench, launcher):
    sweep = "train -m optimizer=adam seed=0,1 trainer.epochs=2"
    result = bench.in_new_process(f"{sweep} {launcher}")
    assert result.status == 0 and "2 finished" in result.out, result
    assert [path.name for path in Path().iterdir()] == ["results"]
    bench(f"{sweep} output_dir=serial")
    for one, other in zip(runs_in(), runs_in("serial"), strict=True):
        assert_same_run(one, other)


@pytest.mark.parametrize(
    "line, started, stop",
    [
        (f"seed=0,1,2 {TWO_WORKERS}", 2, signal.SIGINT),
        ("seed=0,1 trainer.devices=2", 1, signal.SIGTERM),
        ("seed=0 hydra/launcher=submitit_local", 1, signal.SIGTERM),
    ],
)
def test_stopping_leaves_no_process(bench, line, started, stop):
    process = bench.start(f"train -m {ENDLESS} {line}")
    wait_until(lambda: len(training_runs()) == started)
    family = process.children(recursive=True)
    bench.children += family
    if stop == signal.SIGINT:
        os.killpg(process.pid, stop)  # as a terminal does
    else:
        process.send_signal(stop)
    _, err = process.communicate(timeout=20)
    assert process.returncode == 128 + stop and "Traceback" not in err, err
    wait_until(lambda: not any(map(alive, family)), seconds=10)
    assert [run.summary["status"] for run in runs_in()] == ["interrupted"] * started


def test_preempted_job_is_requeued_and_resumes(bench):
    line = (
        "train -m optimizer=adam trainer.epochs=1500 dataset.limit_train=256 dataset.limit_test=9"
    )
    process = bench.start(f"{line} hydra/launcher=submitit_local")
    wait_until(training_runs)
    [worker] = [p for p in process.children(recursive=True) if not p.children()]
    psutil.Process(worker.pid).send_signal(signal.SIGUSR2)
    out, err = process.communicate(timeout=200)
    assert process.returncode == 0 and "1 finished" in out, err
    assert "requeu" in "".join(log.read_text() for log in Path().rglob("*_log.out")).lower()
    assert runs_in()[0].metrics.epoch.tolist() == list(range(1, 1501))
