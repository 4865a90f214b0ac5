"""What decides a run's numbers, and the folder name that follows from it."""

import hashlib
import json
import re
from typing import Any

from bsbench.config.plan import Job
from bsbench.config.schema import BsadamConfig, CgConfig, Config, TableData
from bsbench.config.validate import flatten

# Raise a part's number with any change to it that changes results, even in the last digit.
# Only the runs that use that part are then new runs.
REVISIONS = {"shared": 1, "bsadam": 1, "range_test": 2, "conjugate_gradient": 1, "study": 1}

# A key added after the first release goes here, with the value that keeps the earlier behaviour.
# At that value it is left out, so stored runs keep their identity.
ADDED_KEYS: dict[str, Any] = {}

PLACES_AND_SWITCHES = {"data_dir", "output_dir", "force", "dataset.path"}
UNUSED_BY_RANGE_TEST = ("optimizer.", "scheduler", "simulations")


def deciding_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The config's share of the identity, as dotted keys."""
    return {
        key: value
        for key, value in flatten(settings).items()
        if key not in PLACES_AND_SWITCHES and (key, value) not in ADDED_KEYS.items()
    }


def revisions(config: Config) -> dict[str, int]:
    """Of the parts that this run uses, as its summary has them."""
    uses = {
        "bsadam": isinstance(config.optimizer, BsadamConfig) or config.range_test is not None,
        "range_test": config.range_test is not None,
        "conjugate_gradient": isinstance(config.optimizer, CgConfig),
        "study": isinstance(config.dataset, TableData),
    }
    used = {f"{part}_revision": REVISIONS[part] for part in uses if uses[part]}
    return {"revision": REVISIONS["shared"]} | used


def run_name(job: Job, facts: dict[str, Any]) -> str:
    """`facts` are the rest of the identity: fingerprints, and the devices as resolved."""
    config = job.config
    settings = deciding_settings(config.plain())
    del settings["trainer.accelerator"], settings["trainer.devices"]
    what = [config.optimizer.name, *_rates(config)]
    if job.command == "lr-range-test":
        settings = {k: v for k, v in settings.items() if not k.startswith(UNUSED_BY_RANGE_TEST)}
        settings |= config.trial_options
        what = ["range-test"]
    numbers = revisions(config)
    shared = numbers.pop("revision")
    # A part counts from its second revision, so that naming a new part renames no run.
    facts = facts | {key: number for key, number in numbers.items() if number > 1}
    identity = json.dumps([shared, job.command, settings, facts], sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()[:10]
    words = [config.dataset_label, config.model.name, *what, f"seed{config.seed}", digest]
    return re.sub(r"[^\w.+-]", "_", "-".join(words))


def _rates(config: Config) -> list[str]:
    keys = ("min_lr", "max_lr") if config.optimizer.name == "bsadam" else ("lr",)
    rates = {key: getattr(config.optimizer, key, None) for key in keys}
    return [f"{key.removesuffix('_lr')}{rate:g}" for key, rate in rates.items() if rate]
