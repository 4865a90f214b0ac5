"""One job from start to end: find its folder, take the lock, then skip, resume or run it."""

import platform
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
import yaml

from bsbench import interrupts
from bsbench.config.plan import Job
from bsbench.config.schema import Config, TableData
from bsbench.custom.build import check_custom
from bsbench.custom.fingerprint import code_facts
from bsbench.data.catalog import source_for
from bsbench.errors import InputError, RunError
from bsbench.progress import note, short_path
from bsbench.runs.files import write_atomically
from bsbench.runs.folder import BusyError, RunFolder, Summary
from bsbench.runs.identity import revisions, run_name
from bsbench.runs.outcome import Outcome
from bsbench.runs.rerun import adopt_finished_rerun
from bsbench.study.run import run_study
from bsbench.training.devices import Hardware, prepare_process, resolve_hardware, torchrun_size
from bsbench.training.ranks import lead_torchrun, run_in_ranks
from bsbench.training.single import run_single
from bsbench.training.world import World


def run_job(
    job: Job, slots: Sequence[int] = (), on_start: Callable[[RunFolder], None] = lambda _: None
) -> Outcome:
    """`slots` are the GPUs to use, if not the first ones. Only an interruption is raised."""
    prepare_process()
    config, where = job.config, ""
    try:
        check_custom(config)
        code = code_facts(config)
        hardware, source = resolve_hardware(config), source_for(config)
        facts = {
            "accelerator": hardware.accelerator,
            "world_size": hardware.count,
            "data_fingerprint": source.fingerprint,
            **code,
        }
        folder = RunFolder(config.output_dir / run_name(job, facts))
        where = str(folder.path)
        with folder.locked():
            just_replaced = adopt_finished_rerun(folder)
            if folder.has_result() and (just_replaced or not config.force):
                return Outcome("skipped", where, folder.read_summary())
            working = folder.rerun if folder.has_result() else folder
            on_start(working)
            if source.description:
                note(source.description)
            _begin(job, working, facts | {"classes": source.classes}, hardware)
            _work(job, working, hardware, slots or range(hardware.count))
            adopt_finished_rerun(folder)
            summary = folder.read_summary()
            return Outcome(summary["status"], where, summary)
    except BusyError:
        return Outcome("busy", where, error="Another process is working on this run.")
    except Exception as error:
        interrupts.check()
        if not isinstance(error, InputError | RunError | torch.OutOfMemoryError):
            note(traceback.format_exc())
        message = _one_line(error, config)
        return Outcome("failed", where, error=message, bad_input=isinstance(error, InputError))


def _begin(job: Job, folder: RunFolder, facts: Summary, hardware: Hardware) -> None:
    config = job.config
    note(f"Run: {short_path(folder.path)}")
    folder.path.mkdir(exist_ok=True)
    write_atomically(folder.config, yaml.safe_dump(config.plain(), sort_keys=False))
    folder.update_summary(
        status="running",
        error=None,
        command=job.command,
        dataset=config.dataset_label,
        model=config.model.name,
        optimizer=config.optimizer.name,
        seed=config.seed,
        reduced=bool(config.dataset.limit_train or config.dataset.limit_test),
        **facts,
        **revisions(config),
        bsbench_version=version("bsbench"),
        torch_version=str(torch.__version__),
        python_version=platform.python_version(),
        hardware=hardware.describe(),
        threads=torch.get_num_threads(),
        started=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def _work(job: Job, folder: RunFolder, hardware: Hardware, slots: Sequence[int]) -> None:
    devices = [hardware.device(slot) for slot in slots]
    if hardware.accelerator == "cuda":
        torch.cuda.set_device(devices[0])
    try:
        if isinstance(job.config.dataset, TableData):
            run_study(job, folder, devices[0])
        elif torchrun_size():
            lead_torchrun(partial(run_single, job, folder), hardware.accelerator)
        elif hardware.count > 1:
            run_in_ranks(partial(run_single, job, folder), devices)
        else:
            run_single(job, folder, World(devices[0]))
    except BaseException as error:
        ending: dict[str, Any] = {"status": "interrupted"}  # also submitit's exit, to requeue
        if isinstance(error, Exception) and interrupts.received is None:
            ending = {"status": "failed", "error": _one_line(error, job.config)}
        with suppress(RunError):  # a full disk must not hide the first error
            if not folder.has_result():
                folder.update_summary(**ending)
        raise
    finally:
        torch.cuda.empty_cache()  # the next job on this GPU may be another process's


def _one_line(error: Exception, config: Config) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return (
            f"Out of GPU memory at trainer.batch_size={config.trainer.batch_size}. Lower it, "
            "spread it with trainer.devices, or try trainer.precision=bf16."
        )
    text = " ".join(str(error).split())
    return text if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {text}"
