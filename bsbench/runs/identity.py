"""What decides a run's numbers, and the folder name that follows from it."""

import hashlib
import json
import re
from typing import Any

from bsbench.config.plan import Job
from bsbench.config.schema import Config
from bsbench.config.validate import flatten

# Raise this with any change to the code that changes results, even in the last digit.
REVISION = 1

# A key added after the first release goes here, with the value that keeps the earlier behaviour.
# At that value it is left out, so stored runs keep their identity.
ADDED_KEYS: dict[str, Any] = {}

PLACES_AND_SWITCHES = {"data_dir", "output_dir", "force", "dataset.path"}
UNUSED_BY_RANGE_TEST = ("optimizer.", "scheduler", "trainer.epochs", "simulations")


def deciding_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The config's share of the identity, as dotted keys."""
    return {
        key: value
        for key, value in flatten(settings).items()
        if key not in PLACES_AND_SWITCHES and (key, value) not in ADDED_KEYS.items()
    }


def run_name(job: Job, facts: dict[str, Any]) -> str:
    """`facts` are the rest of the identity: fingerprints, and the devices as resolved."""
    config = job.config
    settings = deciding_settings(config.plain())
    del settings["trainer.accelerator"], settings["trainer.devices"]
    what = [config.optimizer.name, *_rates(config)]
    if job.command == "lr-range-test":
        settings = {k: v for k, v in settings.items() if not k.startswith(UNUSED_BY_RANGE_TEST)}
        settings["weight_decay"] = config.optimizer.weight_decay
        what = ["range-test"]
    identity = json.dumps([REVISION, job.command, settings, facts], sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()[:10]
    words = [config.dataset_label, config.model.name, *what, f"seed{config.seed}", digest]
    return re.sub(r"[^\w.+-]", "_", "-".join(words))


def _rates(config: Config) -> list[str]:
    keys = ("min_lr", "max_lr") if config.optimizer.name == "bsadam" else ("lr",)
    rates = {key: getattr(config.optimizer, key, None) for key in keys}
    return [f"{key.removesuffix('_lr')}{rate:g}" for key, rate in rates.items() if rate]
