"""The CUDA and mps paths, as far as they can be followed without such a device."""

import warnings
from contextlib import nullcontext
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from support import BOUNDS, config_of
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bsbench.errors import InputError
from bsbench.launch import devices
from bsbench.launch.devices import (
    Hardware,
    count_devices,
    prepare_run,
    resolve_hardware,
    with_precision,
)
from bsbench.tasks import make_task
from bsbench.training import placing
from bsbench.training.bounds import run_range_test
from bsbench.training.clocks import Stopwatch
from bsbench.training.loop import Training
from bsbench.training.world import World

META, aten = torch.device("meta"), torch.ops.aten
MOVES = (aten._to_copy.default, aten.copy_.default, aten.index.Tensor)  # CUDA allows these a mix


class Strict(TorchDispatchMode):
    """Makes `meta` behave like a GPU: it mixes with no CPU tensor, and its numbers can be read."""

    def __init__(self):
        super().__init__()
        self.reads = 0

    def __torch_dispatch__(self, function, _, arguments=(), options=None):
        options = options or {}
        tensors = [t for t in tree_leaves((arguments, options)) if isinstance(t, torch.Tensor)]
        kinds = {tensor.device.type for tensor in tensors if tensor.ndim}
        assert len(kinds) < 2 or function in MOVES, f"{function} mixes devices"
        assert function is not aten.take.default, "mps lacks take"
        if tensors and tensors[0].is_meta:
            if function is aten._local_scalar_dense.default:
                self.reads += 1
                return 1.0 if tensors[0].is_floating_point() else 1
            if function is aten._to_copy.default and str(options.get("device")) == "cpu":
                self.reads += 1
                return torch.ones(tensors[0].shape, dtype=options.get("dtype") or tensors[0].dtype)
            if function is aten.equal.default:
                return True
        return function(*arguments, **options)


TINY = "dataset.limit_train=41 dataset.limit_test=5 trainer.batch_size=20 trainer.steps=1"
METHODS = [BOUNDS, "optimizer=sgdm trainer.clip_norm=1", "optimizer=muon", "optimizer=mpr+"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "model",
    [
        "mlp",
        "cnn dataset.augment=true",
        "resnet34",
        "senet34",
        "densenet121",
        "lstm",
        "transformer",
        "autoencoder",
        "mlp dataset=iris",
    ],
)
def test_no_tensor_is_on_the_wrong_device(toy_ptb, monkeypatch, model, method):
    monkeypatch.setattr("bsbench.models.resnet.STAGES", ((16, 1), (32, 1)))
    monkeypatch.setattr("bsbench.models.densenet.BLOCKS", (1, 1))
    monkeypatch.setattr("bsbench.optim.line_search.MAX_TRIALS", 2)  # no step is ever accepted
    data = {"lstm": toy_ptb, "transformer": "dataset=ptb"}.get(model, "dataset=digits")
    config = config_of(f"{data} model={model} {method} {TINY}")
    with Strict():
        training = Training(make_task(config, META), config, 0, World(META), {})
        rows = [row for row in training.run() if row]
    assert "test_loss" in rows[-1] and all(weight.is_meta for weight in training.objective.weights)


def test_the_guard_itself_and_the_range_test():
    config = config_of(f"{TINY} range_test.steps=10")
    with Strict():
        assert run_range_test(make_task(config, META), 0, World(META), {}, print).trials
        with pytest.raises(AssertionError, match="mixes devices"):
            torch.ones(2) + torch.ones(2, device=META)


def test_a_step_does_not_wait_for_the_device():
    config = config_of(f"{BOUNDS} trainer.clip_norm=1 trainer.steps=40 trainer.eval_every=40")
    with Strict() as strict:
        steps = Training(make_task(config, META), config, 0, World(META), {}).run()
        next(steps)
        before = strict.reads
        for _ in range(30):
            next(steps)
    assert strict.reads == before


def test_timing_on_cuda_waits_only_when_it_is_read(monkeypatch):
    events = []

    def event(**_):
        events.append(Mock(query=lambda: False, elapsed_time=lambda _: 250.0))
        return events[-1]

    monkeypatch.setattr(torch.cuda, "Event", event)
    stopwatch = Stopwatch(torch.device("cuda"))
    for _ in range(2):
        stopwatch.start()
        stopwatch.stop()
    assert not any(event.synchronize.called for event in events)
    assert stopwatch.lap() == 0.5 and stopwatch.lap() == 0


