"""Show progress and notes on stderr: a bar on a terminal, and plain lines anywhere else."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, Self, TextIO

from tqdm import tqdm

from bsbench import interrupts

SECONDS_BETWEEN_LINES = 10.0

# Set in a process that shares its terminal with other jobs, whose bars would overwrite ours.
job_prefix = ""
quiet = False  # set where the command shows one bar for all its jobs


class _Bar(tqdm):
    """This bar uses a thread lock, since tqdm's semaphore leaks when a worker is killed."""


_Bar.set_lock(threading.RLock())


def note(message: str) -> None:
    if not quiet:
        warn(message)


@contextmanager
def quietly() -> Iterator[None]:
    global quiet
    before, quiet = quiet, True
    try:
        yield
    finally:
        quiet = before


def warn(message: str) -> None:
    _Bar.write(job_prefix + message, file=sys.stderr)


class _Unbreakable:
    """This stream discards its output once the reader has closed the pipe."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            if "\n" in text:
                self.stream.flush()
        except BrokenPipeError:
            self._mute()
        return len(text)

    def flush(self) -> None:
        try:
            self.stream.flush()
        except BrokenPipeError:
            self._mute()

    def _mute(self) -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())


@contextmanager
def outliving_pipes() -> Iterator[None]:
    """Ignore a closed stdout or stderr, so that `| head` ends the output and not the work."""
    out: Any = _Unbreakable(sys.stdout)
    err: Any = _Unbreakable(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()


def short_path(path: Path) -> str:
    """Return a path relative to the working directory, if it is inside it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


class Progress:
    def __init__(
        self, title: str, total: int | None, done: int = 0, unit: str = "step", shown: bool = True
    ) -> None:
        self.title, self.total, self.unit = title, total, unit
        self.done = self.done_before = done
        self.detail = ""
        self.started = self.last_line = time.monotonic()
        shown = shown and not quiet
        has_bar = shown and sys.stderr.isatty() and not job_prefix
        self.prints_lines = shown and not has_bar
        self.bar = None
        if has_bar:
            looks: dict[str, Any] = {"leave": False, "dynamic_ncols": True, "smoothing": 0}
            self.bar = _Bar(desc=title, total=total, initial=done, unit=unit, miniters=1, **looks)

    def advance(self, amount: int = 1, took_time: bool = True) -> None:
        """Count work as done. Replayed work (`took_time=False`) does not affect the time left."""
        interrupts.check()
        self.done += amount
        self.done_before += 0 if took_time else amount
        if self.bar is not None:
            self.bar.initial = self.done_before
            self.bar.update(amount)
        elif self.prints_lines and time.monotonic() - self.last_line > SECONDS_BETWEEN_LINES:
            self._print_line()

    def expect(self, total: int) -> None:
        self.total = total
        if self.bar is not None:
            self.bar.total = total

    def describe(self, detail: str) -> None:
        self.detail = detail
        if self.bar is not None:
            self.bar.set_postfix_str(detail, refresh=False)

    def _print_line(self) -> None:
        self.last_line = time.monotonic()
        line = f"{self.title}: {self.unit} {self.done}"
        if self.total:
            line += f"/{self.total}"
        if self.total and self.done > self.done_before:
            pace = (self.last_line - self.started) / (self.done - self.done_before)
            line += f", {tqdm.format_interval(pace * (self.total - self.done))} left"
        warn(f"{line}, {self.detail}" if self.detail else line)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar is not None:
            self.bar.close()
