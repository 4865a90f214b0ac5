"""One job from start to end: find its folder, take the lock, then skip, resume or run it."""

import glob
import platform
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache, partial
from importlib.metadata import version

import torch

from bsbench import interrupts
from bsbench.config.schema import Config, Job
from bsbench.custom import notebook
from bsbench.errors import Failure, InputError, RunError, blamed_line, is_out_of_memory
from bsbench.launch.devices import (
    Hardware,
    prepare_process,
    resolve_hardware,
    torchrun_size,
    with_precision,
)
from bsbench.launch.identify import content_facts
from bsbench.launch.ranks import lead_torchrun, run_in_ranks
from bsbench.launch.run import TensorBoardLogger, carry_out
from bsbench.launch.timing import measure_costs
from bsbench.progress import note, short_path, warn
from bsbench.runs.folder import BusyError, RunFolder
from bsbench.runs.identity import Facts, revisions, run_name
from bsbench.runs.migrate import earlier_folder
from bsbench.runs.outcome import Outcome
from bsbench.runs.reader import DamagedError, StoredRun, has_result, read_run, read_summary
from bsbench.runs.reference import unpack_run
from bsbench.runs.writer import (
    RunWriter,
    adopt_finished_rerun,
    drop_damaged_summary,
    mark_unfinished,
)
from bsbench.training import optimizer_spec
from bsbench.training.checkpoint import load_state
from bsbench.training.world import World


def run_job(job: Job, on_start: Callable[[str], object] = lambda _: None) -> Outcome:
    """Run a job, and give `on_start` its folder if it has work. Only an interruption raises."""
    prepare_process()
    notebook.defined.update(job.definitions)
    where, is_tuning = "", bool(job.config.dataset.val_fraction)
    try:
        if job.to_time:
            configs = {name: _settled(each).config for name, each in job.to_time.items()}
            return Outcome("finished", summary=measure_costs(configs))
        hardware = resolve_hardware(job.config)
        job = _settled(replace(job, config=with_precision(job.config, hardware)))
        facts = {"accelerator": hardware.accelerator, "world_size": hardware.count}
        facts |= content_facts(job.config)
        folder = _folder_of(job, facts)
        where = str(folder.path)
        if stored := _stand_in(job, folder):
            return Outcome("stored", str(stored.folder.path), stored.summary)
        with folder.locked():
            for each in folder, folder.rerun:
                if drop_damaged_summary(each):
                    note("This run's summary.json is damaged. Restoring it.")
            adopt_finished_rerun(folder)
            if done := _whole_result(job, folder):
                _add_missing_events(job, done)
                return Outcome("skipped", where, done.summary, is_tuning=is_tuning)
            working = _begin(job, facts, folder)
            on_start(str(working.path))
            _work(job, facts, working, hardware)
            if adopt_finished_rerun(folder):
                note("This run has replaced the earlier result.")
            summary = read_summary(folder)
            return Outcome(summary["status"], where, summary, is_tuning=is_tuning)
    except BusyError:
        return Outcome(
            "busy", where, failure=Failure("busy", "Another process is working on this run.")
        )
    except Exception as error:
        interrupts.check()
        failure = _failure(error, job.config)
        # A search can meet dozens of crashes, and the message names the line.
        if failure.kind == "crash" and job.purpose != "trial" and not isinstance(error, RunError):
            warn(traceback.format_exc())
        return Outcome("failed", where, failure=failure)


def _settled(job: Job) -> Job:
    return optimizer_spec(job.config).settled(job)


def _folder_of(job: Job, facts: Facts) -> RunFolder:
    path = job.config.output_dir / run_name(job, facts)
    return RunFolder(path if path.exists() else earlier_folder(job, facts, path) or path)


def _stand_in(job: Job, folder: RunFolder) -> StoredRun | None:
    """Return a run that ships with bsbench, unless this one is forced or has been begun here."""
    if not job.takes_reference or job.config.force or folder.path.exists():
        return None
    return unpack_run(job.config.optimizer.name, folder, job.purpose)


def _is_to_start_again(job: Job, folder: RunFolder) -> bool:
    """Return whether a run is forced. A resumed command does not force what it has begun."""
    return job.config.force and read_summary(folder).get("forced_at", "") != job.forced_at


