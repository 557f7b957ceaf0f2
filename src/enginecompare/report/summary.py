"""A run's summary: the one source of the terminal's tables, SUMMARY.md and the site."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from enginecompare.base import figures
from enginecompare.blocks.block import Results
from enginecompare.blocks.records import Records
from enginecompare.changes.change import PATHS
from enginecompare.compare.decision import LOSSES, Audit, StoredAudit
from enginecompare.compare.finding import Finding, Findings, Subject
from enginecompare.display.page import Card, for_strangers
from enginecompare.display.table import NOT_AVAILABLE, NOT_DECLARED, Cell, Table, TableFigures, figure
from enginecompare.report.amendment import LateChange, amendment_of
from enginecompare.report.answer import ANSWER, Screen, answer_of
from enginecompare.report.searches import explanation_tables, recipe_table
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Artifact, RecordPath
from enginecompare.runs.redaction import hide_private
from enginecompare.search.causes import Explanation, Explanations
from enginecompare.search.recipe import Recipe

FINDINGS = RecordPath(layout.FINDINGS, StoredAudit)
EXPLANATIONS = RecordPath(layout.block_summary(layout.SEARCHES), Explanations)
TABLE_FIGURES = RecordPath(layout.TABLE_FIGURES, TableFigures)


@dataclass(frozen=True)
class Summary:
    records: Records
    headline: Table
    audit: Audit
    block_tables: dict[Results, list[Table]]
    """Of each block that the protocol declares."""
    arms: list[Table]
    card: Card | None
    amendment: LateChange | None
    screen: Screen
    explanations: list[Explanation]
    recipe: Recipe | None

    @classmethod
    def of(cls, records: Records) -> "Summary":
        declared = [results for results in records.results if results.parts]
        tables = {results: [one for one in results.tables() if not one.says_nothing] for results in declared}
        card = next(filter(None, (results.card() for results in declared)), None)
        headline = _headline(records, declared)
        audit = Audit.of(records.decisions, [*records.findings, *_multiplicity(records)])
        amendment = amendment_of(records)
        screen = answer_of(records, audit, headline, card, amendment.text if amendment else "")
        arms, searches = [_arms(records), *_changes(records)], (Explanation.all_in(records), Recipe.in_run(records))
        return cls(records, headline, audit, tables, arms, card, amendment, screen, *searches)

    @property
    def title(self) -> str:
        return self.records.protocol.title

    @property
    def exploratory(self) -> bool:
        return bool(self.records.deviations)

    @property
    def caveats(self) -> list[str]:
        """Those of the audit, then the protocol's own notes."""
        return [*dict.fromkeys(finding.text for finding in self.audit.caveats), *self.records.protocol.notes]

    @property
    def card_conclusions(self) -> list[str]:
        texts = [*(self.card.conclusions if self.card else ()), *([self.amendment.text] if self.amendment else ())]
        return list(map(for_strangers, texts))

    @property
    def card_caveats(self) -> list[str]:
        """Those that bear on what a card shows or concludes."""
        parts = {"", self.card and self.card.part, *(one.measure.part for one in self.records.decisions)}
        texts = [finding.text for finding in self.audit.caveats if finding.subject.part in parts]
        return [*map(for_strangers, dict.fromkeys(texts)), *self.records.protocol.notes]

    @property
    def verdicts_and_caveats(self) -> dict[str, list[str]]:
        """A caveat that the answer has word for word is left to it."""
        verdicts = [decision.text for decision in self.audit.decisions]
        rest = [text for text in self.caveats if text not in self.screen.answer.caveats]
        return {"Every verdict": verdicts, "Caveats in detail": rest}

    @property
    def further_lists(self) -> dict[str, list[str]]:
        not_run = [f"{check.id}: {check.reason}." for check in self.audit.not_run]
        return {
            "Further findings": [finding.text for finding in self.audit.notes],
            "Checks that could not be run": not_run,
        }

    @property
    def sections(self) -> dict[str, list[Table]]:
        blocks = {results.block.title: tables for results, tables in self.block_tables.items() if tables}
        card = {self.card.table.title: [self.card.table, *self.card.further]} if self.card else {}
        searches = [table for one in self.explanations for table in explanation_tables(one)]
        searches += [recipe_table(self.recipe)] if self.recipe else []
        return card | blocks | ({"Searches": searches} if searches else {}) | {"Arms": self.arms}

    @property
    def tables(self) -> list[Table]:
        answer = [self.screen.table] if self.screen.table is not self.headline else []
        return [self.headline, *answer, *(table for tables in self.sections.values() for table in tables)]

    @property
    def beside_the_answer(self) -> list[Table]:
        """The headline, unless it is the answer's own table."""
        return [self.headline] if self.headline.rows and self.screen.table is not self.headline else []

    def documents(self) -> dict[str, Artifact]:
        """Each JSON file that follows from the records, by its path in the run."""
        tables = TableFigures(tables=[table.stored() for table in self.tables])
        documents: dict[str, Artifact] = {FINDINGS.path(): self.audit.stored(), TABLE_FIGURES.path(): tables}
        documents[ANSWER.path()] = self.screen.answer
        if self.explanations:
            documents[EXPLANATIONS.path()] = Explanations(explanations=[one.stored() for one in self.explanations])
        for results in self.records.results:
            documents |= results.documents()
        return documents


