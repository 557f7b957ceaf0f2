"""What follows from a scored panel for its result files and its tables: faults, tails and the reference's own bar."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath

import numpy as np

from enginecompare.base.jsonio import Json, read_json
from enginecompare.base.text import counted, listing, spreadsheet_text
from enginecompare.base.windows import Array
from enginecompare.blocks.precision.pooling import window_sums
from enginecompare.blocks.precision.records import Faults, engine_scores_file, positions_file, primary_rows
from enginecompare.blocks.precision.scored_panel import MEAN_OF, ScoredPanel, Series
from enginecompare.compare.bootstrap import Columns, Metric, minus
from enginecompare.compare.finding import Finding, Findings
from enginecompare.display.table import Table
from enginecompare.layouts.fidelity import (
    AbsoluteVerdict,
    OneSidedComparison,
    PairedVerdict,
    Validation,
    absolute_verdict,
    one_sided_comparison,
    paired_verdict,
    validate_against_cli,
)
from enginecompare.layouts.positions import (
    WINDOW_COLUMNS,
    CsvColumns,
    Tails,
    compute_tails,
    csv_bytes,
    kl_column,
    spelt,
)
from enginecompare.layouts.score_files import Alignment
from enginecompare.protocol.model import Pair, Protocol
from enginecompare.protocol.panels import TEACHER
from enginecompare.runs.run import Run

ALIGNMENT_MARGIN = 0.5
# Rows that are shifted favour a neighbour by far more than this.
_SHIFT_NLL = 3.0
# One token that a side rules out would otherwise decide the alignment of a whole window.
_RULED_OUT_NLL = 30.0
# Rows that are all but certain can share an entropy by chance.
_TELLING_ENTROPY = 1e-3
_ENTROPY_ROUNDING = 1e-13
_OTHER_SIDE = {"": "ref_", "ref_": "", "a_": "b_", "b_": "a_"}


def _alignment(table: Columns, prefix: str, span: slice) -> Alignment:
    def mean_nll(offset: str) -> float | None:
        values, exact = table[f"{prefix}align_{offset}"][span], table[f"{prefix}nll"][span]
        if offset == "here" and np.array_equal(values, exact.astype(np.float32)):
            values = exact
        known = np.where(np.isinf(values), _RULED_OUT_NLL, values)[~np.isnan(values)].astype(np.float64)
        return float(known.mean()) if len(known) else None

    before, here, after = map(mean_nll, ("before", "here", "after"))
    aligned = all(
        here is not None and here + ALIGNMENT_MARGIN < other for other in (before, after) if other is not None
    )
    return Alignment(nll_offset_minus1=before, nll_offset_0=here, nll_offset_plus1=after, aligned=aligned)


def _is_of_the_text(own: Alignment, other_nll: Array) -> bool:
    """In runs of one token, or in random characters, no rows can tell the next token from its neighbours."""
    neighbours = [mean for mean in (own.nll_offset_minus1, own.nll_offset_plus1) if mean is not None]
    usual = np.minimum(other_nll, _RULED_OUT_NLL).mean() + 2 * ALIGNMENT_MARGIN
    return own.nll_offset_0 is not None and own.nll_offset_0 < min([usual, *(one + _SHIFT_NLL for one in neighbours)])


def _check_side(faults: Faults, panel: ScoredPanel, table: Columns, label: str, prefix: str, key: str) -> None:
    doubled = _same_as_before(table, prefix) & ~_same_as_before(table, _OTHER_SIDE[prefix]) & (not panel.top_k)
    alignments = [(window, span, _alignment(table, prefix, span)) for window, span in panel.window_spans(table)]
    is_mostly_aligned = 2 * sum(alignment.aligned for *_, alignment in alignments) >= len(alignments)
    for window, span, alignment in alignments:
        who = f"{label}, window {window.window_id}"
        faults.alignment.setdefault(window.window_id, {})[key] = alignment
        if not alignment.aligned:
            means = alignment.nll_offset_minus1, alignment.nll_offset_0, alignment.nll_offset_plus1
            spelt = ", ".join("none" if mean is None else f"{mean:.2f}" for mean in means)
            faults.errors.append(f"{who}: the rows look shifted (mean NLL at offsets -1, 0, +1: {spelt}).")
            if is_mostly_aligned and _is_of_the_text(alignment, table[f"{_OTHER_SIDE[prefix]}nll"][span]):
                faults.of_the_text = [*faults.of_the_text, faults.errors[-1]]
        if rows := _rows_where(table, table[f"{prefix}constant"], span):
            faults.errors.append(f"{who}: constant values in row {rows}.")
        elif rows := _rows_where(table, doubled & (table["row"] >= window.same_opening), span):
            faults.errors.append(f"{who}: the values of the row before are there again in row {rows}.")
    if dropped := max(source.dropped_columns for source in panel.sources[label].values()):
        faults.notes.append(f"{label}: {counted(dropped, 'column')} of padding dropped from each row.")
    if any((source.dtype, source.values_tensor) == ("BF16", "logprobs") for source in panel.sources[label].values()):
        faults.notes.append(f"{label}: log-probs stored as BF16 are off by up to 0.03 nat, which inflates KL.")


def _check_infinite(faults: Faults, panel: ScoredPanel, table: Columns, name: str) -> None:
    infinite = np.isinf(table["kl"]) | np.isinf(table.get("kl_ba", table["kl"]))
    for window, span in panel.window_spans(table):
        if rows := _rows_where(table, infinite, span):
            faults.notes.append(
                f"{name}, window {window.window_id}: KL is infinite in row {rows}, where one side rules out a token."
            )


def arm_faults(panel: ScoredPanel, arm: str) -> Faults:
    faults, table = Faults(alignment={}, errors=list(panel.errors), notes=[]), panel.table(arm)
    _check_side(faults, panel, table, arm, "", "engine")
    if panel.kind == "teacher":
        _check_side(faults, panel, table, TEACHER, "ref_", "teacher")
    _check_infinite(faults, panel, table, arm)
    return faults


def noise_floors(panel: ScoredPanel, series: Series) -> dict[str, Series]:
    """For the sides A and B of a pair: the arm with its first repeat, where it has one."""
    arms = zip("AB", series, strict=True)
    return {side: Series(arm, panel.repeats[arm][0]) for side, arm in arms if panel.repeats.get(arm)}


def pair_faults(panel: ScoredPanel, series: Series) -> Faults:
    faults, table = Faults(alignment={}, errors=list(panel.errors), notes=[]), panel.tables[series]
    _check_infinite(faults, panel, table, series.name)
    _check_side(faults, panel, table, series.first, "a_", "A")
    _check_side(faults, panel, table, series.second, "b_", "B")
    for side, floor in noise_floors(panel, series).items():
        _check_side(faults, panel, panel.tables[floor], floor.second, "b_", f"{side}2")
        _check_infinite(faults, panel, panel.tables[floor], floor.name)
    return faults


def _same_as_before(table: Columns, prefix: str) -> Array:
    """Rows with the very entropy and first choice of the row before: the mark of a buffer that was not refilled."""
    entropy = table[f"{prefix}entropy"]
    same = [
        np.abs(np.diff(values)) < _ENTROPY_ROUNDING for values in (entropy, table[f"{prefix}argmax"], table["window"])
    ]
    return np.asarray(np.append(False, np.all(same, axis=0)) & (entropy > _TELLING_ENTROPY))


def _rows_where(table: Columns, flags: Array, span: slice) -> str:
    return listing(table["row"][span][flags[span]])


@dataclass(frozen=True)
class FidelityVerdicts:
    absolute: dict[str, AbsoluteVerdict] = field(default_factory=dict)
    paired: dict[Pair, tuple[OneSidedComparison, PairedVerdict]] = field(default_factory=dict)

    @classmethod
    def of(cls, panel: ScoredPanel) -> "FidelityVerdicts":
        verdicts = cls()
        # The limits are for the reference's own kind of KL, so top-k captures get no verdict. They also count rows.
        if panel.kind != "reference" or panel.top_k or not (panel.has_rows and panel.fullest_table["generated"].any()):
            return verdicts
        for arm in panel.arms:
            table = panel.table(arm)
            generated = panel.grouped(table, "window_id", table["generated"])
            verdicts.absolute[arm] = absolute_verdict(table, generated, panel.reference)
        for a, b in panel.pairs:
            if MEAN_OF not in a + b:
                first, second = panel.table(a), panel.table(b)
                comparison = one_sided_comparison(
                    first, second, panel.label_of_rows(first, "window_id"), panel.bootstrap
                )
                block_c = panel.grouped(first, "window_id", panel.label_of_rows(first, "block") == "C")
                nll_rise = block_c.mean(Metric(minus(second["nll"], first["nll"])))
                both_pass = verdicts.absolute[a].passes and verdicts.absolute[b].passes
                verdicts.paired[a, b] = comparison, paired_verdict(comparison, both_pass, nll_rise, panel.reference)
        return verdicts

    def table(self, panel: ScoredPanel) -> Table:
        note = (
            "The limits are those of CuteAFD's fidelity tool. Its paired gate is meant for changes within one engine."
        )
        title = f"{panel.heading}: absolute verdicts and paired gates"
        table = Table(f"{panel.name}-gates", title, ["Of", "Result", "Why"], note, detail=True)
        verdicts: dict[str, AbsoluteVerdict | PairedVerdict] = dict(self.absolute)
        verdicts |= {f"{b} against {a}": verdict for (a, b), (_, verdict) in self.paired.items()}
        for subject, verdict in verdicts.items():
            table.add(subject, "pass" if verdict.passes else "fail", "; ".join(verdict.reasons))
        return table

    def findings(self, panel: ScoredPanel) -> Findings:
        for (a, b), (comparison, verdict) in self.paired.items():
            if self.absolute[a].passes and self.absolute[b].passes and not verdict.passes:
                text = (
                    f"{panel.heading}: {a} and {b} both pass the absolute verdict, but {b} fails the paired gate:"
                    f" {'; '.join(verdict.reasons)}. Report both."
                )
                yield Finding(
                    "paired-bar",
                    panel.pair_subject(a, b),
                    "note",
                    text,
                    {"top1_loss": comparison.top1_loss},
                )


def validate_arm(panel: ScoredPanel, arm: str, score: Json, *, same_dump: bool) -> Validation:
    table = panel.table(arm)
    labels = {label: panel.label_of_rows(table, label) for label in ("window_id", "block", "bucket")}
    return validate_against_cli(arm, table | labels, score, same_dump=same_dump)


def validations_in(run: Run, panel: ScoredPanel) -> Iterator[Validation]:
    """For each arm whose engine scored its own rows too, where those records are at hand."""
    for arm in panel.arms:
        paths = [engine_scores_file(run, panel.name, arm, window_id) for window_id in panel.sources[arm]]
        if panel.kind == "reference" and all(path.is_file() for path in paths):
            records = [record for path in paths for record in read_json(path)]
            yield validate_arm(panel, arm, {"records": records}, same_dump=True)


@dataclass
class PanelFigures:
    panel: ScoredPanel
    protocol: Protocol | None = None
    """With one, tables show the estimates and intervals that its verdicts rest on; without, the result files'."""

    def unit(self, pair: Pair = ("", "")) -> str | None:
        """What is independent for this pair of arms, or else in the panel. None for the result files' figures."""
        return self.panel.independent(self.protocol.unit_of(self.panel.name, pair)) if self.protocol else None

    @cached_property
    def against_one(self) -> ScoredPanel:
        """The panel, or in a pair panel what its first baseline sees of the others."""
        return self.panel.seen_from(self.panel.pairs[0][0]) if self.panel.kind == "pair" else self.panel

    @cached_property
    def faults(self) -> dict[Series, Faults]:
        panel = self.panel
        if not panel.has_rows:
            return {series: sums.faults for series, sums in panel.sums.items() if sums.faults}
        if panel.kind == "pair":
            return {Series(*pair): pair_faults(panel, Series(*pair)) for pair in panel.pairs}
        return {series: arm_faults(panel, series.second) for series in panel.tables}

    def pooled(self) -> ScoredPanel:
        """The panel without any value of a single token."""
        panel = self.panel
        sums = {
            one: window_sums(table, panel.spreads[one], self.faults.get(one)) for one, table in panel.tables.items()
        }
        return panel.of_sums(sums)

    @property
    def errors(self) -> list[str]:
        """Faults that make the results doubtful."""
        return list(dict.fromkeys(error for faults in self.faults.values() for error in faults.grave))

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for faults in self.faults.values() for note in faults.notes))

    @cached_property
    def fidelity(self) -> FidelityVerdicts:
        return FidelityVerdicts.of(self.panel)

    @cached_property
    def positions(self) -> tuple[bytes, Tails | None]:
        """The per-position CSV, and the tails of its seven-digit values unless it has only context rows or floors."""
        if not self.panel.has_rows:
            return b"", None
        panel, cells = self.panel, _csv_columns(self.panel)
        data = csv_bytes(cells)
        if not primary_rows(panel.fullest_table).any() or (panel.kind == "pair" and not panel.pairs):
            return data, None
        tables = {} if panel.kind == "pair" else {arm: panel.table(arm) for arm in panel.arms}
        means = {arm: float(np.mean(table["kl"][primary_rows(table)])) for arm, table in tables.items()}
        tails = compute_tails(panel.name, PurePosixPath(positions_file(panel.name)).name, data, cells, means)
        tails.kl_kind = panel.kl_kind
        return data, tails


