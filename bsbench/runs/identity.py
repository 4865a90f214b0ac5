"""What decides a run's numbers, and the folder name that follows from it."""

import hashlib
import json
import re
from typing import Any

from bsbench.config.roles import Settings, deciding_settings, default_of, role_of
from bsbench.config.schema import (
    BsadamConfig,
    CgConfig,
    Cnn,
    Config,
    DeepCnn,
    Job,
    Lstm,
    Role,
    TableData,
)

# Raise a part's number with any change to it that changes results, even in the last digit.
# Only the runs that use that part are then new runs.
REVISIONS = {
    "shared": 1,
    "study": 1,
    "block": 3,
    "cuda": 3,
    "lstm": 2,
    "bsadam": 1,
    "range_test": 3,
    "conjugate_gradient": 1,
    "closure": 2,
    "muon_convolutions": 2,
    "marked_groups": 2,
}

# Beside the settings, these decide a run's numbers. They are known once a job is on its machine,
# and its summary has them.
FACTS = {
    **dict.fromkeys(["data_fingerprint", "task_code", "model_code"], Role.TASK),
    **dict.fromkeys(["revision", "study_revision", "cuda_revision", "lstm_revision"], Role.TASK),
    **dict.fromkeys(["accelerator", "world_size", "optimizer_code", "scheduler_code"], Role.METHOD),
    **dict.fromkeys(["bsadam_revision", "range_test_revision"], Role.METHOD),
    **dict.fromkeys(
        [
            "conjugate_gradient_revision",
            "block_revision",
            "closure_revision",
            "marked_groups_revision",
            "muon_convolutions_revision",
        ],
        Role.METHOD,
    ),
}

UNUSED_BY_RANGE_TEST = ("optimizer.", "scheduler", "simulations")

Facts = dict[str, Any]


def revisions(job: Job, accelerator: str | None) -> dict[str, int]:
    """Return the revisions of the parts that this run uses, as its summary has them."""
    config, command = job.config, job.command
    uses = {
        "study": isinstance(config.dataset, TableData),
        "block": accelerator == "cpu" and config.trains_in_blocks and command == "train",
        "cuda": accelerator == "cuda" and not isinstance(config.dataset, TableData),
        "lstm": accelerator == "cpu" and isinstance(config.model, Lstm),
        "bsadam": isinstance(config.optimizer, BsadamConfig) or config.range_test is not None,
        "range_test": config.range_test is not None,
        "conjugate_gradient": isinstance(config.optimizer, CgConfig),
        "muon_convolutions": config.optimizer.name == "muon"
        and isinstance(config.model, Cnn | DeepCnn),
        "closure": getattr(config.optimizer, "closure", False),
    }
    used = {f"{part}_revision": REVISIONS[part] for part in uses if uses[part]}
    return {"revision": REVISIONS["shared"]} | used


def run_name(job: Job, facts: Facts) -> str:
    """Return the folder's name. How a file was read shows only in the data's fingerprint."""
    config = job.config.plain()
    for key in config["dataset"]:
        if role_of(f"dataset.{key}") is Role.READING:
            config["dataset"][key] = default_of(f"dataset.{key}")
    return name_of(job, deciding_settings(config), facts)


def name_of(job: Job, settings: Settings, facts: Facts) -> str:
    config = job.config
    what = [config.optimizer.name, *_rates(config)]
    if job.command == "lr-range-test":
        unused = {k for k in settings if k.startswith(UNUSED_BY_RANGE_TEST)} - {
            "optimizer.decay_on"
        }
        settings = {key: value for key, value in settings.items() if key not in unused}
        settings |= config.trial_options
        what = ["range-test"]
    numbers = revisions(job, facts.get("accelerator"))
    shared = numbers.pop("revision")
    facts = {key: value for key, value in facts.items() if key in FACTS}
    # A part counts from its second revision, so that naming a new part renames no run.
    facts |= {key: number for key, number in numbers.items() if number > 1}
    identity = json.dumps([shared, job.command, settings, facts], sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()[:10]
    words = [config.labels["dataset"], config.labels["model"], *what, f"seed{config.seed}", digest]
    return re.sub(r"[^\w.+-]", "_", "-".join(filter(None, words)))


def _rates(config: Config) -> list[str]:
    keys = ("min_lr", "max_lr") if isinstance(config.optimizer, BsadamConfig) else ("lr",)
    rates = {key: getattr(config.optimizer, key, None) for key in keys}
    return [f"{key.removesuffix('_lr')}{rate:g}" for key, rate in rates.items() if rate]
