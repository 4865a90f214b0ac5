"""The part of a run's identity that only its machine can tell: its data, and the user's code."""

from bsbench.config.schema import Config
from bsbench.custom.build import check_custom
from bsbench.custom.fingerprint import code_facts
from bsbench.custom.targets import section_targets
from bsbench.runs.identity import REVISIONS, Facts
from bsbench.seeds import CPU
from bsbench.tasks import make_task
from bsbench.training import optimizer_spec


def content_facts(config: Config) -> Facts:
    check_custom(config)  # before any data is read
    facts: Facts = {"data_fingerprint": make_task(config, CPU).fingerprint}
    for group, section in config.custom_sections.items():
        files = optimizer_spec(config).rehearsal.files_read.get(group, [])
        facts |= code_facts(group, section_targets(group, section), files)
        facts |= {
            f"{part}_revision": REVISIONS[part] for part in optimizer_spec(config).rehearsal.revised
        }
    return facts


def load_code_and_data(config: Config) -> None:
    """Do the slow part of `content_facts`, which builds neither a model nor an optimizer."""
    for group, section in config.custom_sections.items():
        code_facts(group, section_targets(group, section), [])
    _ = make_task(config, CPU).fingerprint