def _csv_columns(panel: ScoredPanel) -> CsvColumns:
    first, kl = panel.fullest_table, kl_column(panel.kind, panel.top_k)
    cells: CsvColumns = {}
    for name, label in WINDOW_COLUMNS[panel.kind].items():
        texts = [spreadsheet_text(str(getattr(window, label))) for window in panel.windows]
        cells[name] = [texts[index] for index in first["window"].tolist()]
    if panel.kind == "reference":
        cells["role"] = np.where(first["generated"], "gen", "ctx").tolist()
    cells |= {"row": spelt(first["row"]), "context": spelt(first["row"] + 1)}
    if panel.kind != "pair":
        side = "teacher" if panel.kind == "teacher" else "ref"
        cells |= {f"{side}_nll": spelt(first["ref_nll"]), f"{side}_confident": spelt(first["confident"])}
        for arm in panel.arms:
            names = {"kl": kl, "nll": "nll", "top1": "top1"}
            cells |= {f"{name}_{arm}": spelt(panel.table(arm)[column]) for column, name in names.items()}
        return cells

    for pair in panel.pairs:
        table = panel.tables[Series(*pair)]
        cells |= {f"nll_{arm}": spelt(table[f"{side}_nll"]) for side, arm in zip("ab", pair, strict=True)}
    for series, table in panel.tables.items():
        for column, name in (("kl", kl), ("top1", "top1")):
            spread = np.full(len(first["row"]), "", object)  # a repeat may cover only some windows
            spread[np.isin(first["window"], table["window"])] = spelt(table[column])
            cells[f"{name}_{series.first}_{series.second}"] = spread.tolist()
    return cells
