"""Arms that would not start. `ec run` records them, and goes on with the others."""

from enginecompare.base.errors import MachineError
from enginecompare.runs.artifacts import Artifact, Place
from enginecompare.runs.run import Run


class WillNotStart(MachineError):
    def __init__(self, message: str, reason: str) -> None:
        """The message may quote a log. The reason is published, so it is in ec's own words."""
        super().__init__(message)
        self.reason = reason


class Unstarted(Artifact):
    """The arms that would not start when `ec run` last tried them."""

    format_name = "unstarted"

    arms: dict[str, str]
    """This gives the arms that would not start, each with the reason."""


UNSTARTED = Place("unstarted.json", Unstarted)


def record_unstarted(run: Run, reasons: dict[str, str]) -> None:
    if reasons or run.has(UNSTARTED.path()):
        with run.step("run"):
            if reasons:
                run.write(UNSTARTED.path(), Unstarted(arms=reasons), {})
            else:
                (run.folder / UNSTARTED.path()).unlink()
