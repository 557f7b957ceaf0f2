"""Block L's summary: outcomes and rates of each arm, stage and content, and the differences between arms."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean

from enginecompare.base.stored import Number, Stored
from enginecompare.blocks.long_output.records import StageRecord, StagesReceipt
from enginecompare.blocks.long_output.replies import OUTCOMES, RATES, LongReply, ReplyRate, paired_replies
from enginecompare.compare.intervals import wilson_interval
from enginecompare.compare.spread import Spread, median_of
from enginecompare.protocol.model import Pair
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Artifact, RecordPath


class Share(Stored):
    """A share of replies, with its Wilson interval. Each prompt counts once in both, except in analysis 1."""

    count: int
    n: int
    value: float
    ci95: list[float]

    @classmethod
    def of(cls, rate: ReplyRate, replies: Iterable[LongReply]) -> "Share | None":
        by_unit: dict[object, list[bool]] = {}
        for reply in replies:
            if (flag := rate.flag(reply)) is not None:
                by_unit.setdefault(reply.prompt, []).append(flag)
        if not (known := [flag for flags in by_unit.values() for flag in flags]):
            return None
        interval = wilson_interval(sum(map(fmean, by_unit.values())), len(by_unit))
        return cls(count=sum(known), n=len(known), value=interval.estimate, ci95=interval.bounds)


class ReplyGroup(Stored):
    """Some replies. Those that failed count only in `n`, `outcomes` and `rates`."""

    n: int
    outcomes: dict[str, int]
    rates: dict[str, Share | None]
    completion_tokens: Spread | None
    decode_tok_s_median: float | None
    reasoning_share: float | None
    checker_passed: int
    """The checker passed this many replies, counting those that were cut off or looped."""
    words_ratio_median: float | None
    terminal_loops: int
    """The published study's detector flags this many replies as loops."""
    restated: int
    content_has_think_close: int


class BucketRates(Stored):
    """The decode rates of the replies that reached a bucket."""

    start: int
    tok_s: Spread


# A base, only so that these fields are written before those of the group.
class _StageFacts(Stored):
    stage: str
    cap: int
    workers: int
    gate: object
    gate_reasons: list[str]
    not_started: int


class StageSummary(ReplyGroup, _StageFacts):
    """One arm's replies in one stage."""

    contents: dict[str, ReplyGroup]
    by_position: list[BucketRates]


class ArmSummary(ReplyGroup):
    """One arm's replies in all stages."""

    stages: list[StageSummary]


class SharedStages(Stored):
    """The stages that every arm ran, over which alone their rates can stand side by side."""

    stages: list[str]
    runs: dict[str, ReplyGroup]
    too_short_to_loop: dict[str, int]
    """An arm's share of loops leaves out this many of its replies."""

    @classmethod
    def of(cls, replies: Mapping[str, list[LongReply]]) -> "SharedStages":
        ran = [dict.fromkeys(reply.request.stage for reply in own) for own in replies.values() if own]
        stages = [stage for stage in next(iter(ran), ()) if all(stage in other for other in ran)]
        shared = {label: [reply for reply in own if reply.request.stage in stages] for label, own in replies.items()}
        return cls(
            stages=stages,
            runs={label: _group(own) for label, own in shared.items()},
            too_short_to_loop={label: sum(one.is_too_short_to_loop for one in own) for label, own in shared.items()},
        )

    @property
    def scope(self) -> str:
        return f"the stages that every arm ran ({', '.join(self.stages) or 'none'})"


class RateGap(Stored):
    """The difference in a rate, over the pairs that count. `n` counts their prompts, or in analysis 1 the pairs."""

    B_minus_A: float
    ci95: list[Number]
    n: int


class PairedOutcomes(Stored):
    """The outcomes of one request on both arms."""

    request: str
    seed: int
    A: str
    B: str


class ReplyComparison(Stored):
    """B against A."""

    A: str
    B: str
    rates: dict[str, RateGap | None]
    pairs: list[PairedOutcomes]


