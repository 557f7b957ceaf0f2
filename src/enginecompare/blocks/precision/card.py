"""The model card of a panel: its table, and what can be concluded from it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from enginecompare.base import figures
from enginecompare.base.files import format_bytes
from enginecompare.base.text import listing
from enginecompare.blocks.precision.measures import (
    MIN_CLUSTERS,
    PanelSide,
    clusters_of,
    is_broken,
    panel_difference,
    row_difference,
)
from enginecompare.blocks.precision.panel_figures import PanelFigures
from enginecompare.blocks.precision.pooling import TAIL_SHARE, kl_beyond
from enginecompare.blocks.precision.records import PANEL_PLAN, TextShare
from enginecompare.blocks.precision.scored_panel import Series
from enginecompare.blocks.precision.tables import POSITIVE, SHARE, describe_kl, describe_size, gap_cell
from enginecompare.blocks.records import Records
from enginecompare.compare.bootstrap import clustered_quantile, supports_quantile
from enginecompare.compare.decision import LOSSES, Decision, decide
from enginecompare.compare.intervals import Interval
from enginecompare.compare.measure import Difference, Measure
from enginecompare.compare.pick import conclusion
from enginecompare.display.page import CARD_TABLE, Card, Facts, Plot, listed, listed_settings, sentences
from enginecompare.display.table import NOT_AVAILABLE, NOT_DECLARED, Cell, Table, figure
from enginecompare.protocol.model import Arm, Protocol
from enginecompare.protocol.panels import TEACHER
from enginecompare.sources.record import SourceRecord


@dataclass(frozen=True, eq=False)
class Standing:
    name: str
    side: PanelSide
    unit: str
    checkpoint: SourceRecord | None

    @property
    def is_teacher(self) -> bool:
        return not self.side.labels

    @property
    def is_broken(self) -> bool:
        return not self.is_teacher and is_broken(self.side.table)

    @property
    def size(self) -> int | None:
        """Of its checkpoint's weights, in bytes."""
        return self.checkpoint.facts.checkpoint_bytes if self.checkpoint else None

    def over(self, baseline: "Standing | None", metric: str) -> Difference:
        """This arm less another, or else less the teacher, row by row."""
        first = baseline.side if baseline else PanelSide(self.side.panel, [])
        difference = panel_difference(first, self.side, metric, self.unit)
        assert difference
        return difference

    @cached_property
    def kl(self) -> Difference:
        return self.over(None, "kl")

    @property
    def nll(self) -> Difference:
        side = self.side
        mean = row_difference(side.panel, side.table, side.values("nll"), self.unit, side.rows())
        assert mean
        return mean

    @property
    def tail(self) -> Interval | None:
        """The 99th percentile of KL in its first pass, if there are rows and clusters enough for it."""
        panel, series = self.side.panel, Series(TEACHER, self.side.labels[0])
        table, spread = panel.tables[series], panel.spreads[series]
        group = clusters_of(panel, table, self.unit, self.side.rows())
        if not (
            self.kl.is_claimable and supports_quantile(len(group.rows), TAIL_SHARE) and spread and spread.quantiles
        ):
            return None
        beyond = np.array(spread.beyond_p99)[table["window"]]
        return clustered_quantile(group, table["kl"], beyond, partial(kl_beyond, spread), TAIL_SHARE)


def by_size(arms: list[Standing]) -> list[Standing]:
    """The largest first, and among equals the closest to the teacher."""
    return sorted(arms, key=lambda arm: (-(arm.size or 0), arm.kl.estimate))


def differ_in_size(arms: list[Standing]) -> bool:
    return len({arm.size for arm in arms if arm.size}) > 1


def best_trade_offs(arms: list[Standing]) -> list[Standing]:
    """Those that no other beats in size or in mean KL without losing in the other. The smallest comes first."""
    sound = [arm for arm in arms if arm.size and not arm.is_broken]
    best: list[Standing] = []
    for arm in sorted(sound, key=lambda arm: (arm.size, arm.kl.estimate)) if differ_in_size(sound) else ():
        if not best or arm.kl.estimate < best[-1].kl.estimate:
            best.append(arm)
    return best


def neighbours(arms: list[Standing]) -> list[tuple[Standing, Standing]]:
    """Arms that are next to each other in size or in mean KL, each pair with the larger first."""
    ordered = by_size(arms)
    pairs = [*pairwise(ordered), *pairwise(sorted(ordered, key=lambda arm: arm.kl.estimate))]
    places = sorted({(min(both), max(both)) for both in (list(map(ordered.index, pair)) for pair in pairs)})
    return [(ordered[first], ordered[second]) for first, second in places]


