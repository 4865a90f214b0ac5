import os
import signal
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import torch
from support import alive, assert_same_run, jobs_of, runs_in, wait_until

from bsbench.errors import Failure
from bsbench.launch import cluster, devices, job, pool
from bsbench.runs.outcome import Outcome

ENDLESS = "optimizer=adam trainer.epochs=100000"
TWO_WORKERS = "hydra/launcher=joblib hydra.launcher.n_jobs=2"
MINE = """
import os, torch

class Fine(torch.optim.SGD):
    pass

class Crash(torch.optim.SGD):
    def step(self):
        os._exit(3)
"""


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
    def on_a_gpu(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.\nA long explanation")

    worded = [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: out of memory",
    ]
    others = [Mock(side_effect=RuntimeError(text)) for text in worded]
    for exhaust in on_a_gpu, lambda *_: torch.empty(1 << 60, dtype=torch.uint8), *others:
        monkeypatch.setattr(job, "carry_out", exhaust)
        assert "trainer.batch_size=128" in bench.refusal("train", status=1)


def test_damaged_folder_is_listed_beside_the_rest(bench):
    bench("train -m optimizer=adam seed=0,1 trainer.epochs=1")
    (runs_in()[0].path / "summary.json").write_text("{")
    assert "1 damaged, 1 finished" in bench("runs").out


@pytest.mark.parametrize(
    "line, n_jobs, most",
    [
        ("model=resnet34 trainer.devices=1,2,1", -1, 1),
        ("dataset=mnist model=cnn", -1, pool.SMALL_RUNS_PER_GPU),
        ("model=resnet34", 6, 3),
        ("model=resnet8,resnet34", -1, pool.SMALL_RUNS_PER_GPU),
    ],
)
def test_a_gpu_has_as_many_workers_as_it_has_room_for(monkeypatch, line, n_jobs, most):
    """Idle ones count too, since their contexts stay on it."""
    for module in devices, pool:
        monkeypatch.setattr(module, "count_devices", lambda: {"cuda": 2})
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    jobs = jobs_of(f"optimizer=adam {line} 'seed=range(12)'")
    workers, finished, loads = pool.Pool(jobs, n_jobs), [], []
    monkeypatch.setattr(workers, "_start", lambda *its: pool.Worker(Mock(), Mock(), *its))
    workers.submit(jobs)
    while busy := workers._hand_out():
        held = Counter(gpu for worker in workers.workers for gpu in worker.gpus)
        loads.append(max(held.values()))
        for worker in busy:
            assert len(worker.gpus) == worker.job.config.trainer.devices
            if n_jobs < 0 and worker.job.config.model.name == "resnet34":
                assert all(held[gpu] == 1 for gpu in worker.gpus)
        finished.append(busy[-1].job)
        busy[-1].job = None
    assert len(finished) == len(jobs) and max(loads) == most


def test_workers_find_the_users_code_and_outlive_each_others_crash(bench, write_code):
    write_code(mine=MINE)
    line = f"train -m optimizer=mine.Crash,mine.Fine seed=0,1 trainer.epochs=1 {TWO_WORKERS}"
    result = bench(line)
    assert result.status == 1 and "2 failed, 2 finished" in result.out
    assert [run.summary["status"] for run in runs_in()] == ["failed"] * 2 + ["finished"] * 2


def test_slurm_jobs_ask_for_what_they_use_in_arrays_of_a_legal_size(monkeypatch):
    monkeypatch.setattr(cluster.shutil, "which", lambda _: "sbatch")
    monkeypatch.setattr(cluster, "MAX_ARRAY", 2)
    monkeypatch.setattr("submitit.AutoExecutor", submitit := Mock())
    submitit.return_value.submit_array.side_effect = lambda calls: [Mock() for _ in calls]
    jobs = jobs_of("dataset=cifar10,digits seed=0,1,2 trainer.devices=2 hydra/launcher=slurm")
    slurm = cluster.Cluster("slurm", Path())
    slurm.submit(jobs)
    while slurm.waiting:
        slurm._submit_array()
    asked = [call.kwargs for call in submitit.return_value.update_parameters.call_args_list]
    assert [(a.get("gpus_per_node"), a["cpus_per_task"], a["mem_gb"]) for a in asked] == [
        *[(2, 8, 32)] * 2,
        *[(None, 8, 32)] * 2,
    ]
    assert len(slurm.submitted) == 6


@pytest.mark.parametrize("launcher", [TWO_WORKERS, "hydra/launcher=submitit_local"])
def test_launchers_give_the_serial_results(bench, launcher):
    sweep = "train -m optimizer=adam seed=0,1 trainer.epochs=2"
    result = bench.in_new_process(f"{sweep} {launcher}")
    assert result.status == 0 and "2 finished" in result.out, result
    assert "Warning" not in result.err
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


def test_a_comparison_on_a_cluster_takes_one_job_for_each_search(bench):
    line = "compare optimizer=sgd,adamw dataset=digits trainer.steps=5 compare.seeds=1"
    line += " compare.trials=4 compare.speedup=false"
    result = bench(f"{line} hydra/launcher=submitit_local output_dir=cluster")
    assert result.status == 0, result.err
    # One more job times the optimizers.
    assert len(list(Path("cluster").rglob("*_result.pkl"))) == 3 < len(runs_in("cluster/trials"))
    bench(f"{line} hydra/launcher=basic output_dir=here")
    for name in "comparison.csv", "choices.csv":
        assert Path("cluster/report", name).read_text() == Path("here/report", name).read_text()


def test_a_run_that_stays_busy_is_not_asked_for_without_end(bench, monkeypatch):
    busy = Mock(return_value=Outcome("busy", "gone", failure=Failure("busy", "It is taken.")))
    monkeypatch.setattr("bsbench.launch.executor.run_job", busy)
    line = "optimizer=sgd,adamw dataset=digits compare.seeds=1 compare.trials=0"
    result = bench(f"compare {line} hydra/launcher=basic")
    assert result.status == 1 and "It is taken." in result.out and busy.call_count == 10
