"""What every rank does for a run: find the bounds if it needs them, train, and keep the files."""

import io
import math
from contextlib import closing
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from bsbench.config.schema import Config, Job
from bsbench.custom import notebook
from bsbench.data.folds import study_folds
from bsbench.errors import RunError
from bsbench.launch.devices import describe_hardware, prepare_run
from bsbench.launch.identify import content_facts
from bsbench.optim.bounds_search import RangeTest
from bsbench.optim.combined import MatrixSplit
from bsbench.progress import Progress, note
from bsbench.runs.folder import Row, RunFolder
from bsbench.runs.identity import Facts
from bsbench.runs.outcome import describe_scores
from bsbench.runs.writer import RunWriter, mark_unfinished
from bsbench.study.run import Study
from bsbench.tasks import make_task
from bsbench.tasks.base import Task
from bsbench.tasks.tables import TableTask
from bsbench.training.bounds import conclusion, run_range_test, with_bounds
from bsbench.training.checkpoint import State, load_state, serialised
from bsbench.training.clocks import CheckpointClock
from bsbench.training.loop import Training
from bsbench.training.world import World
from bsbench.watchdog import watchdog
lazy from bsbench.report.range_plot import range_figure


class NoWriter:
    """Stands in for the writer in the ranks that do not lead."""

    def __getattr__(self, _: str) -> Any:
        return lambda *_, **__: None


class TensorBoardLogger:
    def __init__(self, folder: RunFolder) -> None:
        from torch.utils.tensorboard import SummaryWriter  # noqa: PLC0415 (an optional extra)

        for path in folder.events:  # they may be ahead of the checkpoint
            path.unlink()
        self.events = SummaryWriter(str(folder.path), filename_suffix=".bsbench", flush_secs=10)

    def add(self, row: Row) -> None:
        step = row["epoch"] if math.isnan(row.get("step", math.nan)) else row["step"]
        for name, value in row.items():
            if name != "step":
                self.events.add_scalar(name, value, round(step))

    def close(self) -> None:
        self.events.close()


def carry_out(job: Job, facts: Facts, folder: RunFolder, world: World) -> None:
    """Do a run's work in a folder that has been begun, and whose lock is held."""
    config = job.config
    notebook.defined.update(job.definitions)
    prepare_run(config, world.device)
    # Each rank has read the user's files anew, perhaps after an edit.
    if world.size > 1 and any(
        facts[k] != v for k, v in content_facts(config).items() if "_source" not in k
    ):
        raise RunError("Your code or data changed during this command. Run it again.")
    writer: Any = RunWriter(folder) if world.is_leader else NoWriter()
    writer.take_over()
    is_users = "optimizer" in config.custom_sections
    saved = world.from_leader(
        load_state(folder.checkpoint, config.force, is_users) if world.is_leader else {}
    )

    on_stall = partial(mark_unfinished, folder)
    with (
        closing(make_task(config, world.device)) as task,
        closing(writer),
        watchdog(folder.path.name, config.trainer.stall_seconds, on_stall),
    ):
        description, sizes = task.describe()
        if description and world.is_leader:
            note(description)
        writer.record(
            **sizes, hardware=describe_hardware(world.device), threads=torch.get_num_threads()
        )

        if config.range_test and "range_test" not in saved:
            saved = {"range_test": _find_bounds(task, world, writer, saved.get("search", {}))}
            if job.command == "lr-range-test" or "max_lr" not in saved["range_test"]:
                writer.save(**{"status": "finished"} | _of_task(task) | saved["range_test"])
                writer.drop_checkpoint()  # of the search
                return
            writer.save_checkpoint(serialised(saved))
        config, bounds = with_bounds(config, saved.get("range_test", {}))
        writer.record(**saved.get("range_test", {}) | bounds)

        if config.is_study:
            writer.record(**_of_task(task, task.model(config.seed)))
            ending = Study(config, world, writer, saved).run()
            _add_loggers(config, writer)
        else:
            ending = _train(task, config, world, writer, saved, job.keeps_weights)
        writer.close()
        writer.save(**ending)
        if not job.keeps_weights:
            writer.drop_checkpoint()


