"""When a measurement that exists may be made again."""

from collections.abc import Sequence
from enum import Enum

from enginecompare.base.errors import InputError
from enginecompare.base.text import listing


class Redo(str, Enum):
    """Each takes in those before it."""

    NONE = "none"
    STALE = "stale"
    FAILED = "failed"
    ALL = "all"

    def covers(self, *, failed: bool) -> bool:
        """Whether an item that is not stale is measured again. `all` has set the earlier ones aside beforehand."""
        return failed and self in (Redo.FAILED, Redo.ALL)


def refuse_stale(redo: Redo, what: str, stale: Sequence[str]) -> None:
    if stale and redo is Redo.NONE:
        raise InputError(
            f"{what}: {listing(stale, 3)} was measured with other settings or inputs than now apply. Nothing is "
            "overwritten unasked: pass --redo stale to measure again, or start another run with --run."
        )