class LongOutputSummary(Artifact):
    """Outcomes, rates and their differences."""

    format_name = "long-output-summary"

    outcomes: dict[str, int]
    runs: dict[str, ArmSummary]
    comparisons: list[ReplyComparison]
    shared: SharedStages

    @classmethod
    def of(
        cls, receipts: Mapping[str, StagesReceipt], replies: Mapping[str, list[LongReply]], pairs: Iterable[Pair]
    ) -> "LongOutputSummary":
        runs = {
            label: ArmSummary(
                **dict(_group(replies[label])),
                stages=[_stage(stage, replies[label]) for stage in receipt.stages],
            )
            for label, receipt in receipts.items()
        }
        outcomes = {outcome: sum(run.outcomes[outcome] for run in runs.values()) for outcome in OUTCOMES}
        comparisons = [_comparison(a, b, paired_replies(replies[a], replies[b])) for a, b in pairs]
        return cls(outcomes=outcomes, runs=runs, comparisons=comparisons, shared=SharedStages.of(replies))

    def stages(self) -> Iterator[tuple[str, StageSummary]]:
        return ((label, stage) for label, run in self.runs.items() for stage in run.stages)


LONG_OUTPUT_SUMMARY = RecordPath(layout.block_summary("l"), LongOutputSummary)


def _group(replies: Sequence[LongReply]) -> ReplyGroup:
    outcomes = Counter(reply.outcome for reply in replies)
    good = [reply for reply in replies if not reply.request.failed]
    analyses = [reply.analysis for reply in good if reply.analysis]
    tokens = sum(analysis.retokenized_tokens for analysis in analyses)
    flags = [flag for analysis in analyses if (flag := analysis.study_detector) and flag.onset is not None]
    return ReplyGroup(
        n=len(replies),
        outcomes={outcome: outcomes[outcome] for outcome in OUTCOMES},
        rates={rate.metric: Share.of(rate, replies) for rate in RATES},
        completion_tokens=Spread.of(filter(None, (reply.request.completion_tokens for reply in good))),
        decode_tok_s_median=median_of(reply.request.decode_tok_s for reply in good),
        reasoning_share=sum(analysis.reasoning_tokens for analysis in analyses) / tokens if tokens else None,
        checker_passed=sum(analysis.check.passed is True for analysis in analyses),
        words_ratio_median=median_of(analysis.check.ratio for analysis in analyses),
        terminal_loops=len(flags),
        restated=sum(flag.restated for flag in flags),
        content_has_think_close=sum(reply.request.content_has_think_close for reply in replies),
    )


def _by_position(replies: Sequence[LongReply]) -> list[BucketRates]:
    rates: dict[int, list[float]] = {}
    for reply in replies:
        along = reply.analysis.position_rates if reply.analysis else reply.request.position_rates
        if along and not reply.request.failed:
            for bucket in along.buckets:
                if bucket.tok_s is not None:
                    rates.setdefault(bucket.start, []).append(bucket.tok_s)
    return [BucketRates(start=start, tok_s=spread) for start in sorted(rates) if (spread := Spread.of(rates[start]))]


def _stage(stage: StageRecord, all_replies: Sequence[LongReply]) -> StageSummary:
    replies = [reply for reply in all_replies if reply.request.stage == stage.stage]
    contents = sorted({reply.request.content for reply in replies})
    return StageSummary(
        **dict(_group(replies)),
        stage=stage.stage,
        cap=stage.cap,
        workers=stage.concurrency,
        gate=stage.gate,
        gate_reasons=stage.gate_reasons,
        not_started=len(stage.not_started),
        contents={name: _group([reply for reply in replies if reply.request.content == name]) for name in contents},
        by_position=_by_position(replies),
    )


def _comparison(a: str, b: str, pairs: Sequence[tuple[LongReply, LongReply]]) -> ReplyComparison:
    gaps = {rate.metric: rate.difference(pairs) for rate in RATES}
    return ReplyComparison(
        A=a,
        B=b,
        rates={
            metric: RateGap(B_minus_A=gap.estimate, ci95=gap.widest.bounds, n=gap.count) if gap else None
            for metric, gap in gaps.items()
        },
        pairs=[
            PairedOutcomes(request=one.request.key, seed=one.request.seed, A=one.outcome, B=other.outcome)
            for one, other in pairs
        ],
    )