_HOW_IT_RUNS = ("engine", "build", "image", "checkout", "drafter", "config", "shape")


def _settings(arm: Arm) -> Mapping[str, object]:
    return arm.settings | arm.capture_settings


def changes(protocol: Protocol, first: str, second: str) -> str:
    """How the second of two arms is run otherwise than the first."""

    def described(name: str) -> Mapping[str, object]:
        arm = protocol.arms[name]
        command = {"command": " ".join(arm.command)} if arm.command else {}
        return {**arm.declared(*_HOW_IT_RUNS), **command, **arm.env, **_settings(arm)}

    before, after = described(first), described(second)
    changed = {name: value for name, value in after.items() if before.get(name) != value}
    return listed_settings(changed | {name: "its default" for name in before if name not in after})


def describe_share(share: TextShare) -> str:
    part = share.characters_taken / share.characters
    amount = figures.percent(part) if part >= 0.001 else "under 0.1%"
    if share.documents == 1:
        return f"the first {amount} of {share.characters:,} characters"
    documents = f"{share.documents_taken:,} of {share.documents:,} documents"
    return f"{amount} of {share.characters:,} characters, from the start of {documents}"


def _model(records: Records, arms: Sequence[Standing]) -> str:
    checkpoints = [arm.checkpoint for arm in arms if arm.checkpoint]
    if not checkpoints:
        return ""
    origin = records.origin_of(checkpoints[0].key) or checkpoints[0]
    weights = next((one.facts.weights for one in checkpoints if one.facts.weights), None)
    return origin.description + (f", {weights:,} weights" if weights else "")


def _text(records: Records, panel: str) -> str:
    spec, plan = records.protocol.panels[panel], records.run.find(PANEL_PLAN, panel)
    documents = (records.protocol.documents[name] for name in spec.documents)
    keys = dict.fromkeys(one.source or records.protocol.pools[one.pool or ""].source for one in documents)
    named = listed(records.sources[key].description for key in keys or [spec.source] if key in records.sources)
    return sentences(named, f"The windows hold {describe_share(plan.text)}" if plan and plan.text else "")


def _rows(records: Records, derived: PanelFigures) -> str:
    panel, spec = derived.panel, records.protocol.panels[derived.panel.name]
    shortest, *_, longest = sorted([window.n_tokens for window in panel.windows] * 2)
    tokens = f"{longest:,}" if shortest == longest else f"{shortest:,} to {longest:,}"
    which = f"the last {spec.scored_rows:,} rows are" if spec.scored_rows else "every row is"
    if records.protocol.scores_chats(panel.name):
        which = "in conversations only the assistant's turns are"
    elif spec.cut == "llama-perplexity":
        which = f"the second half is, as by llama-perplexity -c {longest},"
    return sentences(
        describe_size(panel), f"A window has {tokens} tokens" + f", and {which} scored" * (not spec.source)
    )


def _build(records: Records, name: str) -> str:
    facts = records.build_facts(name)
    found = (next((str(one[key]) for one in facts if one.get(key)), "") for key in ("version", "build"))
    return listed(filter(None, found)) or records.protocol.arms[name].engine


def _by_arm(names: Sequence[str], describe: Callable[[str], str]) -> Iterator[str]:
    """Each description once, with the arms that it is of unless it is of all."""
    described = {name: describe(name) for name in names}
    for text in filter(None, dict.fromkeys(described.values())):
        own = [name for name in names if described[name] == text]
        yield text if len(own) == len(names) else f"{text} ({listing(own, 8)})"


def card_facts(records: Records, derived: PanelFigures, teacher: Standing, arms: Sequence[Standing]) -> Facts:
    protocol, panel = records.protocol, derived.panel
    names = [name for name in dict.fromkeys(arm.name for arm in (teacher, *arms)) if name in protocol.arms]
    published = protocol.panels[panel.name].source
    facts = {
        "Model": _model(records, [teacher, *arms]),
        "Baseline" if panel.kind == "pair" else "Teacher": f"the rows in {published}" if published else teacher.name,
        "Text": _text(records, panel.name),
        "Rows": _rows(records, derived),
        "Build": "; ".join(_by_arm(names, lambda name: _build(records, name))),
        "Settings": "; ".join(_by_arm(names, lambda name: listed_settings(_settings(protocol.arms[name])))),
    }
    return [(term, sentences(text)) for term, text in facts.items() if text]