def _train(
    task: Task, config: Config, world: World, writer: RunWriter, saved: State, keeps_weights: bool
) -> Row:
    """Train one model, and return how that ended, for the summary."""
    training = Training(task, config, config.seed, world, saved)
    found, budget = saved.get("range_test", {}), training.budget
    compiles = config.trainer.compile
    saved.clear()  # it holds a second copy of the weights

    def position() -> str:
        epochs, rest = divmod(training.step, budget.steps_per_epoch)
        if budget.epochs and not rest:
            return f"epoch {epochs}/{budget.epochs}"
        return f"step {training.step}/{budget.steps}"

    def totals() -> Row:
        rows = training.history
        return {
            "progress": position(),
            "total_seconds": sum(row["seconds"] for row in rows),
            "total_optimizer_seconds": sum(row.get("optimizer_seconds", math.nan) for row in rows),
            "optimizer_state_bytes": training.optimizer_bytes,
            "start_loss": training.method.start_loss,
        } | ({"compile_seconds": training.objective.compile_seconds} if compiles else {})

    if isinstance(training.method.optimizer, MatrixSplit) and world.is_leader:
        count = len(training.method.optimizer.pairs)
        note(f"{config.optimizer.name} takes {count} hidden matrices, and AdamW the other weights.")
    if "optimizer" in config.custom_sections and world.is_leader:
        note(_as_set_up(config, training.method.optimizer.param_groups))
    writer.replace_log(training.history)  # the log may be ahead of the checkpoint, or torn
    writer.save(**_of_task(task, training.objective.model), **totals())
    if world.is_leader:
        _add_loggers(config, writer)
        if training.step:
            note(f"Resuming after {position().partition('/')[0]}.")

    clock = CheckpointClock(training.objective.weights)
    is_tuning = bool(config.dataset.val_fraction)
    with Progress("training", budget.steps, training.step, shown=world.is_leader) as progress:
        for row in training.run():
            if row:
                writer.log(row)
                progress.describe(
                    f"{position()}: {describe_scores(row, task.metric.name, is_tuning)}"
                )
            if keeps_weights if training.stop_reason else world.leader_says(clock.is_due()):
                with clock.saving():
                    state = training.state()
                    if world.is_leader:
                        writer.save_checkpoint(serialised(state | {"range_test": found}))
                    if not training.stop_reason:
                        writer.save(**totals())
            progress.advance()

    if training.stop_reason != "diverged":
        return totals() | {"status": "finished", "stop_reason": training.stop_reason}
    epoch = math.ceil(training.step / budget.steps_per_epoch) if budget.epochs else None
    return totals() | {
        "status": "diverged",
        "diverged_epoch": epoch,
        "diverged_step": training.step,
    }


def _as_set_up(config: Config, groups: list[dict[str, Any]]) -> str:
    """Return what a user's optimizer runs with, which may come from its class or from a recipe."""

    def values(key: str) -> str:
        found = [f"{float(g[key]):g}" for g in groups if isinstance(g.get(key), Real | Tensor)]
        return " and ".join(list(dict.fromkeys(found))[:3])

    rate, decay = values("initial_lr") or values("lr"), values("weight_decay")
    schedule = config.scheduler.name if config.scheduler else "constant"
    return (
        f"{config.optimizer.name} runs with lr {rate or 'of its own'}, weight decay {decay or 0} "
        f"and the {schedule} schedule."
    )


def _of_task(task: Task, model: torch.nn.Module | None = None) -> Row:
    """Return the metric and the model's size. A user's task knows its metric from a model."""
    facts: Row = {"metric": task.metric.name, "higher_is_better": task.metric.higher_is_better}
    return (
        facts
        if model is None
        else facts | {"parameters": sum(map(torch.numel, model.parameters()))}
    )


def _add_loggers(config: Config, writer: RunWriter) -> None:
    if config.trainer.tensorboard:
        writer.add_logger(TensorBoardLogger(writer.folder))


def _find_bounds(task: Task, world: World, writer: RunWriter, saved: State) -> dict[str, Any]:
    def save(search: State) -> None:
        writer.save_checkpoint(serialised({"search": search}))

    config, seed = task.config, task.config.seed
    if config.is_study:  # from the first network's weights
        assert isinstance(task, TableTask)
        seed = next(study_folds(config, task.labels, range(1))).seed
    found = run_range_test(task, seed, world, saved, save)
    if world.is_leader:
        _keep_range_test(found, writer)
    concluded = conclusion(found, config)
    if found.chosen and world.is_leader:
        min_lr, max_lr = found.bounds
        note(f"Range test: min_lr {min_lr:g}, max_lr {max_lr:g}, in {found.steps:,} steps")
    return concluded


def _keep_range_test(found: RangeTest, writer: RunWriter) -> None:
    curve = [{"lr": lr, "loss": loss} for lr, loss in zip(found.rates, found.losses, strict=True)]
    trials = [trial._asdict() | {"chosen": int(trial is found.chosen)} for trial in found.trials]
    writer.write_range_test(curve, trials)
    image = io.BytesIO()
    range_figure(writer.folder, "Learning-rate range test").savefig(image, format="png", dpi=120)
    writer.write_range_plot(image.getbuffer())
