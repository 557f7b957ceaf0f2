"""What a search comes to. It is a pure function of the run's records, so `ec verify` arrives at the same."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np

from enginecompare.base import figures
from enginecompare.base.hashing import fingerprint
from enginecompare.base.stored import Stored
from enginecompare.base.text import capitalised, counted, resolve_name
from enginecompare.base.windows import Array
from enginecompare.blocks.records import Records
from enginecompare.changes.record import teachers_of
from enginecompare.compare.decision import LOSSES, Decision, outcome_of
from enginecompare.compare.intervals import Interval, ratio_values, t_interval
from enginecompare.compare.measure import PATH
from enginecompare.protocol.model import Pair
from enginecompare.runs.artifacts import Artifact
from enginecompare.runs.redaction import hide_private
from enginecompare.search.narrowing import LEAST_SHARE
from enginecompare.search.records import BANDS, SEARCH, CauseKind, Contrast, Search

FEWEST_FRESH = 3
_METRICS = ("kl", "top-kl", "regret", "blunders")
# A wrong fault can come a little closer to the replies too. The right ones leave little over.
_LEAST_IMITATED = 0.6
_ONSET_SHARE, _FEWEST_ROWS = 0.25, 16
# Any other cause opens with the name of a flag or tensor, which keeps its case.
_PLAIN_OPENINGS = ("a", "an", "the", "other", "ordinary", "weights", "no")
_REMEDIES = {
    "tokenising": "Convert the model again, with its own tokenizer",
    "rendering": "Give it the model's own chat template",
    "stopping": "Give it the model's own end token",
}


def precision_decisions(records: Records, pair: Pair) -> list[Decision]:
    """In each panel that has both arms, whether or not the protocol has asked."""
    measures = (one for one in records.measures.values() if one.topic == "precision" and one.metric in _METRICS)
    return [records.decision(one, pair) for one in measures if not records.absence(one.part, pair[0])]


def _may_be_worse(decision: Decision) -> bool:
    """By the figures alone, since what objects to a decision may be the very fault."""
    difference, outcome = decision.difference, outcome_of(decision.measure, decision.difference)
    is_real = outcome == "undecided" and difference and difference.is_claimable and difference.widest.low > 0
    return decision.outcome in LOSSES or outcome in LOSSES or bool(is_real)


def lossy_parts(records: Records, pair: Pair) -> list[str]:
    """Where to search. A figure that an objection has voided may hide a loss."""
    voiding = [one for one in records.objections if one.voids]
    decisions = precision_decisions(records, pair)
    hidden = [one for one in decisions if any(finding.bears_on(one.measure, pair) for finding in voiding)]
    return list(dict.fromkeys(one.measure.part for one in [*filter(_may_be_worse, decisions), *hidden]))


def losing_pair(decisions: Sequence[Decision]) -> Pair | None:
    """The first that `ec explain` could say something of."""
    lost = (one for one in decisions if one.outcome in LOSSES)
    return next((one.pair for one in lost if one.measure.topic == "precision" or one.measure.part == PATH), None)


def chosen_pair(records: Records, arm: str, baseline: str | None) -> Pair:
    """The baseline is by default that of the arm's declared comparison, or else the teacher."""
    protocol = records.protocol
    arm = resolve_name("arm", arm, protocol.used_arms)
    if baseline:
        return resolve_name("arm", baseline, protocol.used_arms), arm
    declared = [one.baseline for one in protocol.comparisons if one.candidate == arm]
    others = [name for name in (*declared, *teachers_of(protocol), *protocol.used_arms) if name != arm]
    return next((name for name in declared if lossy_parts(records, (name, arm))), [*others, arm][0]), arm


def gaps_by_window(records: Records, part: str, pair: Pair) -> dict[str, float]:
    values = records.results_of(part).window_values(part)
    first, second = ({one.window: one for one in values if one.arm == arm} for arm in pair)
    metric = "kl" if all(one.kl is not None for side in (first, second) for one in side.values()) else "regret"
    return {
        window: (getattr(one, metric) or 0) - (getattr(first.get(window), metric, 0) or 0)
        for window, one in second.items()
    }


def search_fingerprint(records: Records, pair: Pair) -> str:
    folders = tuple(f"{results.block.name}/" for results in records.results if results.block.letter == "q")
    own = [name for name, file in records.files.items() if getattr(file, "label", None) in pair]
    return fingerprint(records.run.inputs(*(name for name in own if name.startswith(folders))))


