"""Make force=true restart each run of a command only once, even if the command is interrupted."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from bsbench.config.schema import Job
from bsbench.errors import InputError
from bsbench.progress import note, short_path


class Forcing:
    """This keeps in a file the time when a forced command was first given, and stamps its jobs."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        forced = [job.config.model_dump_json() for job in jobs if job.config.force]
        digest = hashlib.sha256(repr(forced).encode()).hexdigest()[:16]
        self.path = jobs[0].config.output_dir / ".sweeps" / f"forced-{digest}"
        self.since = self._first_given() if forced else None

    def stamp(self, job: Job) -> Job:
        return replace(job, forced_at=self.since) if job.config.force else job

    def finish(self) -> None:
        """Delete the stored time, so that the same command will restart its runs next time."""
        if self.since:
            self.path.unlink(missing_ok=True)

    def _first_given(self) -> str:
        with suppress(OSError):
            if since := self.path.read_text():
                note(
                    f"Going on with the forced runs. To start over, delete {short_path(self.path)}"
                )
                return since
        since = datetime.now(UTC).isoformat()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text(since)
        except OSError as error:
            raise InputError(f"Cannot write to {self.path.parent}: {error.strerror}.") from error
        return since