def old_driver():
    warnings.warn("The NVIDIA driver on your system is too old", stacklevel=1)
    return False


@pytest.mark.parametrize(
    "available, cards, reason",
    [
        (old_driver, [(8, 0)], "driver on your system is too old"),
        (lambda: True, [(6, 1)], "no kernels for compute capability 6.1"),
        (lambda: True, [(6, 1), (8, 0)], "GPU 0 cannot be used"),
        (lambda: True, [(8, 9)], None),
        (lambda: True, [(13, 0)], None),
    ],
)
def test_an_unusable_gpu_is_passed_over_or_stops_a_slurm_job(
    monkeypatch, capfd, available, cards, reason
):
    monkeypatch.setattr(devices, "count_devices", count_devices.__wrapped__)
    monkeypatch.setattr(devices, "_unusable_gpus", devices._unusable_gpus.__wrapped__)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "is_available", available)
    monkeypatch.setattr(torch.cuda, "get_device_capability", cards.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80", "sm_120", "compute_120"])
    config, has_none = config_of("model=resnet34"), reason and len(cards) == 1
    device = "cpu" if has_none else f"cuda:{len(cards) - 1}"
    assert str(resolve_hardware(config).device(0)) == device
    assert (reason or "") in capfd.readouterr().err
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    with pytest.raises(InputError, match=reason) if has_none else nullcontext():
        resolve_hardware(config)


def test_the_precision_is_named_truly_and_leaves_an_optimizer_s_products_alone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", Mock())
    for precision in "fp32", "tf32", "bf16":
        prepare_run(config_of(f"trainer.precision={precision}"), torch.device("cuda"))
        assert torch.backends.cudnn.allow_tf32 == (precision != "fp32")
        assert not torch.backends.cuda.matmul.allow_tf32
    for card, kind, name in (9, "cuda", "tf32"), (7, "cuda", "fp32"), (9, "cpu", "fp32"):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, card=card: (card, 0))
        assert with_precision(config_of(""), Hardware(kind, 1)).trainer.precision == name


@pytest.mark.parametrize(
    "line, on_cuda, on_a_mac",
    [
        ("dataset=digits", "cpu", "cpu"),
        ("dataset=mnist model=cnn", "cuda", "cpu"),
        ("model=transformer", "cuda", "cpu"),
        ("model=resnet34", "cuda", "mps"),
        ("dataset=digits model=mine.Net", "cuda", "mps"),
    ],
)
def test_small_runs_stay_on_the_cores_where_those_are_faster(monkeypatch, line, on_cuda, on_a_mac):
    for kind, expected in ("cuda", on_cuda), ("mps", on_a_mac):
        monkeypatch.setattr(devices, "count_devices", lambda kind=kind: {kind: 1})
        assert resolve_hardware(config_of(line)).accelerator == expected


def test_cudnns_lstm_is_kept_out_of_autocast(toy_ptb, monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "to", lambda module, *_, **__: module)
    monkeypatch.setattr(
        torch, "autocast", partial(lambda cast, _, **k: cast("cpu", **k), torch.autocast)
    )
    task = make_task(config_of(f"{toy_ptb} trainer.precision=bf16"), META)
    lstm = placing.placed(task.model(0), task, World(torch.device("cuda"))).lstm
    with torch.autocast("cuda"):
        assert lstm(torch.ones(3, 2, 8).bfloat16())[0].dtype == torch.float32


def test_the_parent_of_ranks_makes_no_cuda_context(bench, monkeypatch):
    monkeypatch.setattr(devices, "count_devices", lambda: {"cuda": 2})
    monkeypatch.setattr(torch.cuda, "_lazy_init", Mock(side_effect=AssertionError))
    monkeypatch.setattr(torch.cuda, "set_device", Mock(side_effect=AssertionError))
    monkeypatch.setattr("bsbench.launch.job.run_in_ranks", ranks := Mock())
    on_gpus = "trainer.devices=2 trainer.accelerator=cuda trainer.precision=tf32"
    bench(f"train optimizer=torch.optim.NAdam {on_gpus}")
    assert [str(device) for device in ranks.call_args.args[1]] == ["cuda:0", "cuda:1"]
