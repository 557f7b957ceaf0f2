"""Notes, warnings and progress, all on standard error."""

import errno
import io
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TextIO, TypeVar

from typing_extensions import Buffer

from enginecompare.base.secrets import for_terminal

Advance = Callable[[float], None]

_ItemT = TypeVar("_ItemT")

_LINE_INTERVAL_S = 10.0
_ITEMS_A_STEP = 2000
_is_hushed = ContextVar("is_hushed", default=False)
_warned_of: set[str] = set()


@contextmanager
def hushed() -> Iterator[None]:
    """For work that is repeated, and has said all that it has to say the first time."""
    token = _is_hushed.set(True)
    try:
        yield
    finally:
        _is_hushed.reset(token)


def note(message: str) -> None:
    if not _is_hushed.get():
        print(for_terminal(message), file=sys.stderr, flush=True)


def warn(message: str, cause: str = "") -> None:
    """Once in a command for each cause, which by default is the message itself."""
    if (cause or message) not in _warned_of and not _is_hushed.get():
        _warned_of.add(cause or message)
        note(f"Warning: {message}")


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@contextmanager
def progress(title: str, total: float) -> Iterator[Advance]:
    """A bar with the time left on a terminal, occasional lines in a log.

    It is drawn only when advanced, never by a thread of its own, which would disturb timed requests.
    """
    started = time.monotonic()
    with _bar(title, total) if sys.stderr.isatty() and not _is_hushed.get() else _lines(title, total) as advance:
        yield advance
    note(f"{title}: done in {format_duration(time.monotonic() - started)}")


def tracked(title: str, items: Collection[_ItemT]) -> Iterator[_ItemT]:
    """Items that are each quick, with progress if there are very many."""
    if len(items) <= 2 * _ITEMS_A_STEP:
        yield from items
        return
    with progress(title, len(items)) as advance:
        for number, item in enumerate(items, 1):
            yield item
            if number % _ITEMS_A_STEP == 0:
                advance(_ITEMS_A_STEP)


@contextmanager
def _bar(title: str, total: float) -> Iterator[Advance]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, transient=True, speed_estimate_period=86_400
    ) as bar:
        task = bar.add_task(for_terminal(title), total=total)
        yield lambda amount: bar.update(task, advance=amount, refresh=True)


@contextmanager
def _lines(title: str, total: float) -> Iterator[Advance]:
    started = printed = time.monotonic()
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done, printed
        done += amount
        now = time.monotonic()
        if 0 < done < total and now - printed >= _LINE_INTERVAL_S:
            printed = now
            note(f"{title}: {done / total:.0%}, about {format_duration((now - started) * (total / done - 1))} left")

    yield advance


_READER_IS_GONE = (errno.EPIPE, errno.EIO)


class _Unwatched(io.FileIO):
    def write(self, data: Buffer) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in _READER_IS_GONE:
                raise
            return memoryview(data).nbytes


def _steady(stream: TextIO) -> TextIO:
    # A terminal that cannot show a character must not end a run either.
    raw = _Unwatched(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(io.BufferedWriter(raw), stream.encoding, "backslashreplace", line_buffering=True)


def steady_streams() -> None:
    """Streams that a calling program has put in place of the real ones are left alone."""
    if sys.__stdout__ and sys.stdout is sys.__stdout__:
        sys.stdout = _steady(sys.__stdout__)
    if sys.__stderr__ and sys.stderr is sys.__stderr__:
        sys.stderr = _steady(sys.__stderr__)