def share_of(gains: Array, gaps: Array) -> Interval | None:
    """The share of a gap that some gains make up, each by window. None unless both are decidedly above zero."""
    # A fault may cost one window a hundred times what it costs another, which roots keep from hiding the rest.
    roots = [t_interval((np.sign(one) * np.sqrt(abs(one))).tolist()) for one in (gains, gaps)]
    if not (all(one and one.low > 0 for one in roots) and gaps.sum() > 0):
        return None
    return t_interval(ratio_values(gains, gaps).tolist())


class Cause(Stored):
    """One reason why an arm is worse."""

    kind: CauseKind
    names: list[str]
    """The settings, keys or tensors, if they are few."""
    text: str
    remedy: str
    share: float | None = None
    """Of the gap, on text that the search has not seen. What the run has shown directly has none."""
    low: float | None = None
    high: float | None = None

    @property
    def spelt_share(self) -> str:
        if self.share is None or self.low is None or self.high is None:
            return ""
        bounds = [self.low, self.high] if self.high - self.low >= 0.01 else None
        return figures.with_interval(self.share, bounds, figures.whole_percent)


class Explained(Stored):
    """Why an arm is worse than its baseline."""

    arm: str
    baseline: str
    found: str
    causes: list[Cause]
    """The largest share comes first. There is none for an arm that is not worse."""
    where: str
    trials: int


class Explanations(Artifact):
    """What each search of the run comes to."""

    format_name = "explanations"

    explanations: list[Explained]


