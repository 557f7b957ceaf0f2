"""Block Q's results in a run."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np
from typing_extensions import Self

from enginecompare.base import figures
from enginecompare.base.errors import EcError, InputError
from enginecompare.base.figures import Spelling
from enginecompare.base.jsonio import Json
from enginecompare.base.text import capitalised, counted
from enginecompare.base.windows import Window
from enginecompare.blocks.block import Block, Divergences, Exercise, Headline, Results, SampleSize, WindowValue
from enginecompare.blocks.precision import row_checks
from enginecompare.blocks.precision.card import CardMaker, describe_share
from enginecompare.blocks.precision.measures import PanelSide, is_broken
from enginecompare.blocks.precision.panel_figures import PanelFigures
from enginecompare.blocks.precision.panel_state import capture_coverage, panel_states, score_coverages, with_rows
from enginecompare.blocks.precision.records import (
    CAPTURE,
    PANEL_PLAN,
    SCORES_INDEX,
    CaptureRecord,
    primary_rows,
    selected,
)
from enginecompare.blocks.precision.sampling import half_widths
from enginecompare.blocks.precision.scored_panel import MEAN_OF, ScoredPanel, Series, why_not_comparable
from enginecompare.blocks.precision.standings import Standings
from enginecompare.blocks.precision.tables import context_table, describe_kl, describe_size, panel_tables
from enginecompare.blocks.precision.verifying import Rescoring, check_panel
from enginecompare.blocks.precision.window_checks import WINDOW_CHECKS, Contrast, few_clusters
from enginecompare.blocks.precision.windows import describe_text, load_windows
from enginecompare.blocks.records import Records
from enginecompare.changes.change import EnginePath
from enginecompare.compare.bootstrap import Columns
from enginecompare.compare.finding import Finding, Findings, NotRun, Subject
from enginecompare.compare.ladder import Ladder
from enginecompare.compare.measure import Side
from enginecompare.display.exhibits import Choice, Exhibits, Passage, Token, token_texts
from enginecompare.display.page import Card, Facts, Page, Plot, Section
from enginecompare.display.table import NOT_AVAILABLE, Cell, Table, figure
from enginecompare.inspection.inspection import Inspection
from enginecompare.prompts.prompt_set import built, load_tokenizer
from enginecompare.protocol.bundle import has_public_text
from enginecompare.protocol.model import Pair
from enginecompare.protocol.panels import TEACHER
from enginecompare.runs.run import Run
from enginecompare.schedule.coverage import Coverage

_TOKENS_AROUND = 80


def _worst_stretches(table: Columns, limit: int) -> Iterator[tuple[int, range]]:
    """Each as a window's index and the positions of its tokens. No two overlap."""
    kl = np.nan_to_num(table["kl"], nan=0, posinf=np.finfo(float).max)
    for _ in range(limit):
        if kl[worst := int(kl.argmax())] <= 0:
            return
        window, position = int(table["window"][worst]), int(table["row"][worst]) + 1
        is_near = (table["window"] == window) & (abs(table["row"] + 1 - position) <= 2 * _TOKENS_AROUND)
        kl = np.where(is_near, 0, kl)
        yield window, range(max(0, position - _TOKENS_AROUND), position + _TOKENS_AROUND // 2)


def _passages(
    panel: ScoredPanel, series: Series, windows: Sequence[Window], pieces: list[bytes], limit: int
) -> Iterator[Passage]:
    def spelt(token: int) -> str:
        return pieces[token].decode(errors="replace") if token < len(pieces) else f"<id {token}>"

    table = panel.tables[series]
    theirs, own = ("a_argmax", "b_argmax") if panel.kind == "pair" else ("ref_argmax", "argmax")
    teacher = (panel.reference.teacher or "the teacher") if series.first == TEACHER else series.first
    for index, positions in _worst_stretches(table, limit):
        window, rows = windows[index], selected(table, table["window"] == index)
        scored = {
            row + 1: (float(rows["kl"][at]), spelt(rows[theirs][at]), spelt(rows[own][at]))
            for at, row in enumerate(rows["row"].tolist())
            if row + 1 in positions
        }
        texts = token_texts(pieces[token] for token in window.tokens[positions.start : positions.stop])
        tokens = [
            Token(text, *scored.get(position, (None, "", ""))) for position, text in zip(positions, texts, strict=False)
        ]
        yield Passage(
            series.second, teacher, "KL", f"{panel.title}, {panel.windows[index].doc_id or window.id}", tokens
        )


def kl_exhibits(run: Run, panels: Sequence[ScoredPanel], choice: Choice) -> Exhibits:
    """Each arm in the first panel that has it."""
    exhibits, due = Exhibits(), set(choice.arms if "tokens" in choice.kinds else ())
    try:
        pieces = load_tokenizer(run).pieces() if panels and due else []
        for panel in panels:
            for series in (series for series in panel.tables if series.second in due):
                if not pieces:
                    raise InputError("the protocol names no tokenizer.")
                due.remove(series.second)
                windows = load_windows(run, built(run, PANEL_PLAN, panel.name))
                exhibits.passages += _passages(with_rows(run, panel, windows), series, windows, pieces, choice.limit)
    except EcError as error:
        exhibits.notes.append(f"The scored text cannot be shown: {error}")
    return exhibits


_PANEL_CHECKS = (
    row_checks.determinism,
    row_checks.matched_floor,
    row_checks.outliers,
    row_checks.duplicated_text,
    row_checks.fragile_windows,
)
_TEXT_ORIGINS = {
    "unknown": "is of unknown origin",
    "greedy": "was generated greedily by a model",
    "sampled": "was sampled from a model",
}


class PrecisionResults(Results):
    def __init__(self, block: Block, records: Records) -> None:
        super().__init__(block, records)
        self.captures = {name: records.by_name(CAPTURE, lambda capture: capture.label, name) for name in self.parts}
        indexes = {name: records.find(SCORES_INDEX, name) for name in self.parts}
        self.panels = {name: ScoredPanel.from_index(index, records.folder) for name, index in indexes.items() if index}
        for name, panel in self.panels.items():
            panel.heed(
                self.protocol.panels[name], records.run.find(PANEL_PLAN, name), is_named=self.protocol.names_panels
            )
        self.derived = {name: PanelFigures(panel, self.protocol) for name, panel in self.panels.items()}

    @cached_property
    def shown(self) -> dict[str, PanelFigures]:
        """Without the arms whose figures a finding has voided. A panel may then have no series left."""
        shown = dict(self.derived)
        for name, panel in self.panels.items():
            if void := [one for one in panel.arms if self.records.has_void_figures(name, *panel.subject(one).arms)]:
                shown[name] = PanelFigures(panel.without(void), self.protocol)
        return shown

    def has(self, part: str, arm: str) -> bool:
        return part in self.panels and PanelSide.of(self.panels[part], arm) is not None

    def _absent(self, name: str) -> dict[str, str]:
        """Each label that a panel declares and shows no figures of, with the reason."""
        spec, shown = self.protocol.panels[name], self.shown[name].panel.arms if name in self.panels else []
        scored = self.panels[name].arms if name in self.panels else []
        return {
            label: "not checked: see the caveats" if label in scored else self.records.remark_on_absent(name, arm)
            for arm in spec.arms
            for label in spec.labels(arm)
            if label not in shown
        }

    def coverages(self) -> Iterator[Coverage]:
        for state in panel_states(self.records.run):
            captures = [capture_coverage(state, label) for label in state.arm_of]
            yield from captures
            # What has not been captured is not scored either, and once is enough to say so.
            lacking = {coverage.arm for coverage in captures if coverage.missing}
            yield from (
                coverage for coverage in score_coverages(state) if coverage.arm not in lacking or coverage.faults
            )

    def unlike(self, part: str, arm: str, other: Side[Self]) -> str | None:
        if other.results is self:
            return None
        advice = "; start the run with --reuse-teacher to take over the earlier ones"
        return why_not_comparable(self.panels[part], other.results.panels[part], teacher_advice=advice)

    def _all_captures(self) -> list[CaptureRecord]:
        return [capture for captures in self.captures.values() for capture in captures.values()]

    def engine_facts(self, arm: str) -> list[Json]:
        return [capture.engine or {} for capture in self._all_captures() if capture.arm == arm]

    def findings(self) -> Findings:
        if not self.panels:
            yield NotRun("precision", Subject(), "Block Q has not been scored")
        for name, panel in self.panels.items():
            yield from row_checks.broken_arms(panel)
            yield from row_checks.faulty_rows(self.derived[name])
            yield from self.derived[name].fidelity.findings(panel)
            yield from few_clusters(panel)
            for check in _PANEL_CHECKS:
                yield from check(panel)
            for contrast in Contrast.all_in(panel, self.protocol.comparisons, self.protocol.margins):
                for contrast_check in (*WINDOW_CHECKS, row_checks.repeat_noise):
                    yield from contrast_check(contrast)
                yield from row_checks.entropy(contrast, self.protocol.panels[name].text_origin == "greedy")

        for name in self.panels:
            if origin := _TEXT_ORIGINS.get(self.protocol.panels[name].text_origin):
                title = self.protocol.title_of(name)
                text = f"The text of {title} {origin}, and may favour the engine family that wrote it."
                yield Finding("text-origin", self.panels[name].subject(), "note", text)
            yield from self._on_the_text(name)

    def _on_the_text(self, name: str) -> Findings:
        plan, lengths = self.records.run.find(PANEL_PLAN, name), self.protocol.panels[name].lengths
        panel, goal = self.panels[name], self.protocol.panels[name].goal
        if goal and (widest := max(half_widths(panel).values(), default=0)) > goal:
            text = (
                f"{panel.heading}: the sample ended at {len(panel.windows)} windows, where the widest interval reaches"
                f" {widest:.0%} of its KL. The goal was {goal:.0%}; `ec enlarge` goes on."
            )
            yield Finding("sample-goal", panel.subject(), "note", text, {"widest": widest})
        if plan is None or plan.text is None:
            return
        text, share = f"{panel.heading}: the windows hold {describe_share(plan.text)}.", plan.text
        # Sorted by name, the first documents are often all of one kind.
        if share.documents_taken < share.documents and self._leaves_documents_out(name):
            text += ' They are the first, and so no sample of the text. In a new run, give the panel cut = "random".'
            yield Finding("first-documents", panel.subject(), "objection", text)
        else:
            yield Finding("text-share", panel.subject(), "note", text)
        if not self.protocol.scores_chats(name) and (
            short := sorted(window.n_tokens for window in plan.windows if window.n_tokens < min(lengths))
        ):
            text = (
                f"In {self.protocol.title_of(name)}, {len(short)} of {counted(len(plan.windows), 'window')} have under"
                f" {min(lengths):,} tokens, and one only {short[0]:,}, since their documents end there. To make one"
                " text of short records, give the documents `join`."
            )
            yield Finding(
                "short-windows",
                self.panels[name].subject(),
                "notice" if 2 * len(short) > len(plan.windows) else "note",
                text,
            )

    def _leaves_documents_out(self, name: str) -> bool:
        """For want of windows, and not because they are too short. Conversations take turns by their kind."""
        spec = self.protocol.panels[name]
        is_capped = spec.windows == len(self.panels[name].windows)
        return is_capped and not (spec.takes_prefixes or self.protocol.scores_chats(name))

    @property
    def _primary_panel(self) -> ScoredPanel | None:
        """The first with a teacher or a reference."""
        return next((panel for panel in self.panels.values() if panel.kind != "pair"), None)

    @property
    def _leading(self) -> PanelFigures | None:
        """The primary panel, or else the first that holds two arms against each other."""
        between = (panel for panel in self.panels.values() if panel.pairs)
        panel = self._primary_panel or next(between, None)
        return self.derived[panel.name] if panel else None

    def headline(self) -> Headline:
        if (derived := self._leading) is None:
            return Headline()
        panel, unit, has_teacher = derived.against_one, derived.unit(), derived.panel.kind != "pair"

        def cell(metric: str, spell: Spelling, arm: str) -> Cell:
            if (side := PanelSide.of(panel, arm)) is None:
                return NOT_AVAILABLE if self.has(panel.name, arm) else self.records.headline_of_absent(panel.name, arm)
            if not side.labels:
                return Cell("teacher" if has_teacher else "baseline")
            if self.records.has_void_figures(panel.name, panel.reference.teacher or "", arm):
                return Cell("not checked")
            shown = figure(side.mean(metric, unit), spell)
            return Cell(f"{shown.text} BROKEN", shown.figures) if metric == "kl" and is_broken(side.table) else shown

        title = "KL, nats" if has_teacher else f"KL from {panel.reference.teacher}, nats"
        columns = {title: partial(cell, "kl", figures.nats), "Top-1": partial(cell, "top1", figures.percent)}
        weights = "; each document counts equally" if unit == "document" else ""
        return Headline(columns, f"Precision: {panel.title}, {describe_kl(derived.panel)}{weights}.", panel.name)

    def amount(self) -> str:
        if (derived := self._leading) is None:
            return ""
        panel, others = derived.panel, len(self.panels) - 1
        teacher = f", against {panel.reference.teacher}" if panel.reference.teacher else ""
        more = f", and {counted(others, 'further panel')}" if others else ""
        return describe_size(panel, row="token") + teacher + more

    @cached_property
    def _standings(self) -> Standings | None:
        return Standings(self.records, derived) if (derived := self._leading) else None

    def ranked(self) -> list[Pair]:
        own = self._standings
        return [(own.teacher.name, arm) for arm in own.declared] if own and own.is_ladder else []

    def exercised(self, arm: str) -> list[Exercise]:
        def of(name: str, panel: ScoredPanel) -> Exercise:
            is_decoded = (self.protocol.panels[name].shape or self.protocol.arms[arm].shape) == "decode"
            paths: list[EnginePath] = ["prefill", "decoding"] if is_decoded else ["prefill"]
            return Exercise(name, paths, max(window.n_tokens for window in panel.windows))

        return [
            of(name, panel) for name, panel in self.panels.items() if arm in panel.arms and arm in self.protocol.arms
        ]

    def ladder(self) -> Ladder | None:
        return self._standings.ladder() if self._standings else None

    def card(self) -> Card | None:
        return CardMaker(self._standings).make() if self._standings else None

    def samples(self) -> dict[str, SampleSize]:
        samples = {}
        for name, panel in self.panels.items():
            spec, plan = self.protocol.panels[name], self.records.run.find(PANEL_PLAN, name)
            if plan and spec.documents and not spec.takes_prefixes:
                is_short = spec.windows == "all" or len(plan.windows) < int(spec.windows or 0)
                samples[name] = SampleSize(
                    len(panel.windows), len(plan.windows), plan.draw.is_whole if plan.draw else is_short
                )
        return samples

    def window_values(self, part: str) -> list[WindowValue]:
        """In a pair panel they are against its first arm."""
        values, panel = [], self.derived[part].against_one if part in self.derived else None
        for series, table in panel.tables.items() if panel else ():
            assert panel
            scored = selected(table, primary_rows(table))
            for window, span in panel.window_spans(scored):
                means = {name: float(scored[name][span].mean()) for name in ("kl", "nll", "top1") if name in scored}
                kind, tokens = window.domain or window.doc_type, int(span.stop - span.start)
                values.append(WindowValue(part, series.second, window.window_id, window.doc_id, kind, tokens, **means))
        return values

    def texts(self) -> dict[str, str]:
        named = (name for name, spec in self.protocol.panels.items() if spec.text or spec.windows_from)
        return {name: describe_text(self.records.run, name) for name in named}

    def divergences(self) -> Divergences | None:
        if self._primary_panel is None or not (panel := self.shown[self._primary_panel.name].panel).tables:
            return None
        arms = [arm for arm in self.protocol.used_arms if not self.protocol.arms[arm].relaunch_of]
        sides = {arm: side for arm in arms if (side := PanelSide.of(panel, arm))}
        unit = self.derived[panel.name].unit()
        means = {arm: mean for arm, side in sides.items() if (mean := side.mean("kl", unit)) is not None}
        return Divergences(means, next((arm for arm in means if arm not in panel.arms), None), panel.heading)

    def tables(self) -> list[Table]:
        tables = []
        for name in self.parts:
            absent = self._absent(name)
            if name in self.panels and self.shown[name].panel.tables:
                tables += panel_tables(self.shown[name], absent)
                tables += filter(None, [None if self.protocol.scores_chats(name) else self._by_context(name)])
            else:
                rows = [[Cell(label), Cell(reason)] for label, reason in absent.items()]
                tables.append(
                    Table(f"{name}-arms", capitalised(self.protocol.title_of(name)), ["Arm", "Remark"], rows=rows)
                )
        return tables

    def _by_context(self, name: str) -> Table | None:
        unit = self.derived[name].unit()
        return context_table(self.shown[name].panel, unit, self.records.measures[f"{name}.kl"]) if unit else None

    def page(self, tables: list[Table]) -> Page:
        from enginecompare.blocks.precision.plots import panel_plots

        sections = []
        for name, spec in self.protocol.panels.items():
            own = [table for table in tables if table.id.rpartition("-")[0] == name]
            plots = list(panel_plots(self.records.look, self.shown[name].panel)) if name in self.panels else []
            is_declared = any(comparison.metrics_of(name) for comparison in self.protocol.comparisons)
            plots += self.records.difference_plots(name) if is_declared else self._undeclared_plots(name)
            sections.append(Section(capitalised(self.protocol.title_of(name)), spec.about, own[:1], plots, own[1:]))
        about = (
            "How far each arm's next-token distribution lies from another on the same text. KL is in nats, and lower is"
            " closer."
        )
        if self.protocol.names_panels:
            about += " Compare figures only within a panel: each has its own text and its own kind of KL."
        return Page("precision", self.block.title, about, sections)

    def method(self) -> dict[str, Facts]:
        [facts] = (method := super().method()).values()
        return method if self.protocol.names_panels else {"Precision": [("Windows", text) for _, text in facts]}

    def _undeclared_plots(self, name: str) -> Iterator[Plot]:
        from enginecompare.display.difference_plots import difference_plot

        if (panel := self.panels.get(name)) and panel.kind != "pair":
            measure = self.records.measures[f"{name}.kl"]
            pairs = [
                pair for pair in panel.pairs if not any(MEAN_OF in one or one in panel.repeat_labels for one in pair)
            ]
            decisions = [self.records.decision(measure, pair) for pair in pairs]
            yield from difference_plot(self.records.look, measure, decisions, declared=False)

    def exhibits(self, run: Run, choice: Choice) -> Exhibits:
        return kl_exhibits(run, list(self.panels.values()), choice)

    def check(self, inspection: Inspection) -> None:
        for name, derived in self.derived.items():
            check_panel(inspection, derived, self.protocol.panels[name], self.captures[name])
            if derived.panel.has_rows and not has_public_text(self.protocol, name):
                inspection.result.reservations.append(
                    f"q/{name} holds a value for each token, from which its text can be read back. If that text is"
                    " private, do not publish the run before `ec score` and `ec summarize` have taken those out"
                )

    def left_to_deep(self) -> str | None:
        return "that the per-row results follow from the engines' rows, which needs --deep" if self.panels else None

    def check_deeply(self, inspection: Inspection, run: Run) -> None:
        if not self.parts:
            return
        with inspection.check("rows") as check:
            scored = sum(Rescoring(inspection, run, self.records, panel).check(check) for panel in self.panels.values())
            check.detail = f"{counted(scored, 'row')} scored again"
