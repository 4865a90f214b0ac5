"""An executor gets jobs run. This one runs them here, and the others derive from it."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

from bsbench import interrupts
from bsbench.config.schema import Job
from bsbench.custom import notebook
from bsbench.errors import Failure, RunError
from bsbench.launch.job import run_job
from bsbench.runs.folder import BusyError, RunFolder
from bsbench.runs.outcome import Outcome
from bsbench.runs.writer import mark_unfinished

SECONDS_TO_DIE = 5.0


class Executor:
    """Runs jobs one after another, here. Leaving its `with` block stops whatever is under way."""

    def __init__(self) -> None:
        self.waiting: deque[Job] = deque()
        self.numbers: dict[Job, int] = {}
        self.under_way: dict[Job, str] = {}  # with their folders
        self.stopped: dict[Job, Outcome] = {}

    def submit(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            job.definitions.update(notebook.defined)
            self.waiting.append(job)
            self.numbers.setdefault(job, len(self.numbers) + 1)

    def withdraw(self, jobs: Iterable[Job]) -> set[Job]:
        """Take back those of some jobs that have not started, and return them."""
        taken = set(jobs).intersection(self.waiting)
        self.waiting = deque(job for job in self.waiting if job not in taken)
        return taken

    def outcomes(self) -> Iterator[tuple[Job, Outcome]]:
        """Yield the jobs as they end, until none is left. More may be submitted meanwhile."""
        while self.waiting:
            interrupts.check()
            job = self.waiting.popleft()
            outcome = run_job(job, partial(self.under_way.__setitem__, job))
            self.under_way.pop(job, None)
            yield job, outcome

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel()
        for job in list(self.under_way):
            self.stopped[job] = self._settle(job)

    def _cancel(self) -> None:
        pass

    def _settle(self, job: Job, failure: Failure | None = None) -> Outcome:
        """Record in its folder that a job will never report back, as it failed or was stopped."""
        if where := self.under_way.pop(job, ""):
            folder = RunFolder(Path(where))
            with suppress(BusyError, RunError), folder.locked(wait=SECONDS_TO_DIE):
                failure = mark_unfinished(folder, failure)
        return Outcome("failed" if failure else "interrupted", where, failure=failure)