# A perplexity that no vocabulary can give. Beyond it, exp overflows.
_LARGEST_NLL = 100


def _exp(value: float) -> float:
    return math.inf if value > _LARGEST_NLL else math.exp(value)


def _ratio_cell(log: Difference, spell: figures.Spelling, less: float = 0) -> Cell:
    bounds = [_exp(end) - less for end in log.widest.bounds] if log.is_claimable else None
    return figure(_exp(log.estimate) - less, spell, bounds)


def _perplexity(value: float) -> str:
    return f"{value:.3f}" if value < 10 else f"{value:.2f}" if value < 1e4 else f"{value:.3g}"


def _change(share: float) -> str:
    return f"{100 * share:+.2f}%" if share < 10 else f"{share + 1:.3g}x"


@dataclass
class CardMaker:
    records: Records
    derived: PanelFigures

    def make(self) -> Card | None:
        if not self.arms:
            return None
        # Where the protocol compares nothing, the arms are held against the teacher.
        decisions = self.records.decisions or [self._decision(self.teacher, arm) for arm in self.arms]
        conclusions = [conclusion(decisions, self.records.sizes), *self._on_settings(), *self._on_neighbours()]
        facts = card_facts(self.records, self.derived, self.teacher, self.arms)
        return Card(self._table(), conclusions, facts, self._plot)

    @property
    def part(self) -> str:
        return self.derived.panel.name

    @property
    def has_teacher(self) -> bool:
        """Without one, the first arm stands in its place, and no arm can be called better than another."""
        return self.derived.panel.kind != "pair"

    @property
    def measure(self) -> Measure:
        return self.records.measures[f"{self.part}.kl"]

    def _standing(self, name: str, side: PanelSide) -> Standing:
        arm = self.records.protocol.arms.get(name)
        checkpoint = self.records.sources.get(arm.model) if arm and arm.model else None
        return Standing(name, side, self.derived.unit() or "document", checkpoint)

    @cached_property
    def teacher(self) -> Standing:
        panel = self.derived.against_one
        return self._standing(panel.reference.teacher or "teacher", PanelSide(panel, []))

    @cached_property
    def _declared(self) -> list[str]:
        protocol = self.records.protocol
        arms = [arm for arm in protocol.panels[self.part].arms if not protocol.arms[arm].relaunch_of]
        return [arm for arm in arms if self.has_teacher or arm != self.teacher.name]

    @cached_property
    def arms(self) -> list[Standing]:
        """In the protocol's order. What is unfinished or stale gets no figure on a page that travels alone."""
        panel = self.derived.against_one
        whole = (arm for arm in self._declared if arm in panel.arms and not self.records.hindrance(self.part, arm))
        sides = {arm: PanelSide.of(panel, arm) for arm in whole}
        return [self._standing(arm, side) for arm, side in sides.items() if side and side.rows().any()]

    @cached_property
    def best(self) -> list[Standing]:
        return best_trade_offs(self.arms) if self.has_teacher else []

    def _decision(self, baseline: Standing, arm: Standing) -> Decision:
        """In mean KL. Published rows are no arm, and a pair panel holds only some arms against each other."""
        pair = baseline.name, arm.name
        if baseline.name in self.records.protocol.arms and (self.has_teacher or baseline is self.teacher):
            return self.records.decision(self.measure, pair)
        return decide(pair, self.measure, arm.over(baseline, "kl"), self.records.objections)

    def _remark(self, arm: Standing) -> str:
        """Its decision in mean KL, and any other loss against the teacher that the answer has."""
        own = self._decision(self.teacher, arm)
        losses = [
            f"{one.outcome} in {one.measure.label}"
            for one in self.records.decisions
            if (one.pair, one.measure.part) == (own.pair, self.part) and one.outcome in LOSSES
        ]
        remarks = [own.outcome, *(() if own.outcome in LOSSES else losses)]
        return "; ".join(["best trade-off"] * (arm in self.best) + remarks)

    def _cells(self, arm: Standing) -> dict[str, Cell]:
        bits = arm.checkpoint.facts.bits_per_weight if arm.checkpoint else None
        cells = {
            "Arm": Cell(arm.name),
            "Size": figure(arm.size, format_bytes) if arm.size else NOT_DECLARED,
            "Bits per weight": figure(bits, figures.fixed(2)) if bits else NOT_DECLARED,
            "Perplexity": _ratio_cell(arm.nll, _perplexity),
        }
        if arm.is_teacher:
            return cells | {"Remark": Cell("teacher" if self.has_teacher else "baseline")}
        tail = arm.tail
        return cells | {
            "Perplexity change": _ratio_cell(arm.over(None, "nll"), _change, less=1),
            "Mean KL": gap_cell(arm.kl.for_quoting, figures.nats, POSITIVE),
            "p99 KL": figure(tail.estimate, figures.nats, tail.bounds) if tail else NOT_AVAILABLE,
            "Top-1": gap_cell(arm.over(None, "top1").for_quoting, figures.percent, SHARE, start=1),
            "Remark": Cell("BROKEN" if arm.is_broken else self._remark(arm)),
        }

    def _table(self) -> Table:
        rows = [self._cells(arm) for arm in (self.teacher, *by_size(self.arms))]
        columns = [name for name in rows[-1] if any(row.get(name) is not NOT_DECLARED for row in rows)]
        table = Table(CARD_TABLE, "Model card", columns, self._note())
        for row in rows:
            table.add(*(row.get(name, "") for name in columns))
        for name in (name for name in self._declared if name not in [arm.name for arm in self.arms]):
            has_some = name in self.derived.against_one.arms
            reason = (
                "unfinished"
                if has_some and name not in self.records.failed_arms
                else self.records.remark_on_absent(self.part, name)
            )
            table.add(name, *[""] * (len(columns) - 2), reason)
        return table

    def _note(self) -> str:
        kl, teacher = self.arms[0].kl, self.teacher.name
        units = kl.unit.counted(kl.count)
        intervals = f"Brackets hold 95% intervals over {units}"
        if not kl.is_claimable:
            intervals = f"There are no intervals, which take {MIN_CLUSTERS} {kl.unit.name}s, and it has {units}"
        elif kl.unit.name == "window":
            intervals += ", and speak for this text only"
        return sentences(
            f"{describe_kl(self.derived.panel)}, in nats",
            "" if self.has_teacher else f"It shows how far an arm lies from {teacher}, not which of them is right",
            f"Top-1 is the share of rows with the same likeliest token as {teacher}",
            intervals,
            f"Perplexity depends far more on the text than on the arm, so compare its change from {teacher}'s",
            f"A remark gives the decision against {teacher}, by a margin of {self.measure.spelt_tolerance} in mean KL",
            "A best trade-off has a lower mean KL than every arm that is no larger" if self.best else "",
            "p99 takes 1,000 rows" if kl.is_claimable and not self.arms[0].tail else "",
        )

    def _on_settings(self) -> Iterator[str]:
        """Each arm against the first that has the same checkpoint."""
        firsts: dict[str, Standing] = {}
        for arm in (self.teacher, *self.arms):
            first = firsts.setdefault(arm.checkpoint.identity, arm) if arm.checkpoint else arm
            if first is arm or not (changed := changes(self.records.protocol, first.name, arm.name)):
                continue
            kl, top1, nll = (arm.over(first, metric).for_quoting for metric in ("kl", "top1", "nll"))
            margin = self.measure.spell_size(self.measure.margin)
            yield (
                f"{arm.name} is {first.name} with {changed}. That changes mean KL by"
                f" {gap_cell(kl, figures.signed_nats).text} nats: {self._decision(first, arm).outcome}, where the"
                f" margin is {margin}. It changes top-1 by {gap_cell(top1, figures.points).text} points, and"
                f" perplexity by {_ratio_cell(nll, _change, less=1).text}."
            )

    def _on_neighbours(self) -> Iterator[str]:
        gaps = {(first.name, second.name): second.over(first, "kl") for first, second in neighbours(self.arms)}
        gaps = {pair: gap for pair, gap in gaps.items() if gap.is_claimable}
        alike = {pair: gap for pair, gap in gaps.items() if not gap.is_told_from_zero}
        for (first, second), gap in alike.items():
            paired = gap_cell(gap.for_quoting, figures.signed_nats).text
            yield f"{first} and {second} cannot be told apart in mean KL: row by row, {second} differs by {paired}."
        if len(gaps) > len(alike):
            yield f"Row by row, all {'other ' * bool(alike)}neighbours in size or in mean KL can be told apart."

    def _plot(self) -> Plot | None:
        from enginecompare.blocks.precision.plots import card_plot

        return card_plot(self.records.look, self.arms, self.best, self.measure.margin, self.teacher.name)
