"""What every rank does for a run of one model: the range test, the loop and the run's files."""

from bsbench.config.plan import Job
from bsbench.config.schema import ImageData, TextData
from bsbench.custom.fingerprint import code_facts
from bsbench.data.catalog import source_for
from bsbench.data.splits import split_source
from bsbench.errors import RunError
from bsbench.progress import Progress, note
from bsbench.runs.files import append_csv, write_csv
from bsbench.runs.folder import RunFolder
from bsbench.runs.outcome import describe_scores
from bsbench.training.checkpoint import State, load_state, save_state
from bsbench.training.loop import Row, Training
from bsbench.training.network import Network, initial_model
from bsbench.training.range_test import bounds_of, run_range_test, with_bounds
from bsbench.training.world import World


def run_single(job: Job, folder: RunFolder, world: World) -> None:
    config = job.config
    assert isinstance(config.dataset, ImageData | TextData)
    source = source_for(config)
    if world.size > 1:  # each rank has read the user's files anew, perhaps after an edit
        recorded = world.from_leader(folder.read_summary() if world.is_leader else {})
        facts = code_facts(config) | {"data_fingerprint": source.fingerprint}
        if any(recorded.get(key, value) != value for key, value in facts.items()):
            raise RunError("Your code or data changed during this command. Run it again.")
    data = split_source(source, config.dataset, world.device)

    def fresh_network() -> Network:
        return Network(initial_model(config, data, config.seed), config, data, world)

    def record(**facts: object) -> None:
        if world.is_leader:
            folder.update_summary(**facts)

    saved = world.from_leader(
        load_state(folder.checkpoint, config.force) if world.is_leader else {}
    )
    sizes = {f"{name}_rows": size for name, size in data.sizes.items()}
    record(rows=sum(data.sizes.values()), **sizes)

    if config.range_test and not saved:
        saved = {"range_test": run_range_test(fresh_network, config, folder, world)}
        if job.command == "lr-range-test" or "max_lr" not in saved["range_test"]:
            record(**{"status": "finished"} | saved["range_test"])
            return
        if world.is_leader:
            save_state(folder.checkpoint, saved)

    found = saved.get("range_test", {})
    config = with_bounds(config, found)
    training = Training(fresh_network(), config, config.seed, saved)
    del saved  # it holds a second copy of the weights
    record(
        parameters=sum(weight.numel() for weight in training.network.model.parameters()),
        **bounds_of(config) | found,
    )
    _train(training, folder, found)
    if training.stop_reason == "diverged":
        record(status="diverged", diverged_epoch=len(training.history) + 1)
    else:
        record(status="finished", stop_reason=training.stop_reason)


def _train(training: Training, folder: RunFolder, found: State) -> None:
    is_leader, history = training.network.world.is_leader, training.history
    epochs, steps = training.config.trainer.epochs, training.stepper.steps_per_epoch

    def record_progress() -> None:
        seconds = sum(row["seconds"] for row in history)
        latest = history[-1] if history else {}
        folder.update_summary(
            **latest, total_seconds=seconds, progress=f"epoch {len(history)}/{epochs}"
        )

    def save(state: State) -> None:
        save_state(folder.checkpoint, state | {"range_test": found})
        record_progress()

    def log(row: Row) -> None:
        if is_leader:
            append_csv(folder.metrics, [row])
        progress.describe(f"epoch {row['epoch']}/{epochs}: {describe_scores(row)}")

    if is_leader:
        if history:
            note(f"Resuming after epoch {len(history)}.")
        elif folder.metrics.exists() and folder.metrics.stat().st_size:
            note("No epoch has a checkpoint; starting from epoch 1.")
        write_csv(folder.metrics, history)  # the log may be ahead of the checkpoint, or torn
        record_progress()
    with Progress("training", epochs * steps, len(history) * steps, shown=is_leader) as progress:
        training.run(save, progress.advance, log)
