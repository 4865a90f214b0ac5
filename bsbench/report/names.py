"""Names for a report's files. People `\\input` these, so a name never passes to something else."""

import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bsbench.errors import InputError
from bsbench.report.sweep import Sweep
from bsbench.runs.migrate import naming_order
from bsbench.runs.table import task_settings

REGISTER = ".report-names"


class Names:
    def __init__(self, out: Path) -> None:
        self.path = out / REGISTER
        try:
            self.owners: dict[str, str] = (
                json.loads(self.path.read_bytes()) if self.path.exists() else {}
            )
        except (OSError, ValueError) as error:
            raise InputError(f"{self.path} is damaged. Delete it, and check each name.") from error

    def of(self, wanted: str, owner: Any, always_numbered: bool = False) -> str:
        """Return `wanted` if it is free or already the owner's, and otherwise add a number."""
        digest = hashlib.sha256(repr(owner).encode()).hexdigest()[:16]
        for number in itertools.count(1):
            suffix = str(number) if always_numbered else f"_{number}" * (number > 1)
            if self.owners.setdefault(wanted + suffix, digest) == digest:
                return wanted + suffix
        raise AssertionError

    def of_tasks(self, tasks: Sequence[Sweep]) -> dict[Sweep, str]:
        """Name the oldest task first, so that a report made afresh agrees with the last one."""
        return {
            task: self.of(
                slug(f"{task.settings['dataset.name']}-{task.settings['model.name']}"),
                sorted(task_settings(task.settings).items()),
            )
            for task in sorted(tasks, key=lambda task: min(map(naming_order, task.runs.summary)))
        }

    def serialised(self) -> bytes:
        return json.dumps(self.owners, indent=1, sort_keys=True).encode()


def slug(text: str, length: int = 60) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:length].strip("-") or "task"
