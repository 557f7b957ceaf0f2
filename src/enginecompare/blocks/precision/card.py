"""The model card of a panel. It is pasted where nobody knows ec, so it speaks of files and tokens."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from enginecompare.base import figures
from enginecompare.base.files import format_bytes
from enginecompare.base.text import by_arm, counted, enumerated
from enginecompare.blocks.precision.measures import MIN_CLUSTERS
from enginecompare.blocks.precision.panel_figures import PanelFigures
from enginecompare.blocks.precision.records import PANEL_PLAN, TextShare, primary_rows
from enginecompare.blocks.precision.scored_panel import ScoredPanel
from enginecompare.blocks.precision.standings import Standing, Standings, by_size
from enginecompare.blocks.precision.tables import POSITIVE, SHARE, describe_kl, gap_cell, kinds_table
from enginecompare.blocks.precision.windows import describe_text
from enginecompare.blocks.records import Records
from enginecompare.compare.decision import PASSES, SIGNS, Decision, decide
from enginecompare.compare.measure import RATIO, Difference
from enginecompare.compare.pick import conclusion
from enginecompare.display.page import CARD_TABLE, Card, Facts, Plot, listed, listed_settings, sentences
from enginecompare.display.table import NOT_AVAILABLE, NOT_DECLARED, Cell, Table, figure
from enginecompare.protocol.model import Arm, Protocol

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


def describe_sample(panel: ScoredPanel) -> str:
    """Of a random sample: how it stands to the text."""
    assert panel.draw
    text = f"{panel.draw.characters:,} characters in {counted(panel.draw.documents, 'document')}"
    return f"all of the text's {text}" if panel.is_whole_text else f"drawn at random from the text's {text}"


def _amount(records: Records, panel: ScoredPanel) -> str:
    spec, plan = records.protocol.panels[panel.name], records.run.find(PANEL_PLAN, panel.name)
    shortest, *_, longest = sorted([window.n_tokens for window in panel.windows] * 2)
    tokens = f"{longest:,}" if shortest == longest else f"up to {longest:,}"
    size = (
        f"{counted(int(primary_rows(panel.fullest_table).sum()), 'token')} in {counted(len(panel.windows), 'window')}"
    )
    reach = (
        describe_sample(panel)
        if panel.draw
        else f"which hold {describe_share(plan.text)}"
        if plan and plan.text
        else ""
    )
    return sentences(
        listed(filter(None, [f"{size} of {tokens} tokens", reach])),
        f"Only the last {spec.scored_rows:,} of a window are scored" if spec.scored_rows else "",
        "In conversations only the assistant's turns are scored" if records.protocol.scores_chats(panel.name) else "",
        f"The second half of each is scored, as by llama-perplexity -c {longest}" * (spec.cut == "llama-perplexity"),
    )


def _how_kl_was_found(panel: ScoredPanel) -> str:
    if not panel.is_sketched:
        return describe_kl(panel).removeprefix("KL ").replace("the teacher", "that model").capitalize()
    return "Over the full vocabulary: exactly for that model's likeliest tokens, and from random draws for the others"


def _build(records: Records, name: str) -> str:
    facts = records.build_facts(name)
    found = (next((str(one[key]) for one in facts if one.get(key)), "") for key in ("version", "build"))
    return listed(filter(None, found)) or records.protocol.arms[name].engine


def card_facts(records: Records, derived: PanelFigures, teacher: Standing, arms: Sequence[Standing]) -> Facts:
    protocol, panel = records.protocol, derived.panel
    names = [name for name in dict.fromkeys(arm.name for arm in (teacher, *arms)) if name in protocol.arms]
    published = protocol.panels[panel.name].source
    facts = {
        "Model": _model(records, [teacher, *arms]),
        "Compared with": f"the rows in {published}" if published else teacher.file_name,
        "Text": describe_text(records.run, panel.name),
        "Amount": _amount(records, panel),
        "KL": _how_kl_was_found(panel),
        "Build": "; ".join(by_arm(names, lambda name: _build(records, name))),
        "Changes": records.changes_in_words(),
        "Covers": records.reach_in_words(),
        "Ran on": records.devices(names),
        "Settings": "; ".join(by_arm(names, lambda name: listed_settings(_settings(protocol.arms[name])))),
    }
    return [(term, sentences(text)) for term, text in facts.items() if text]


# A perplexity that no vocabulary can give. Beyond it, exp overflows.
_LARGEST_NLL = 100


def _exp(value: float) -> float:
    return math.inf if value > _LARGEST_NLL else math.exp(value)


def _ratio_cell(log: Difference, spell: figures.Spelling, less: float = 0) -> Cell:
    bounds = (
        [_exp(end) - less for end in log.widest.bounds]
        if log.is_claimable and log.widest.low < log.widest.high
        else None
    )
    return figure(_exp(log.estimate) - less, spell, bounds)


def _perplexity(value: float) -> str:
    return f"{value:.3f}" if value < 10 else f"{value:.2f}" if value < 1e4 else f"{value:.3g}"


def _change(share: float) -> str:
    return f"{100 * share:+.2f}%" if share < 10 else f"{share + 1:.3g}x"


@dataclass
class CardMaker:
    standings: Standings

    def __post_init__(self) -> None:
        own = self.standings
        self.records, self.derived, self.teacher, self.arms = own.records, own.derived, own.teacher, own.arms
        self.part = own.derived.panel.name
        self.measure = self.records.measures[f"{self.part}.kl"]
        ladder = self.records.ladder
        self.ladder = ladder if ladder and ladder.part == self.part else None
        files = Counter(arm.file_name for arm in (self.teacher, *self.arms))
        self.names = {
            arm.name: arm.file_name if files[arm.file_name] == 1 else arm.name for arm in (self.teacher, *self.arms)
        }
        """Arms that differ only in how they are run go by their own names."""

    def make(self) -> Card | None:
        if not self.arms:
            return None
        found = self.records.conclusion or conclusion(self._against_teacher, self.records.sizes, None)
        facts = card_facts(self.records, self.derived, self.teacher, self.arms)
        further = [table for table in (self._steps(), self._kinds(), self._hashes()) if table.rows]
        conclusions = [found, *self._on_settings()]
        return Card(self._table(), conclusions, facts, self._plot, further, self._for_the_answer(), self.part)

    @cached_property
    def _against_teacher(self) -> list[Decision]:
        """Those that were asked for. Where nothing is compared and there is no ladder, that of each arm's mean KL."""
        if self.records.decisions or self.ladder:
            return [
                one
                for one in self.records.decisions
                if one.baseline == self.teacher.name and one.measure.topic in ("precision", one.measure.title)
            ]
        return [self._decision(self.teacher, arm) for arm in self.arms]

    def _decision(self, baseline: Standing, arm: Standing) -> Decision:
        """In mean KL. Published rows are no arm, and a pair panel holds only some arms against each other."""
        pair = baseline.name, arm.name
        if baseline.name in self.records.protocol.arms and (
            self.derived.panel.kind != "pair" or baseline is self.teacher
        ):
            return self.records.decision(self.measure, pair)
        return decide(pair, self.measure, arm.over(baseline, "kl"), self.records.objections)

    def _remark(self, arm: Standing) -> str:
        """Only an exception gets one, and an arm of which something was asked."""
        if arm.is_broken:
            return "BROKEN"
        own = [one for one in self._against_teacher if one.candidate == arm.name]
        telling = min(own, key=lambda one: list(SIGNS).index(one.outcome), default=None)
        remarks = (
            [telling.outcome + f" in {telling.measure.label}" * (telling.measure is not self.measure)]
            if telling
            else []
        )
        if self.ladder and arm.name not in (rung.arm for rung in self.ladder.rungs):
            remarks.append("not ranked")
        elif self.ladder and arm.name in self.ladder.beaten:
            remarks.append(f"beaten by {self.ladder.beaten[arm.name]}")
        return "; ".join(remarks)

    def _cells(self, arm: Standing) -> dict[str, Cell]:
        bits = arm.checkpoint.facts.bits_per_weight if arm.checkpoint else None
        cells = {
            "File": Cell(self.names[arm.name]),
            "Size": figure(arm.size, format_bytes) if arm.size else NOT_DECLARED,
            "Bits per weight": figure(bits, figures.fixed(2)) if bits else NOT_DECLARED,
        }
        perplexity = {"Perplexity": figure(_exp(arm.side.mean("nll", arm.unit) or 0), _perplexity)}
        if arm.is_teacher:
            return cells | perplexity | {"Remark": Cell("reference")}
        tail = arm.tail
        return cells | {
            "Mean KL": gap_cell(arm.kl.for_quoting, figures.nats, POSITIVE),
            "p99 KL": figure(tail.estimate, figures.nats, tail.bounds if tail.low < tail.high else None)
            if tail
            else NOT_AVAILABLE,
            "Top-1": gap_cell(arm.over(None, "top1").for_quoting, figures.percent, SHARE, start=1),
            **perplexity,
            "Perplexity change": _ratio_cell(arm.over(None, "nll"), _change, less=1),
            "Remark": Cell(self._remark(arm)),
        }

    @cached_property
    def _rows(self) -> dict[str, dict[str, Cell]]:
        return {arm.name: self._cells(arm) for arm in by_size(self.arms)}

    def _table(self) -> Table:
        rows = [self._cells(self.teacher), *self._rows.values()]
        columns = [name for name in max(rows, key=len) if any(row.get(name) is not NOT_DECLARED for row in rows)]
        table = Table(CARD_TABLE, "Model card", columns, self._note())
        for row in rows:
            table.add(*(row.get(name, "") for name in columns))
        for name, reason in self._absent.items():
            table.add(name, *[""] * (len(columns) - 2), reason)
        return table

    @cached_property
    def _absent(self) -> dict[str, str]:
        def reason(name: str) -> str:
            if self.standings.is_void(name):
                return "not checked"
            is_unfinished = name in self.derived.against_one.arms and name not in self.records.failed_arms
            return "unfinished" if is_unfinished else self.records.remark_on_absent(self.part, name)

        return {name: reason(name) for name in self.standings.declared if name not in self._rows}

    def _note(self) -> str:
        kl, teacher, panel = self.arms[0].kl, self.teacher.name, self.derived.panel
        units = kl.unit.counted(kl.count)
        intervals = f"Brackets hold 95% intervals over {units}" + ", for this text" * bool(panel.draw)
        if not kl.is_claimable:
            intervals = f"There are no intervals, which take {MIN_CLUSTERS} {kl.unit.name}s, and it has {units}"
        elif panel.is_whole_text:
            intervals = "All of the text was scored, so brackets hold only the error of the method"
        judged = (one.measure for one in self._against_teacher if one.measure.tolerance)
        margins = {f"{measure.spelt_tolerance} in {measure.label}": None for measure in judged}
        return sentences(
            f"KL says in nats how far a file's next-token probabilities lie from those of {teacher}: lower is closer",
            "" if self.measure.says_which_is_right else "It does not say which of them is right",
            "One token in a hundred is worse than p99" + " (which takes 1,000 tokens)" * (not self.arms[0].tail),
            "Top-1 is how often both find the same token likeliest",
            intervals,
            f"A remark gives the decision against {teacher}, by a margin of {enumerated(margins)}" if margins else "",
        )

    @cached_property
    def _step_cells(self) -> dict[str, tuple[str, Cell, Cell]]:
        """For each arm: the next smaller that is not beaten, the bytes that it has more, and the ratio of their KL."""
        cells = {}
        for lower, upper in pairwise(self.ladder.unbeaten if self.ladder else ()):
            ratio = self.ladder and self.ladder.log_ratio(lower.arm, upper.arm)
            more = figure(upper.size - lower.size, lambda size: f"+{format_bytes(size)}")
            cells[upper.arm] = lower.arm, more, _ratio_cell(ratio, RATIO.spell) if ratio else NOT_AVAILABLE
        return cells

    def _steps(self) -> Table:
        note = "The larger file's mean KL over the smaller one's, on the same tokens. At 1x it gains nothing."
        table = Table("card-steps", "What each step up buys", ["From", "To", "Size", "Mean KL"], note)
        for arm, (lower, *cells) in self._step_cells.items():
            table.add(lower, arm, *cells)
        return table

    def _kinds(self) -> Table:
        table = kinds_table(self.derived.against_one, self.teacher.unit, [arm.name for arm in by_size(self.arms)])
        return replace(table, id="card-kinds", title="Mean KL by kind of text")

    def _hashes(self) -> Table:
        table = Table("card-files", "The files that were measured", ["Name here", "File", "SHA-256"], detail=True)
        for arm in (self.teacher, *by_size(self.arms)):
            for name, sha256 in arm.files.items():
                table.add(arm.name, name, sha256)
        return table

    def _for_the_answer(self) -> dict[str, dict[str, Cell]]:
        if self.ladder is None:
            return {}
        steps = {arm: Cell(remark) for arm, cells in self._rows.items() if (remark := cells["Remark"].text)}
        for arm, (lower, more, ratio) in self._step_cells.items():
            steps[arm] = Cell(f"{more.text} over {lower}\nKL {ratio.text}", ratio.figures)
        kl, top1 = ({arm: cells[name] for arm, cells in self._rows.items()} for name in ("Mean KL", "Top-1"))
        kl |= {arm: Cell(reason.partition(":")[0]) for arm, reason in self._absent.items()}
        if any(one.measure is self.measure for one in self._against_teacher):
            return {"Step up": steps}
        return {"Precision: mean KL, nats": kl, "Top-1": top1, "Step up": steps}

    def _on_settings(self) -> Iterator[str]:
        """Each arm against the first that has the same checkpoint."""
        firsts: dict[str, Standing] = {}
        for arm in (self.teacher, *self.arms):
            first = firsts.setdefault(arm.checkpoint.identity, arm) if arm.checkpoint else arm
            if first is arm or not (changed := changes(self.records.protocol, first.name, arm.name)):
                continue
            kl, top1, nll = (arm.over(first, metric).for_quoting for metric in ("kl", "top1", "nll"))
            margin, decision = self.measure.spell_size(self.measure.margin), self._decision(first, arm)
            beyond = (
                one for one in self.records.decisions if one.pair == decision.pair and one.measure.part != self.part
            )
            rest = [f"In {one.measure.label} it is {one.outcome}." for one in beyond if one.outcome not in PASSES]
            yield (
                f"{arm.name} is {first.name} with {changed}. That changes mean KL by"
                f" {gap_cell(kl, figures.signed_nats).text} nats: {decision.outcome}, where the"
                f" margin is {margin}. It changes top-1 by {gap_cell(top1, figures.points).text} points, and"
                f" perplexity by {_ratio_cell(nll, _change, less=1).text}. {' '.join(rest)}"
            ).strip()

    def _plot(self) -> Plot | None:
        from enginecompare.blocks.precision.plots import card_plot

        best = [arm for arm in self.arms if self.ladder and arm.name in (rung.arm for rung in self.ladder.unbeaten)]
        is_asked = any(one.measure is self.measure for one in self._against_teacher)
        return card_plot(
            self.records.look, self.arms, best, self.measure.margin if is_asked else None, self.teacher.name
        )
