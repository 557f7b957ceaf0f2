"""An arm that fails. `ec run` records it, and goes on with the others."""

from typing import Literal

import numpy as np

from enginecompare.base.errors import MachineError
from enginecompare.base.stored import Stored
from enginecompare.base.windows import Array, Window
from enginecompare.runs.artifacts import Artifact, RecordPath
from enginecompare.runs.run import Run

FailedState = Literal["would not start", "broken", "failed"]


class ArmFailed(MachineError):
    state: FailedState = "failed"

    def __init__(self, message: str, reason: str) -> None:
        """The message may quote a log. The reason is published, so it is in ec's own words."""
        super().__init__(message)
        self.reason = reason


class WillNotStart(ArmFailed):
    state = "would not start"


class Broken(ArmFailed):
    """What it gives is no distribution. That is a result, and no fault of the machine."""

    state = "broken"

    @classmethod
    def at(cls, window: Window, index: int, fault: str = "holds NaN, +inf or nothing but -inf") -> "Broken":
        row = window.rows[index]
        return cls(f"Window {window.id}, row {row} {fault}.", f"row {row} of window {window.id} {fault}")

    @classmethod
    def require_finite(cls, window: Window, rows: Array) -> None:
        for index in np.flatnonzero(~np.isfinite(rows.max(axis=1))):
            raise cls.at(window, int(index))


class ArmFailure(Stored):
    """How one arm failed."""

    state: FailedState
    reason: str
    part: str
    """The panel or block in which that happened."""

    def in_words(self, arm: str) -> str:
        return f"{arm} {'is broken' if self.state == 'broken' else self.state}: {self.reason}"


class FailedArms(Artifact):
    """The arms that failed when `ec run` last tried them."""

    format_name = "unstarted"

    arms: dict[str, str]
    """This gives those that would not start, each with the reason."""
    failures: dict[str, ArmFailure]
    """This has them all, also those that failed later."""


FAILED_ARMS = RecordPath("unstarted.json", FailedArms)


def record_failures(run: Run, failures: dict[str, ArmFailure]) -> None:
    if failures or run.has(FAILED_ARMS.path()):
        with run.step("run"):
            if failures:
                unstarted = {arm: one.reason for arm, one in failures.items() if one.state == WillNotStart.state}
                run.write(FAILED_ARMS.path(), FailedArms(arms=unstarted, failures=failures), {})
            else:
                (run.folder / FAILED_ARMS.path()).unlink()
