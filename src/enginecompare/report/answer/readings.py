"""The verdicts that the answer rests on, each with its mark."""

from collections.abc import Iterator
from dataclasses import dataclass

from enginecompare.blocks.records import Records
from enginecompare.protocol.model import Comparison
from enginecompare.stats.difference import Difference
from enginecompare.stats.marks import Mark, mark_of
from enginecompare.stats.measure import Measure, Question


@dataclass(frozen=True)
class Reading:
    baseline: str
    candidate: str
    measure: Measure
    topic: str
    """What its block is about, such as speed."""
    difference: Difference | None
    mark: Mark
    is_declared: bool

    @property
    def is_against_itself(self) -> bool:
        """As an arm under load is held against the same arm alone."""
        return self.baseline == self.candidate


def readings_of(records: Records) -> list[Reading]:
    """Those that are declared, and then any other for which `ec gate` would fail the same pair."""
    questions = records.protocol.questions
    found: dict[tuple[str, ...], Reading] = {}
    for question in questions:
        for name in question.measures:
            found.setdefault((*question.pair, name), _read(records, question, records.measures[name], is_declared=True))
    for question in records.protocol.comparisons:
        for measure in _gated_beside(records, question):
            if (key := (*question.pair, measure.name)) not in found:
                reading = _read(records, question, measure, is_declared=False)
                found |= {key: reading} if reading.mark == "worse" else {}
    return list(found.values())


def _gated_beside(records: Records, question: Comparison) -> Iterator[Measure]:
    for measure in records.measures.values():
        if measure.is_gated_by_default and question.metrics_of(measure.part):
            yield measure


def _read(records: Records, question: Comparison, measure: Measure, *, is_declared: bool) -> Reading:
    results = records.results_of(measure.part)
    difference = records.difference(measure, question.pair, Question(question.unit))
    mark = "undecided" if results.would_mislead(measure, question.pair) else mark_of(measure, difference)
    return Reading(*question.pair, measure, results.topic, difference, mark, is_declared)
