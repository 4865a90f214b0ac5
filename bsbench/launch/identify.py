"""The part of a run's identity that only its machine can tell: its data, and the user's code."""

from bsbench.config.schema import Config, Custom
from bsbench.custom.build import check_custom
from bsbench.custom.fingerprint import code_facts
from bsbench.custom.targets import targets_in
from bsbench.runs.identity import Facts
from bsbench.seeds import CPU
from bsbench.tasks import make_task
from bsbench.training import optimizer_spec
from bsbench.training.rehearsal import rehearse


def content_facts(config: Config) -> Facts:
    check_custom(config)  # before any data is read
    facts = {"data_fingerprint": make_task(config, CPU).fingerprint}
    for group in "task", "model", "optimizer":
        if isinstance(section := getattr(config, group), Custom):
            files = rehearse(config, optimizer_spec(config).build).files_read.get(group, [])
            targets = [section.target, *targets_in(group, section.arguments)]
            facts |= code_facts(group, targets, files)
    return facts
