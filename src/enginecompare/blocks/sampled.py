"""A block in a few lines: it says how to take one sample of an arm, and what is measured in it.

The record, resuming, looks, rounds, intervals, tables and verification follow from that.
"""

import math
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import fmean
from typing import ClassVar

from typing_extensions import Self

from enginecompare.base import figures
from enginecompare.base.console import Advance
from enginecompare.base.hashing import fingerprint
from enginecompare.base.stored import Stored
from enginecompare.base.text import capitalised, counted
from enginecompare.blocks.block import Block, Headline, Outline, Results, Unable
from enginecompare.blocks.records import Records
from enginecompare.client.connection import Connection
from enginecompare.client.targets import Target
from enginecompare.compare.decision import outcome_of
from enginecompare.compare.intervals import LEVEL, paired_rate_interval
from enginecompare.compare.measure import POINTS, Difference, Measure, Question, Scale, Side, Unit
from enginecompare.display.table import Cell, Table, count, figure
from enginecompare.engines.adapter import Engine
from enginecompare.engines.arms import able_arms, reason_not_served
from enginecompare.engines.identity import Identity
from enginecompare.protocol.fields import Scalar
from enginecompare.protocol.model import Protocol, with_default_pairs
from enginecompare.runs.afresh import Attic
from enginecompare.runs.artifacts import Appendable, RecordPath
from enginecompare.runs.redo import Redo
from enginecompare.runs.run import Command, Run
from enginecompare.schedule.coverage import Coverage
from enginecompare.schedule.engines import ForRequests
from enginecompare.schedule.step import Items, Job, Pace, RoundItem, RoundsStep, RunOptions, Step, Turn

BlockSettings = Mapping[str, Scalar]
_ROUND, _SAMPLE = Unit("round", has_floor=False), Unit("sample", has_floor=False)


class TakenSample(Stored):
    """One sample of one arm."""

    number: int
    launch: str | None
    values: dict[str, float]
    """The value of each metric."""


class Samples(Appendable):
    """Every sample of one arm, in a block that another package adds."""

    format_name = "samples"
    item_kind = TakenSample

    arm: str
    fingerprint: str
    identity: Identity | None = None
    samples: list[TakenSample]

    def take_in(self, items: Sequence[TakenSample]) -> None:
        self.samples += items


@dataclass(frozen=True)
class SampleValue:
    """One value of a sample. On the scale `POINTS` it is 0 or 1, and on `RATIO` above 0."""

    name: str
    title: str
    scale: Scale
    higher_is_better: bool
    tolerance: float


class SampledBlock(Block):
    metrics: ClassVar[Sequence[SampleValue]]

    def __init_subclass__(cls) -> None:
        cls.records = (RecordPath(f"{cls.name}/<arm>-samples.json", Samples),)

    @abstractmethod
    def pace(self, settings: BlockSettings) -> Pace:
        """How many samples, and whether with looks or in rounds."""

    @abstractmethod
    def sample(self, connection: Connection, settings: BlockSettings, number: int) -> Mapping[str, float]:
        """A value for each metric. Samples of one number are compared as a pair."""

    def measures(self, protocol: Protocol) -> list[Measure]:
        def measure(metric: SampleValue) -> Measure:
            def compare(baseline: Side[_Results], candidate: Side[_Results], question: Question) -> Difference | None:
                sides = (side.results.log.values(side.arm, metric) for side in (baseline, candidate))
                return candidate.results.log.difference(metric, *sides, level=question.level)

            return Measure(
                part=self.name,
                metric=metric.name,
                title=metric.title,
                scale=metric.scale,
                higher_is_better=metric.higher_is_better,
                tolerance=metric.tolerance,
                compare=compare,
                figure=lambda side: side.results.log.mean(side.arm, metric).text,
                gating="by default",
                belongs_to_its_run=self.pace(protocol.blocks[self.name].settings).in_rounds,
            )

        return list(map(measure, self.metrics))

    def cannot(self, run: Run, part: str, engine: Engine) -> str | None:
        return reason_not_served(engine)

    def outline(self, run: Run, unable: Unable) -> Outline:
        return Outline([Command("run", remark=self.title)])

    def steps(self, run: Run, options: RunOptions) -> list[Step]:
        return [_Sampling(self, run)]

    def read(self, records: Records) -> Results:
        return _Results(self, records)