def _whole_result(job: Job, folder: RunFolder) -> StoredRun | None:
    if not has_result(folder) or _is_to_start_again(job, folder):
        return None
    try:
        return read_run(folder)
    except DamagedError as error:
        note(f"This run is damaged: {error.fault}. Restoring it.")
        return None


def _add_missing_events(job: Job, run: StoredRun) -> None:
    if job.config.trainer.tensorboard and run.metrics and not run.folder.events:
        with closing(TensorBoardLogger(run.folder)) as logger:
            for values in zip(*run.metrics.values(), strict=True):
                logger.add(dict(zip(run.metrics, values, strict=True)))


def _begin(job: Job, facts: Facts, folder: RunFolder) -> RunFolder:
    """Return where to work. An earlier result stays until the one that replaces it is whole."""
    config = job.config
    if has_result(folder) and (_is_to_start_again(job, folder) or not folder.checkpoint.exists()):
        folder = folder.rerun
    note(f"Run: {short_path(folder.path)}")
    writer = RunWriter(folder)
    if _is_to_start_again(job, folder):
        writer.clear()
    elif shorter := _with_fewer_simulations(job, facts, folder):
        writer.start_from(shorter)
    writer.begin(
        config.plain(),
        command=job.command,
        **config.labels,
        seed=config.seed,
        reduced=bool(config.dataset.limit_train or config.dataset.limit_test),
        **facts | revisions(job, facts["accelerator"]),
        **_versions(),
        started=datetime.now(UTC).isoformat(timespec="milliseconds"),
        **{key: value for key in ("forced_at", "purpose") if (value := getattr(job, key))},
    )
    return folder


def _with_fewer_simulations(job: Job, facts: Facts, folder: RunFolder) -> RunFolder | None:
    """Return the furthest run that differs from this one only in having fewer simulations."""
    if job.config.simulations == 1 or folder.checkpoint.exists():
        return None
    found = []
    stem = folder.path.name.rpartition("-")[0]
    for other in map(RunFolder, folder.path.parent.glob(f"{glob.escape(stem)}-*")):
        with suppress(RunError):
            run = read_run(other)
            count = run.config["simulations"]
            twin = replace(job, config=job.config.replace(simulations=count))
            if count < job.config.simulations and run_name(twin, facts) == other.path.name:
                found.append((len(load_state(other.checkpoint).get("networks", [])), other.path))
    return RunFolder(max(found)[1]) if found and max(found)[0] else None


@cache
def _versions() -> dict[str, str]:
    return {
        "bsbench_version": version("bsbench"),
        "torch_version": str(torch.__version__),
        "python_version": platform.python_version(),
    }


def _work(job: Job, facts: Facts, folder: RunFolder, hardware: Hardware) -> None:
    work = partial(carry_out, job, facts, folder)
    try:
        if torchrun_size() and hardware.count > 1:
            lead_torchrun(work, hardware.accelerator)
        elif hardware.count > 1:
            run_in_ranks(work, [hardware.device(index) for index in range(hardware.count)])
        else:
            work(World(hardware.device(0)))
    except BaseException as error:
        has_failed = isinstance(error, Exception) and interrupts.received is None
        with suppress(RunError):  # a full disk must not hide the first error
            mark_unfinished(folder, _failure(error, job.config) if has_failed else None)
        raise
    finally:
        torch.cuda.empty_cache()  # the next job on this GPU may be another process's


def _failure(error: BaseException, config: Config) -> Failure:
    if is_out_of_memory(error):
        return Failure(
            "out of memory",
            f"Out of memory at trainer.batch_size={config.trainer.batch_size}. Split each batch "
            "with trainer.accumulate, spread it with trainer.devices, or use a smaller model.",
        )
    if isinstance(error, InputError | RunError):
        return Failure(error.kind, str(error).strip())
    if "DataLoader worker" in str(error):  # its message is the worker's whole traceback
        return Failure("crash", str(error).strip().splitlines()[-1])
    what = ": ".join(filter(None, [type(error).__name__, " ".join(str(error).split())]))
    return Failure("crash", f"{what} ({blamed_line(traceback.extract_tb(error.__traceback__))})")
