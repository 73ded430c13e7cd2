"""Progress of long work: a bar with an ETA on a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

_LINE_EVERY_S = 20.0

Advance = Callable[[float], None]


@contextmanager
def progress(label: str, total: float | None, *, done: int = 0) -> Iterator[Advance]:
    """Yields `advance(amount)`. Writes to standard error only."""
    if not sys.stderr.isatty():
        yield _Lines(label, total, done).advance
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(label), total=total, completed=done)
        yield lambda amount: bar.advance(task, amount)


def note(message: str) -> None:
    """One line for the user, kept above any bar and out of a command's standard output."""
    # In one write, or another thread's line could come before this one's end.
    print(f"{message}\n", end="", file=sys.stderr, flush=True)


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class _Lines:
    def __init__(self, label: str, total: float | None, done: float) -> None:
        self._label, self._total = label, total
        self._first = self._done = done
        self._started = self._shown = time.monotonic()

    def advance(self, amount: float) -> None:
        self._done += amount
        now = time.monotonic()
        if now - self._shown < _LINE_EVERY_S:
            return
        self._shown = now
        line = f"{self._label}: {self._done:,.0f}"
        if self._total and self._done > self._first:
            left = (self._total - self._done) / (self._done - self._first) * (now - self._started)
            line += f" of {self._total:,.0f}, ETA {clock(max(left, 0))}"
        note(line)