class _Log:
    """What the records hold of the plan. The step and the summary both go by it."""

    def __init__(self, block: SampledBlock, run: Run, records: Mapping[str, Samples]) -> None:
        self.block, self.run, self.settings = block, run, run.protocol.blocks[block.name].settings
        self.pace, self.arms, self.records = block.pace(self.settings), able_arms(run, block.name), records
        self.fresh = {
            arm: {sample.number: sample for sample in record.samples}
            for arm, record in records.items()
            if record.samples and record.fingerprint == self.fingerprint(arm)
        }
        self.size = self.pace.end(self.is_whole, self._is_decided)

    def fingerprint(self, arm: str) -> str:
        return fingerprint(Target(label=arm).request_settings(self.run), self.settings)

    def whole(self) -> set[int]:
        return set.intersection(*map(set, self.fresh.values())) if self.fresh else set()

    def is_whole(self, size: int) -> bool:
        return self.whole() >= set(range(size))

    def _is_decided(self, size: int) -> bool:
        protocol, arms = self.run.protocol, list(self.fresh)
        pairs = with_default_pairs(arms, protocol.declared_pairs(self.block.name, arms))
        return bool(pairs) and all(
            outcome_of(measure, self.difference(metric, *(self.values(arm, metric, size) for arm in pair)))
            != "undecided"
            for metric, measure in zip(self.block.metrics, self.block.measures(protocol), strict=True)
            for pair in pairs
        )

    def values(self, arm: str, metric: SampleValue, size: int | None = None) -> list[float]:
        own = self.fresh.get(arm, {})
        return [own[number].values[metric.name] for number in range(size or self.size) if number in own]

    def mean(self, arm: str, metric: SampleValue) -> Cell:
        values = self.values(arm, metric)
        return figure(fmean(values) if values else None, figures.percent if metric.scale is POINTS else "{:.4g}".format)

    def difference(self, metric: SampleValue, *sides: Sequence[float], level: float = LEVEL) -> Difference | None:
        pairs, unit = list(zip(*sides, strict=False)), _ROUND if self.pace.in_rounds else _SAMPLE
        level = self.pace.level(len(pairs), level)
        if pairs and metric.scale is POINTS:
            interval = paired_rate_interval(pairs.count((1, 0)), pairs.count((0, 1)), len(pairs), level)
            return Difference(interval.estimate, len(pairs), unit, interval)
        return Difference.of_gaps([math.log(b / a) if metric.scale.is_ratio else b - a for a, b in pairs], unit, level)

    def coverage(self, arm: str) -> Coverage:
        title, record = self.block.title, self.records.get(arm)
        coverage = Coverage(
            part=self.block.name,
            arm=arm,
            subject=f"{title} of {arm}",
            command=Command("run", remark=f"{title}: {arm}"),
            items="samples",
            planned=list(map(str, range(self.size))),
            identity=record.identity if record else None,
        )
        held = [str(sample.number) for sample in record.samples] if record else []
        coverage.count(
            held, dict.fromkeys(map(str, range(self.pace.cap)) if arm in self.fresh else held, arm in self.fresh)
        )
        return coverage


