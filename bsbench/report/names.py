"""Names for a report's files. People `\\input` these, so a name never passes to something else."""

import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bsbench.errors import InputError
from bsbench.report.groups import Task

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
        """`wanted` if that is free or already the owner's, and otherwise with a number."""
        digest = hashlib.sha256(repr(owner).encode()).hexdigest()[:16]
        for number in itertools.count(1):
            suffix = str(number) if always_numbered else f"_{number}" * (number > 1)
            if self.owners.setdefault(wanted + suffix, digest) == digest:
                return wanted + suffix
        raise AssertionError

    def of_tasks(self, tasks: Sequence[Task]) -> dict[Task, str]:
        """The oldest gets the plain name, so that a report made afresh agrees with the last."""

        def age(task: Task) -> str:
            # Format 1's reports numbered their tables in the order that they come in.
            is_old = any(run.summary["format"] == 1 for run in task.runs)
            return "" if is_old else min(run.started for run in task.runs)

        return {task: self.of(_plain_name(task), _owner(task)) for task in sorted(tasks, key=age)}

    def serialised(self) -> bytes:
        return json.dumps(self.owners, indent=1, sort_keys=True).encode()


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:60].strip("-") or "task"


def _plain_name(task: Task) -> str:
    return slug(f"{task.settings['dataset.name']}-{task.settings['model.name']}")


def _owner(task: Task) -> list:
    return sorted(task.settings.items())