def _multiplicity(records: Records) -> Findings:
    decisions, level = records.declared_decisions, records.strict_level
    if len(decisions) < 2:
        return
    weak = []
    for one in (one for one in decisions if one.outcome in LOSSES and one.difference):
        sides = records.side(one.measure, one.baseline), records.side(one.measure, one.candidate)
        stricter = one.measure.compare(*sides, records.question(one.measure, one.pair, level))
        if stricter and stricter.declared and not stricter.widest.excludes_zero:
            weak.append(f"{one.subject}, {one.measure.spell_interval(stricter.widest)}")
    text = (
        f"The protocol declares {len(decisions)} decisions, each at 95%; every other figure is descriptive. A gain must"
        f" also hold at {level:.2%}, which allows for their number. At that level, "
    )
    text += f"these losses cannot be told from zero: {'; '.join(weak)}." if weak else "every loss is still real."
    yield Finding("multiplicity", Subject(), "note", text, {"comparisons": len(decisions), "weakened": len(weak)})


def _marked(records: Records, part: str, label: str, cell: Cell) -> Cell:
    """A void figure is left out, and one of something unfinished says so."""
    if cell.figures and records.has_void_figures(part, label):
        return Cell("not checked")
    if part and cell.figures and records.hindrance(part, label):
        return Cell(f"{cell.text} (unfinished)", cell.figures)
    return cell


def _holds_anything(cells: Iterable[Cell]) -> bool:
    return any(cell not in (NOT_AVAILABLE, NOT_DECLARED) for cell in cells)


def _headline(records: Records, declared: Sequence[Results]) -> Table:
    shares = [results.headline() for results in declared]
    columns = {title: (share.part, cell) for share in shares for title, cell in share.columns.items()}
    columns = {title: one for title, one in columns.items() if _holds_anything(map(one[1], records.labels))}
    note = " ".join(share.note for share in shares if share.note)
    table = Table("headline", "Each arm's own figures", ["Arm", *columns], note)
    for label in records.labels:
        cells = [_marked(records, part, label, cell(label)) for part, cell in columns.values()]
        is_repeat = label in records.protocol.arms and records.protocol.arms[label].relaunch_of
        if any(cell is not NOT_DECLARED for cell in cells) and not is_repeat:
            table.add(label, *cells)
    return table


def _arms(records: Records) -> Table:
    columns = ["Arm", "Description", "Engine", "Checkpoint", "Bits per weight", "Served model"]
    # Nothing else says what a server that somebody else runs has served.
    is_needed = any(launch.engine == "url" for launch in records.launches.values())
    table = Table("arms", "What each arm is", columns, detail=not is_needed)
    for name in records.protocol.used_arms:
        arm = records.protocol.arms[name]
        versions = (facts["version"] for facts in reversed(records.build_facts(name)) if facts.get("version"))
        checkpoint = records.sources.get(arm.model or "")
        bits = checkpoint.facts.bits_per_weight if checkpoint else None
        table.add(
            name,
            arm.about,
            str(next(versions, arm.engine)),
            arm.model or "",
            figure(bits, figures.fixed(2)) if bits else "",
            records.served_models(name),
        )
    for label in records.labels:
        if label not in records.protocol.used_arms and (models := records.served_models(label)):
            table.add(label, "", "url", "", "", models)
    return table


def _changes(records: Records) -> list[Table]:
    note = "A change that acts on a path that was not exercised leaves the arm not checked there."
    table = Table("changes", "What differs", ["Arm", "Against", "Change", "Acts on"], note)
    for proof in records.proofs:
        for change in proof.changes:
            paths = ", ".join(PATHS[path] for path in change.paths) or "nothing"
            table.add(proof.pair[1], proof.pair[0], Cell(hide_private(change.in_words())), Cell(paths))
    return [table] if table.rows else []
