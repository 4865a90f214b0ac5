"""Run one piece of work in several processes: ones that we start, or torchrun's."""

import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NoReturn

import torch

from bsbench import progress
from bsbench.errors import (
    DiedError,
    InputError,
    RankError,
    RunError,
    cause_of_death,
    is_out_of_memory,
)
from bsbench.launch.devices import prepare_process, use_threads
from bsbench.processes import start_process
from bsbench.training.world import World

type Work = Callable[[World], None]
# A dead rank is noticed by whoever started it, so this only has to outlast the slowest live one.
TIMEOUT = timedelta(hours=6)


def run_in_ranks(work: Work, devices: Sequence[torch.device]) -> None:
    """Start a process per device and wait. The first error in any of them is raised here."""
    threads, processes = max(torch.get_num_threads() // len(devices), 1), []
    with tempfile.TemporaryDirectory(prefix="bsbench-") as name:
        scratch = Path(name)
        try:
            for rank in range(len(devices)):
                processes.append(start_process(_rank_main, work, devices, rank, threads, scratch))
            while running := [p.sentinel for p in processes if p.exitcode is None]:
                if any(process.exitcode for process in processes):
                    break
                wait(running, timeout=1)
            exit_codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.join()
        if any(exit_codes):
            raise _root_cause(exit_codes, scratch)


def _root_cause(exit_codes: list[int | None], scratch: Path) -> Exception:
    """Return the first error. The other ranks then fail too, for their lost connection."""
    reports = sorted(scratch.glob("error-*"))
    for rank, code in enumerate(exit_codes):
        if code and not any(report.name.endswith(f"-{rank}") for report in reports):
            return DiedError(f"Rank {rank} {cause_of_death(code)}.")
    error, details = pickle.loads(reports[0].read_bytes())
    if details:
        progress.warn(details)
    return error


def _rank_main(
    work: Work, devices: Sequence[torch.device], rank: int, threads: int, scratch: Path
) -> None:
    # These ranks share a machine, so they have no reason to listen on the network.
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, socket.if_nameindex()[0][1])
    _quieten_torch()
    try:
        use_threads(threads)
        own_gpu = devices[0].type == "cuda" and len(set(devices)) == len(devices)
        store = torch.distributed.FileStore(str(scratch / "store"), len(devices))
        work(_join(devices[rank], own_gpu, store=store, rank=rank, world_size=len(devices)))
        torch.distributed.barrier()
    except Exception as error:
        _report(error, rank, scratch)
        os._exit(1)
    os._exit(0)  # everything is on disk, and tearing a process group down can hang


def _report(error: Exception, rank: int, scratch: Path) -> None:
    stamp, details = time.time_ns(), ""
    if is_out_of_memory(error):
        error = MemoryError()
    elif not isinstance(error, InputError | RunError):
        details = traceback.format_exc()
        error = RankError(f"Rank {rank} failed with {type(error).__name__}: {error}")
    partial = scratch / f"partial-{rank}"
    partial.write_bytes(pickle.dumps((error, details)))
    partial.rename(scratch / f"error-{stamp}-{rank}")


def _join(device: torch.device, own_gpu: bool, **group: Any) -> World:
    prepare_process()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not torch.distributed.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if own_gpu else "gloo"
        torch.distributed.init_process_group(backend, timeout=TIMEOUT, **group)
    return World(device, torch.distributed.get_rank(), torch.distributed.get_world_size())


def _quieten_torch() -> None:
    # Otherwise DDP warns in every rank that find_unused_parameters found none.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")


def _torchrun_world(accelerator: str = "cpu") -> World:
    """Join torchrun's process group, which serves a whole sweep, as a second one can hang."""
    _quieten_torch()
    local_rank = int(os.environ["LOCAL_RANK"])
    device = torch.device("cuda", local_rank) if accelerator == "cuda" else torch.device("cpu")
    return _join(device, own_gpu=torch.cuda.is_available())


def lead_torchrun(work: Work | None, accelerator: str = "cpu") -> None:
    """Rank 0 runs the sweep and hands each piece of work to the others. None dismisses them."""
    _torchrun_world().from_leader((work, accelerator))
    if work is not None:
        work(_torchrun_world(accelerator))


def follow_torchrun() -> None:
    while True:
        orders: tuple[Any, Any] = _torchrun_world().from_leader((None, None))
        work, accelerator = orders
        if work is None:
            leave_torchrun(0)
        work(_torchrun_world(accelerator))


def leave_torchrun(status: int) -> NoReturn:
    """Exit at once, since gloo's threads can abort an interpreter that is shutting down."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