@dataclass(frozen=True)
class Explanation:
    records: Records
    search: Search

    @classmethod
    def all_in(cls, records: Records) -> list["Explanation"]:
        """A search of what has been measured again since then counts for nothing."""
        searches = [one for one in records.by_path(SEARCH).values() if {one.baseline, one.arm} <= {*records.labels}]
        current = (one for one in searches if one.fingerprint == search_fingerprint(records, (one.baseline, one.arm)))
        return [cls(records, one) for one in current]

    @property
    def pair(self) -> Pair:
        return self.search.baseline, self.search.arm

    def _between(self, contrast: Contrast, windows: list[str]) -> Array:
        """By window. Two that are the same stand for a variant against the teacher, which has no loss."""
        loss, (worse, better) = self.search.loss, (contrast.worse, contrast.better)
        return np.array([loss(worse, [one]) - (loss(better, [one]) if better != worse else 0) for one in windows])

    @cached_property
    def _confirmed(self) -> list[Cause]:
        search, causes = self.search, []
        fresh = [window for window in dict.fromkeys(search.fresh) if window not in search.searched]
        for suspect in search.suspects if search.gap and search.is_finished and len(fresh) >= FEWEST_FRESH else ():
            assert search.gap
            share = share_of(self._between(suspect, fresh), self._between(search.gap, fresh))
            if share and share.estimate >= LEAST_SHARE:
                told = suspect.model_dump(include={"kind", "names", "text", "remedy"})
                causes.append(Cause(**told, share=share.estimate, low=share.low, high=share.high))
        if search.method == "imitation" and sum(one.share or 0 for one in causes) < _LEAST_IMITATED:
            return []
        return sorted(causes, key=lambda one: -(one.share or 0))

    def _shown_by_the_run(self) -> Iterator[Cause]:
        for change in (one for one in self.records.proof(self.pair).changes if one.kind in _REMEDIES):
            told: dict[str, object] = {"kind": change.kind, "names": [], "text": hide_private(change.in_words())}
            yield Cause.model_validate(told | {"remedy": _REMEDIES[change.kind]})
        for one in self.records.declared_decisions:
            if one.pair == (self.search.arm, self.search.arm) and one.outcome in LOSSES:
                remedy = "Look at the server's settings for that condition; alone and greedy it may be sound"
                text = f"a fault of its own in {one.measure.label}: {one.change}"
                yield Cause(kind="condition", names=[one.measure.name], text=text, remedy=remedy)

    @cached_property
    def causes(self) -> list[Cause]:
        return [*self._confirmed, *self._shown_by_the_run()]

    @cached_property
    def _loss(self) -> Decision | None:
        """One that the protocol has asked about, if there is any."""
        losses = filter(_may_be_worse, precision_decisions(self.records, self.pair))
        return min(losses, key=lambda one: (one.measure.name, self.pair) not in self.records.declared, default=None)

    @property
    def found(self) -> str:
        (baseline, arm), search, loss = self.pair, self.search, self._loss
        if loss is None:
            decisions = precision_decisions(self.records, self.pair)
            is_known = any(one.outcome in ("within margin", "better") for one in decisions)
            is_known &= not any(one.outcome == "undecided" for one in decisions if one.measure.metric != "blunders")
            if self.causes:
                return f"{arm} does not behave as {baseline} does."
            stands = "is not worse" if is_known else "has not been shown to be worse"
            return f"{arm} {stands} than {baseline} in precision, so there is nothing to explain."
        gap = f"{arm} is behind {baseline} in {loss.measure.label}" + f" by {loss.change}" * bool(loss.change)
        if self._confirmed:
            return f"{gap}."
        if not search.is_finished:
            return f"{gap}. The search has not ended; the same command goes on with it."
        return f"{gap}. {'What causes that was' if self.causes else 'A cause was'} not found: {self._why_not}."

    @property
    def _why_not(self) -> str:
        search = self.search
        if not search.part:
            return "the arm gives no full rows, and the run has none of its replies. `ec init --generated` has those"
        if len(search.fresh) < FEWEST_FRESH:
            return "the run has too little text to search on and to confirm. `ec enlarge` measures more"
        if search.method is None:
            return "with the files and builds as they are now, the gap is gone"
        if search.method == "imitation":
            return "no fault that ec knows makes the model write as it does, so its weights may be others"
        return "what the search arrived at did not hold on fresh text" if search.suspects else "no few changes make it"

    def _positions(self) -> str:
        search = self.search
        if search.gap is None:
            return ""
        worse, better = search.of(search.gap.worse), search.of(search.gap.better)
        sides = [worse] if search.gap.worse == search.gap.better else [worse, better]
        shared = [window for window in worse if window in better]
        gaps = {}
        for band, start in enumerate(BANDS):
            rows = [sum(side[window].rows[band] for window in shared) for side in sides]
            if min(rows) >= _FEWEST_ROWS:
                sums = (math.fsum(side[window].sums[band] for window in shared) for side in sides)
                first, *second = (total / count for total, count in zip(sums, rows, strict=True))
                gaps[start] = first - sum(second)
        if len(gaps) < 2 or max(gaps.values()) <= 0:
            return ""
        onset = next(start for start, gap in gaps.items() if gap >= _ONSET_SHARE * max(gaps.values()))
        return "from the first tokens on" if onset == min(gaps) else f"mostly from token {onset:,} on"

    def _kinds(self) -> str:
        if not self._loss:
            return ""
        part, by_kind = self._loss.measure.part, dict[str, list[float]]()
        kinds = {one.window: one.kind for one in self.records.results_of(part).window_values(part)}
        for window, gap in gaps_by_window(self.records, part, self.pair).items():
            by_kind.setdefault(kinds[window], []).append(gap)
        means = sorted((fmean(gaps), kind) for kind, gaps in by_kind.items() if len(gaps) > 1)
        if len(means) < 2:
            return ""
        most, least = (f"{kind} ({figures.signed_nats(gap)})" for gap, kind in (means[-1], means[0]))
        return f"most in {most} and least in {least}"

    def _conditions(self) -> str:
        lossy, decisions = lossy_parts(self.records, self.pair), precision_decisions(self.records, self.pair)
        sound = [one.measure.part for one in decisions if one.measure.part not in lossy and one.difference]
        title = self.records.protocol.title_of
        return f"in {title(lossy[0])}, and not in {title(sound[0])}" if lossy and sound else ""

    @cached_property
    def where(self) -> str:
        return "; ".join(filter(None, [self._conditions(), self._positions(), self._kinds()]))

    @cached_property
    def shares(self) -> list[float]:
        """Of each of the search's groups, on the text that was searched."""
        search = self.search
        whole = float(self._between(search.gap, search.searched).sum()) if search.gap else math.nan
        shares = [float(self._between(one, search.searched).sum()) / (whole or math.nan) for one in search.groups]
        return shares if self._confirmed and all(map(math.isfinite, shares)) else []

    def lines(self) -> list[tuple[str, str]]:
        """What follows `found`: terms, each with a sentence."""
        lines, fresh = [], counted(len(self.search.fresh), "fresh window")
        for cause in self.causes:
            share = f" That is {cause.spelt_share} of the gap, on {fresh}." if cause.spelt_share else ""
            text = capitalised(cause.text) if cause.text.split()[0] in _PLAIN_OPENINGS else cause.text
            lines += [("Cause", f"{text}.{share}"), ("Remedy", f"{cause.remedy}.")]
        largest = sorted(zip(self.shares, map(str, self.search.groups), strict=False), reverse=True)[:3]
        if largest:
            lines.append(("Most", "; ".join(f"{group}, {share:.0%}" for share, group in largest) + "."))
        return [*lines, ("Where", f"{capitalised(self.where)}.")] if self.where and self._loss else lines

    def stored(self) -> Explained:
        told = {"found": self.found, "where": self.where, "arm": self.search.arm, "baseline": self.search.baseline}
        return Explained(**told, causes=self.causes, trials=len({one.variant for one in self.search.trials}))