class _SampleJob(Job[Connection, Sequence[int]]):
    def __init__(self, block: SampledBlock, run: Run, arm: str) -> None:
        super().__init__(
            run, block.name, ForRequests(Target(label=arm)), block.records[0].path(arm), f"{block.title} of {arm}"
        )
        self._block, self._fingerprint = block, _Log(block, run, {}).fingerprint(arm)

    @cached_property
    def record(self) -> Samples:
        return self.run.read(self.name, Samples) or Samples(arm=self.arm, fingerprint=self._fingerprint, samples=[])

    def write(self) -> None:
        launches = sorted({sample.launch for sample in self.record.samples if sample.launch})
        self.run.write(self.name, self.record, self.run.inputs(*launches))

    def stale(self) -> list[str]:
        return ["every sample"] if self.record.fingerprint != self._fingerprint else []

    def drop(self, redo: Redo) -> None:
        if self.stale():
            self.discard(Attic(self.run))

    def due(self, size: int) -> Iterator[Turn[Sequence[int]]]:
        if todo := sorted(set(range(size)) - {sample.number for sample in self.record.samples}):
            yield Turn(self.subject, todo, len(todo))

    def begin(self, session: Connection, work: Sequence[int]) -> None:
        if self.record.samples and self.record.identity:
            session.require_same(self.record.identity, self.subject)
        else:
            self.record.identity = session.identity

    def measure(self, session: Connection, work: Sequence[int], advance: Advance) -> Items:
        for number in work:
            values = self._block.sample(session, self.run.protocol.blocks[self.part].settings, number)
            yield TakenSample(number=number, launch=session.launch.state.record, values=dict(values))
            advance(1)

    def finish(self) -> None:
        if self.record.samples:
            self.save()


class _Sampling(RoundsStep):
    def __init__(self, block: SampledBlock, run: Run) -> None:
        self._block, self._jobs = block, [_SampleJob(block, run, arm) for arm in able_arms(run, block.name)]
        pace = block.pace(run.protocol.blocks[block.name].settings)
        super().__init__(run, Command("run", remark=block.title), self._jobs, pace)

    def _log(self) -> _Log:
        return _Log(self._block, self.run, {job.arm: job.record for job in self._jobs})

    def coverages(self) -> list[Coverage]:
        log = self._log()
        return list(map(log.coverage, log.arms))

    def has_enough(self, size: int) -> bool:
        log = self._log()
        return log.size <= size and log.is_whole(log.size)

    def begin_round(self, number: int, passes: int) -> dict[str, RoundItem[int]]:
        return {"sample": RoundItem([number], [job.arm for job in self._jobs])}

    def whole_rounds(self) -> set[int]:
        return self._log().whole()

    def participants(self) -> list[str]:
        return [job.arm for job in self._jobs if job.record.samples]

    def drop_rounds(self, numbers: Collection[int]) -> None:
        for job in self._jobs:
            if len(kept := [one for one in job.record.samples if one.number not in numbers]) < len(job.record.samples):
                job.record.samples = kept
                job.save()


class _Results(Results):
    def __init__(self, block: SampledBlock, records: Records) -> None:
        super().__init__(block, records)
        place = RecordPath(block.records[0].template, Samples)
        self.log = _Log(block, records.run, records.by_name(place, lambda record: record.arm))

    def has(self, part: str, arm: str) -> bool:
        return arm in self.log.records

    def coverages(self) -> Iterator[Coverage]:
        return map(self.log.coverage, self.log.arms)

    def unlike(self, part: str, arm: str, other: Side[Self]) -> str | None:
        return "the block's settings differ" if self.log.settings != other.results.log.settings else None

    def amount(self) -> str:
        return counted(self.log.size, "round" if self.log.pace.in_rounds else "sample")

    def headline(self) -> Headline:
        def cell(metric: SampleValue, arm: str) -> Cell:
            name = self.block.name
            return self.log.mean(arm, metric) if self.has(name, arm) else self.records.headline_of_absent(name, arm)

        columns = {capitalised(metric.title): partial(cell, metric) for metric in self.log.block.metrics}
        return Headline(columns, part=self.block.name)

    def tables(self) -> list[Table]:
        metrics = self.log.block.metrics
        table = Table(
            self.block.name, self.block.title, ["Arm", "Samples", *(capitalised(one.title) for one in metrics)]
        )
        for arm in self.log.fresh:
            table.add(arm, count(len(self.log.values(arm, metrics[0]))), *(self.log.mean(arm, one) for one in metrics))
        return [table]
