"""Choose the devices that a run gets, and set up a process for them."""

import ctypes
import os
import platform
import re
import warnings
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import torch

from bsbench.config.schema import Config, Custom, Lstm, TableData, TextData, Transformer
from bsbench.errors import InputError
from bsbench.progress import warn

MALLOC_OPTIONS = {-3: 32 << 20, -1: 1 << 30}  # M_MMAP_THRESHOLD, M_TRIM_THRESHOLD
SMALL_MODELS, SMALL_BATCH = ("mlp", "cnn", "autoencoder", "resnet8"), 512
SMALL_TEXT_WORK = 1 << 27  # layers × width² × the tokens of a batch


@dataclass(frozen=True)
class Hardware:
    accelerator: str
    count: int

    def device(self, index: int) -> torch.device:
        if self.accelerator == "cuda":
            return torch.device("cuda", index)
        return torch.device(self.accelerator)


@cache
def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


def torchrun_size() -> int | None:
    """Return how many processes torchrun started, or None if it did not start this one."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


@cache
def count_devices() -> dict[str, int]:
    """Count the CUDA and mps devices that this build of torch can use."""
    gpus = torch.cuda.device_count()
    if gpus and (trouble := _cuda_trouble(gpus)):
        warn(
            f"This machine's GPU cannot be used, which leaves the CPU: {' '.join(trouble.split())}"
        )
        gpus = 0
    return {"cuda": gpus, "mps": int(torch.backends.mps.is_available())}


def _cuda_trouble(gpus: int) -> str:
    """Return why the GPUs that torch counts are unusable, or "". This makes no CUDA context."""
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        try:
            if not torch.cuda.is_available():
                return (
                    str(complaints[0].message) if complaints else "its driver does not suit torch."
                )
            cards = {torch.cuda.get_device_capability(index) for index in range(gpus)}
        except (RuntimeError, AssertionError) as error:
            return str(error)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for card in cards if built else ():  # a ROCm build has other names
        # Machine code runs within its generation, and PTX on any later card.
        if not any(
            (int(a), int(b)) <= card and (kind != "sm" or int(a) == card[0]) for kind, a, b in built
        ):
            return f"this build of torch has no kernels for compute capability {card[0]}.{card[1]}."
    return ""


def resolve_hardware(config: Config) -> Hardware:
    is_table = isinstance(config.dataset, TableData)
    accelerator: str = config.trainer.accelerator
    is_tiny = is_table or (config.dataset.name == "digits" and is_small(config))
    needs_no_gpu = accelerator == "cpu" or (accelerator == "auto" and is_tiny)
    present = {} if needs_no_gpu else count_devices()
    if accelerator == "auto":
        # Small runs can share a CUDA device. On a Mac, one to a core is the faster way.
        kinds = ["cuda"] if is_small(config) else ["cuda", "mps"]
        accelerator = next((kind for kind in kinds if present.get(kind)), "cpu")
    if accelerator == "mps" and is_table:
        raise InputError("Tables need float64, which mps lacks. Use trainer.accelerator=cpu.")
    if present.get(accelerator) == 0:
        raise InputError(
            f"trainer.accelerator={accelerator}, but this machine has no such device that torch "
            "can use. Did you mean trainer.accelerator=cpu?"
        )

    count = config.trainer.devices
    if is_table:
        return Hardware(accelerator, 1)  # its blocks use every core, and need no DDP
    if count == "all":
        count = present.get(accelerator, 1)
    if started := torchrun_size():
        count = started
    elif count > present.get(accelerator, count):
        raise InputError(
            f"trainer.devices={count}, but this machine has {present[accelerator]} {accelerator} "
            f"device(s). Did you mean trainer.devices={present[accelerator]}?"
        )
    return Hardware(accelerator, count)


def is_small(config: Config) -> bool:
    """Return whether a run would leave a GPU mostly idle. A user's model is taken to be large."""
    model, batch = config.model, config.trainer.batch_size or 0
    if isinstance(model, Transformer | Lstm):
        assert isinstance(config.dataset, TextData)
        width = model.width if isinstance(model, Transformer) else model.units
        return model.layers * width**2 * batch * config.dataset.window <= SMALL_TEXT_WORK
    return not isinstance(model, Custom) and model.name in SMALL_MODELS and batch <= SMALL_BATCH


def with_precision(config: Config, hardware: Hardware) -> Config:
    """Settle `trainer.precision=auto`: TF32 on a card that has it, as in a plain script."""
    if config.trainer.precision != "auto":
        return config
    uses_cuda = hardware.accelerator == "cuda" and not isinstance(config.dataset, TableData)
    has_tf32 = uses_cuda and torch.cuda.get_device_capability(0) >= (8, 0)
    return config.with_keys({"trainer.precision": "tf32" if has_tf32 else "fp32"})


def prepare_run(config: Config, device: torch.device) -> None:
    """Set up the device and the compiler for one run, in the process that will train it."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = config.trainer.precision != "fp32"
    if config.trainer.compile or getattr(config.optimizer, "fused", False):
        _keep_kernels_for(config.model_dump_json(include={"task", "dataset", "model", "trainer"}))


@lru_cache(maxsize=1)
def _keep_kernels_for(task: str) -> None:
    """Drop compiled code when the task changes, or it would use up the limit of recompilations."""
    torch.compiler.reset()


@cache
def prepare_process() -> None:
    """Tune torch and malloc. Call it before any tensor work, so threads inherit the settings."""
    torch.set_flush_denormal(True)  # denormals make an LSTM several times slower on a CPU
    torch.backends.cudnn.benchmark = True
    if platform.libc_ver()[0] == "glibc":
        # By default malloc returns a step's activations to the system, and faults them in again.
        for option, size in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size)
