"""`--redo all`. It first sets the earlier measurements aside, so that no interruption can leave them among the new."""

from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from enginecompare.base.console import note
from enginecompare.base.errors import InputError
from enginecompare.base.files import inside, link_or_copy
from enginecompare.base.jsonio import timestamp
from enginecompare.runs.run import Run

ResultT = TypeVar("ResultT")


class AnotherEngine(InputError):
    """The engine that is here now is not the one with which a record was begun."""


class Attic:
    """A folder among the bulk data for what one command replaces."""

    def __init__(self, run: Run) -> None:
        self._run = run

    @cached_property
    def _folder(self) -> Path:
        folder = self._run.data / "replaced" / timestamp().replace(":", "")
        note(f"What was measured before is kept in {folder}")
        return folder

    def keep_copy(self, name: str | Path) -> None:
        """Of a record from which items are about to be dropped."""
        if self._run.has(name):
            link_or_copy(self._run.folder / name, self._folder / (Path(name).name if isinstance(name, Path) else name))

    def take(self, names: Iterable[str]) -> None:
        """All of them or none: the list is saved first, and the next command finishes what a crash leaves."""
        run = self._run
        run.record.discarding = sorted(names)
        run.save_record()
        for name in run.record.discarding:
            path = inside(run.folder, name)
            self.keep_copy(name)
            path.unlink(missing_ok=True)
        run.record.unset("discarding")
        run.seal()


def afresh(run: Run, command: str, choice: str, discard: Callable[[], None], work: Callable[[], ResultT]) -> ResultT:
    """Discard and work. The same command and choice go on from an interruption, unless the engine has changed again."""
    if (run.record.redoing or {}).get(command) == choice:
        note("Going on with the --redo all that was interrupted")
        try:
            return work()
        except AnotherEngine as error:
            note(f"{str(error).splitlines()[0]} Starting again.")
            end_redo(run, command)
    discard()
    run.record.redoing = (run.record.redoing or {}) | {command: choice}
    run.seal()
    return work()


def end_redo(run: Run, command: str | None = None) -> None:
    """Note that a command, or every one, has come to its end. A later `--redo all` starts from the beginning."""
    if redoing := run.record.redoing:
        run.record.redoing = {name: choice for name, choice in redoing.items() if command not in (None, name)}
        if not run.record.redoing:
            run.record.unset("redoing")
        run.seal()
