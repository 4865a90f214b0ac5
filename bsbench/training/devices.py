"""Which devices a run gets, and how a process is set up for them."""

import ctypes
import os
import platform
from dataclasses import dataclass
from pathlib import Path

import torch

from bsbench.config.schema import Config, TableData, TextData
from bsbench.errors import InputError

MALLOC_OPTIONS = {-3: 32 << 20, -1: 1 << 30}  # M_MMAP_THRESHOLD, M_TRIM_THRESHOLD


@dataclass(frozen=True)
class Hardware:
    accelerator: str
    count: int

    def device(self, index: int) -> torch.device:
        if self.accelerator == "cuda":
            return torch.device("cuda", index)
        return torch.device(self.accelerator)

    def describe(self) -> str:
        if self.accelerator == "cuda":
            return torch.cuda.get_device_name()
        cpuinfo = Path("/proc/cpuinfo")
        lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
        names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
        return names[0] if names else platform.machine()


def torchrun_size() -> int | None:
    """How many processes torchrun started, if it started this one."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


def count_devices() -> dict[str, int]:
    return {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}


def resolve_hardware(config: Config) -> Hardware:
    is_table = isinstance(config.dataset, TableData)
    present = count_devices()
    accelerator: str = config.trainer.accelerator
    if accelerator == "auto":
        # A table's networks are too small to gain from a GPU.
        accelerator = next((kind for kind in present if present[kind] and not is_table), "cpu")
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
    if isinstance(config.dataset, TextData) and count > (config.trainer.batch_size or 0):
        raise InputError(f"Text on {count} devices needs trainer.batch_size={count} or more.")
    return Hardware(accelerator, count)


def prepare_process() -> None:
    """Call before any tensor work: torch's threads inherit the denormal mode when they start."""
    torch.set_flush_denormal(True)  # denormals make an LSTM several times slower on a CPU
    torch.backends.cudnn.benchmark = True
    if platform.libc_ver()[0] == "glibc":
        # By default malloc returns each step's activations to the system and faults them in
        # again, which can take longer than the arithmetic.
        for option, size in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size)
