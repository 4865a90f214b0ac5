"""Choose the devices that a run gets, and set up a process for them."""

import ctypes
import itertools
import os
import platform
import re
import warnings
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from bsbench.config.schema import Config, TableData
from bsbench.config.size import is_small, needs_no_gpu
from bsbench.errors import InputError
from bsbench.progress import warn

MALLOC_OPTIONS = {-3: 32 << 20, -1: 1 << 30}  # M_MMAP_THRESHOLD, M_TRIM_THRESHOLD
SLURM_GPUS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")  # set in a job that was given some


@dataclass(frozen=True)
class Hardware:
    accelerator: str
    count: int

    def device(self, index: int) -> torch.device:
        if self.accelerator == "cuda":
            return torch.device("cuda", gpu_number(index))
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
    for number, trouble in _unusable_gpus().items():
        warn(f"GPU {number} cannot be used: {trouble}")
    usable = torch.cuda.device_count() - len(_unusable_gpus())
    return {"cuda": usable, "mps": int(torch.backends.mps.is_available())}


def gpu_number(index: int) -> int:
    """Return CUDA's number for one of the GPUs that can be used."""
    usable = (number for number in itertools.count() if number not in _unusable_gpus())
    return next(itertools.islice(usable, index, None))


@cache
def _unusable_gpus() -> dict[int, str]:
    """Return why each GPU that torch counts and cannot use is so. This makes no CUDA context."""
    numbers = range(torch.cuda.device_count())
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        try:
            if numbers and not torch.cuda.is_available():
                raise RuntimeError(
                    complaints[0].message if complaints else "its driver is too old."
                )
            cards = [torch.cuda.get_device_capability(number) for number in numbers]
        except (RuntimeError, AssertionError) as error:
            return dict.fromkeys(numbers, " ".join(str(error).split()))
    built = re.findall(
        r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list() if cards else [])
    )
    return {
        number: f"this build of torch has no kernels for compute capability {card[0]}.{card[1]}."
        for number, card in enumerate(cards)
        if built  # a ROCm build has other names
        # Machine code runs within its generation, and PTX on any later card.
        and not any(
            (int(a), int(b)) <= card and (kind != "sm" or int(a) == card[0]) for kind, a, b in built
        )
    }


def resolve_hardware(config: Config) -> Hardware:
    is_table = isinstance(config.dataset, TableData)
    accelerator: str = config.trainer.accelerator
    present = {} if needs_no_gpu(config) else count_devices()
    if present.get("cuda") == 0 and any(map(os.getenv, SLURM_GPUS)):
        cause = next(iter(_unusable_gpus().values()), "this build of torch sees none.")
        raise InputError(f"Slurm gave this job a GPU, which cannot be used: {cause}")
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


def with_precision(config: Config, hardware: Hardware) -> Config:
    """Settle `trainer.precision=auto`: TF32 on a card that has it, as in a plain script."""
    if config.trainer.precision != "auto":
        return config
    uses_cuda = hardware.accelerator == "cuda" and not isinstance(config.dataset, TableData)
    has_tf32 = uses_cuda and torch.cuda.get_device_capability(gpu_number(0)) >= (8, 0)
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
    # With kernels that are chosen by timing, or that add in any order, a resumed run would differ.
    torch.backends.cudnn.deterministic = True
    if platform.libc_ver()[0] == "glibc":
        # By default malloc returns a step's activations to the system, and faults them in again.
        for option, size in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size)


@lru_cache(maxsize=1)
def use_threads(count: int) -> None:
    """Limit torch, the other libraries that are loaded, and those that will be."""
    os.environ["OMP_NUM_THREADS"] = str(count)
    threadpool_limits(count)
    torch.set_num_threads(count)
