"""The answer as a run stores it. Its table is among the run's tables."""

from enginecompare.base.stored import Stored
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Artifact, Place
from enginecompare.stats.decision import Outcome


class Marked(Stored):
    """Where a candidate stands against its baseline in one measure."""

    baseline: str
    candidate: str
    measure: str
    mark: Outcome


class Answer(Artifact):
    """What a run has found, as its summary and its site open with it."""

    format_name = "answer"

    found: str
    """These sentences say what was found, and which arm the margins favour."""
    amended: str = ""
    """What was changed in the protocol after measuring had begun, and what the answer would be without that."""
    favoured: list[str]
    """The arms that the margins favour. It is empty while that is undecided, and if they favour none."""
    marks: list[Marked]
    """One for each declared verdict, and for each other measure in which `ec gate` would fail the same pair."""
    measured: dict[str, str]
    """This names the model, the text and the amount that was measured."""
    caveats: list[str]
    """At most five of those that bear on a verdict: as many as fit one screen, the gravest first."""
    more_caveats: int
    """This many more caveats bear on a verdict."""

    @property
    def remark_on_more(self) -> str:
        if not self.more_caveats:
            return ""
        return f"Not shown here: {self.more_caveats} more."


ANSWER = Place(layout.ANSWER, Answer)
