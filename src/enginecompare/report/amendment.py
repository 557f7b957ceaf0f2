"""An amendment that was made after measuring had begun is part of the answer."""

from typing import NamedTuple

from enginecompare.base.text import enumerated, listing
from enginecompare.blocks.records import Records
from enginecompare.blocks.registry import records_of
from enginecompare.protocol.freeze import Freeze
from enginecompare.protocol.model import Comparison, Protocol
from enginecompare.runs import layout
from enginecompare.runs.amended import Amended
from enginecompare.runs.redaction import hide_private


class LateChange(NamedTuple):
    text: str
    only_adds_arms: bool
    """Then it cannot have turned a decision."""


def amendment_of(records: Records) -> LateChange | None:
    freeze, amended = Freeze.in_folder(records.folder / layout.PROTOCOL), records.amended
    places = [place for results in records.results for place in results.block.records]
    measured = [
        records.files[name] for place in places for name in place.paths_in(records.folder) if name in records.files
    ]
    versions = {file.provenance.protocol_sha256 for file in measured} | {amended and amended.first_sha256}
    history = freeze.history if freeze else []
    # An amendment may undo another. Unless the run has noted one, it was measured after both.
    numbers = {sha256: history.index(sha256) if amended else number for number, sha256 in enumerate(history)}
    first = min((numbers[sha256] for sha256 in numbers.keys() & versions), default=len(history))
    if not (freeze and (amendments := freeze.amendments[first:])):
        return None
    reasons = "; ".join(one.reason.removesuffix(".") for one in amendments)
    opening = f"The protocol was amended after measuring had begun ({hide_private(reasons)})."
    if amended is None or amended.first_sha256 != history[first]:
        return LateChange(f"{opening} The run does not record what was changed.", False)

    changes, first_answer = _changed_questions(records, amended), ""
    if changes:
        then = records_of(records.run.with_protocol(_as_first_declared(records, amended)))
        first_answer = f"As first declared, the answer would be: {then.conclusion or 'none'}"
    changes += [f"{listing(amended.changed)} changed"] if amended.changed else []
    added = [f"it gained {enumerated(amended.added_arms)}"] if amended.added_arms else []
    what = "; ".join([*changes, *added]) or "nothing that decides a result has changed"
    return LateChange(f"{opening} Since then, {what}. {first_answer}".strip(), not changes)


def _changed_questions(records: Records, amended: Amended) -> list[str]:
    now = records.protocol
    changes = [
        f"margins.{name} went from {value:g} to {getattr(now.margins, name):g}"
        for name, value in amended.margins
        if value != getattr(now.margins, name)
    ]
    of_first_arms = [one for one in now.comparisons if set(one.pair).isdisjoint(amended.added_arms)]
    return changes + ["the comparisons changed"] * (of_first_arms != amended.comparisons)


def _as_first_declared(records: Records, amended: Amended) -> Protocol:
    """With the first margins, and those of the first comparisons that can still be made."""
    now = records.protocol

    def can_be_made(comparison: Comparison, name: str) -> bool:
        return name in records.measures and set(comparison.pair) <= now.arms.keys()

    comparisons = [
        one.model_copy(update={"measures": measures})
        for one in amended.comparisons
        if (measures := tuple(name for name in one.measures if can_be_made(one, name)))
    ]
    comparisons += [one for one in now.comparisons if not set(one.pair).isdisjoint(amended.added_arms)]
    return now.model_copy(update={"margins": amended.margins, "comparisons": tuple(comparisons)})
