"""The record of what was found in each saved reply."""

from collections.abc import Iterable
from pathlib import Path

from enginecompare.base.stored import Stored
from enginecompare.blocks.long_output.checkers.reply_check import ReplyCheck
from enginecompare.blocks.long_output.receipt import LongRequest, PositionRates
from enginecompare.client.request import disagreements
from enginecompare.layouts.loop_flag import LoopFlag
from enginecompare.runs.artifacts import Artifact, Place


class Loop(Stored):
    """The repetition in which a reply ends."""

    kind: str
    """`exact`, `near`, `blank`, or `broken-off` for one token that repeated until the server ended the reply."""
    onset: int
    """The token at which it begins."""
    period: int | None
    """An exact loop repeats after this many tokens."""
    onset_in: str = ""
    """`reasoning` or `content`."""


class ReplyAnalysis(Stored):
    """One reply."""

    request_id: str = ""
    text_file_sha256: str | None = None
    unit: str
    """Positions in the reply are counted in this unit."""
    reasoning_tokens: int
    content_tokens: int
    retokenized_tokens: int
    drift: int | None
    """The request's count of tokens, less that of its text."""
    loop: Loop | None
    study_detector: LoopFlag | None
    position_rates: PositionRates
    check: ReplyCheck = ReplyCheck(kind="", status="unchecked", passed=None)

    def disagreements(self, request: LongRequest) -> list[str]:
        """What can be said of it without the reply's text."""
        total = self.reasoning_tokens + self.content_tokens
        drift = None if self.drift is None else (request.completion_tokens or 0) - total
        return disagreements(self, {"retokenized_tokens": total, "drift": drift})


class Analyses(Artifact):
    """Loops, rates by position and the checker's result for each reply of a receipt."""

    format_name = "reply-analysis"

    label: str
    fingerprint: str
    sizes: dict[str, int]
    results: list[ReplyAnalysis]


ANALYSES = Place("l/<arm>-analysis.json", Analyses)


def analyses_beside(receipt: Path) -> Path:
    return receipt.with_name(receipt.name.removesuffix(".json").removesuffix("-block-l") + "-analysis.json")


def by_text(analyses: Iterable[ReplyAnalysis]) -> dict[tuple[str, str | None], ReplyAnalysis]:
    """An analysis counts only for the very text that a receipt names."""
    return {(analysis.request_id, analysis.text_file_sha256): analysis for analysis in analyses}
