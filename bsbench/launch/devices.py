"""Choose the devices that a run gets, and set up a process for them."""

import ctypes
import os
import platform
import re
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from bsbench.config.schema import Config, TableData
from bsbench.errors import InputError
from bsbench.progress import warn

MALLOC_OPTIONS = {-3: 32 << 20, -1: 1 << 30}  # M_MMAP_THRESHOLD, M_TRIM_THRESHOLD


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
    # A table's networks are too small to gain from a GPU.
    needs_no_gpu = accelerator == "cpu" or (accelerator == "auto" and is_table)
    present = {} if needs_no_gpu else count_devices()
    if accelerator == "auto":
        accelerator = next((kind for kind in present if present[kind]), "cpu")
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


def prepare_run(config: Config, device: torch.device) -> None:
    """Set up the device and the compiler for one run, in the process that will train it."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # By default cuDNN rounds a convolution's inputs to 10 bits, but not a matrix product's.
        is_tf32 = config.trainer.precision == "tf32"
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = is_tf32
    if config.trainer.compile or getattr(config.optimizer, "fused", False):
        torch.compiler.reset()  # or earlier jobs would use up its limit of recompilations


@cache
def prepare_process() -> None:
    """Tune torch and malloc. Call it before any tensor work, so threads inherit the settings."""
    torch.set_flush_denormal(True)  # denormals make an LSTM several times slower on a CPU
    torch.backends.cudnn.benchmark = True
    if platform.libc_ver()[0] == "glibc":
        # By default malloc returns a step's activations to the system, and faults them in again.
        for option, size in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size)
