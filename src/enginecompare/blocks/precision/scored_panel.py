"""A scored panel: per-row results and what they are of. Every Block Q figure is a pure function of one."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

import numpy as np

from enginecompare.base.errors import InputError
from enginecompare.base.files import inside
from enginecompare.base.jsonio import expecting_layout
from enginecompare.base.text import capitalised, listing
from enginecompare.base.windows import Array, Draw, Window
from enginecompare.blocks.precision.pooling import spread_of, table_of_means
from enginecompare.blocks.precision.records import (
    SCORES_INDEX,
    WINDOW_SUMS,
    KlSpread,
    PanelPlan,
    ScoresIndex,
    WindowRecord,
    WindowScores,
    WindowSums,
    read_columns,
    scores_file,
    selected,
)
from enginecompare.compare.bootstrap import NUMPY_BOOTSTRAP, SPLITMIX_BOOTSTRAP, Columns, Group
from enginecompare.compare.finding import Subject
from enginecompare.layouts.row_sources import ReferenceFacts, RowSource
from enginecompare.protocol.model import Pair
from enginecompare.protocol.panels import TEACHER, BootstrapSettings, Panel, PanelKind, panel_title

MEAN_OF = "+"
"""Joins the labels of passes whose per-row mean is one side of a pair."""
# In a window's mean NLL, a float32 teacher moves by under 1e-6 between two CPUs, and by over 5e-5 in float16.
_SAME_TEACHER_NLL = 1e-5


class Series(NamedTuple):
    """Two sides that are scored against each other: the teacher and an arm, or two arms."""

    first: str
    second: str

    @property
    def name(self) -> str:
        return self.second if self.first == TEACHER else f"{self.first}-vs-{self.second}"

    @property
    def in_words(self) -> str:
        return self.second if self.first == TEACHER else ", ".join(self)


def default_bootstrap(kind: PanelKind) -> BootstrapSettings:
    return SPLITMIX_BOOTSTRAP if kind == "reference" else NUMPY_BOOTSTRAP


@dataclass
class ScoredPanel:
    name: str
    kind: PanelKind
    top_k: int | None
    bootstrap: BootstrapSettings
    windows: list[WindowRecord]
    reference: ReferenceFacts
    pairs: list[Pair]
    repeats: dict[str, list[str]] = field(default_factory=dict)
    """For an arm: the labels of its later passes and launches."""
    errors: list[str] = field(default_factory=list)
    """Faults of the inputs that did not stop the scoring."""
    tables: dict[Series, Columns] = field(default_factory=dict)
    """With the columns `window` (an index into `windows`) and `row`."""
    sources: dict[str, dict[str, RowSource]] = field(default_factory=dict)
    """By label and window: the file that was read."""
    averaged: dict[str, list[str]] | None = None
    """For an arm: the repeats that enter its mean, unless those are all of them, or in a pair panel none."""
    resamples: bool = True
    """The protocol's `resample`."""
    has_prefixes: bool = True
    """Of a pair panel: whether the windows of a document overlap."""
    is_named: bool = True
    """Whether a reader is told its name."""
    stated_kl_kind: str = ""
    """Of one that was read from result files, which name it."""
    draw: Draw | None = None
    """Of a random sample. Its windows are independent, and each counts by its rows."""
    looks: Sequence[int] = ()
    is_sketched: bool = False
    sums: dict[Series, WindowSums] = field(default_factory=dict)
    """Of a text that may be private. The tables then hold each window's means in place of its rows."""

    @property
    def has_rows(self) -> bool:
        return not self.sums

    @cached_property
    def spreads(self) -> dict[Series, KlSpread | None]:
        if self.has_rows:
            return {series: spread_of(table, len(self.windows)) for series, table in self.tables.items()}
        return {series: self.sums[series].spread if series in self.sums else None for series in self.tables}

    def of_sums(self, sums: dict[Series, WindowSums]) -> "ScoredPanel":
        return replace(self, sums=sums, tables={series: table_of_means(one) for series, one in sums.items()})

    @property
    def title(self) -> str:
        return panel_title(self.name, self.is_named)

    @property
    def heading(self) -> str:
        return capitalised(self.title) if self.is_named else "Precision"

    def subject(self, *arms: str, key: str = "") -> Subject:
        """For a finding. A later pass stands for its arm."""
        firsts = {label: arm for arm, later in self.repeats.items() for label in later}
        own = tuple(firsts.get(arm, arm) for arm in arms if arm != TEACHER)
        return Subject(self.name, own, f"{self.name}:{key}" if key else self.name)

    def pair_subject(self, baseline: str, candidate: str) -> Subject:
        return replace(Subject.pair(self.name, baseline, candidate), key=f"{self.name}:{baseline}-vs-{candidate}")

    def heed(self, spec: Panel, plan: PanelPlan | None, *, is_named: bool) -> None:
        """Take in what the protocol and the plan say of intervals and names. The result files do not depend on it."""
        self.resamples, self.has_prefixes, self.is_named = spec.resample, spec.takes_prefixes, is_named
        self.is_sketched = spec.sketch
        if plan and plan.draw:
            is_whole = plan.draw.is_whole and len(self.windows) == len(plan.windows)
            self.draw, self.resamples = plan.draw.model_copy(update={"is_whole": is_whole}), False
            self.looks = spec.looks(len(plan.windows))

    @property
    def is_whole_text(self) -> bool:
        return bool(self.draw and self.draw.is_whole)

    def first(self, windows: int) -> "ScoredPanel":
        """A sample as it stood at an earlier look, for its means alone."""
        if not self.draw or windows >= len(self.windows):
            return self
        tables = {series: selected(table, table["window"] < windows) for series, table in self.tables.items()}
        draw = self.draw.model_copy(update={"is_whole": False})
        return replace(self, windows=self.windows[:windows], tables=tables, draw=draw)

    def without(self, labels: Collection[str]) -> "ScoredPanel":
        return replace(
            self,
            tables={series: table for series, table in self.tables.items() if set(series).isdisjoint(labels)},
            pairs=[pair for pair in self.pairs if set(MEAN_OF.join(pair).split(MEAN_OF)).isdisjoint(labels)],
            repeats={arm: later for arm, later in self.repeats.items() if arm not in labels},
        )

    def independent(self, unit: str) -> str:
        """The unit that was asked for, if it can be independent here."""
        return "window" if self.draw else "document" if self.kind == "pair" and self.has_prefixes else unit

    def seen_from(self, baseline: str) -> "ScoredPanel":
        """A pair panel as a teacher panel, in which one arm is the teacher of all that were held against it."""
        tables = {}
        for (first, second), table in self.tables.items():
            if baseline in (first, second) and self.repeat_labels.isdisjoint({first, second} - {baseline}):
                own, other, kl = ("a_", "b_", "kl") if first == baseline else ("b_", "a_", "kl_ba")
                columns = {"kl": table[kl], "ref_nll": table[f"{own}nll"], "nll": table[f"{other}nll"]}
                series = Series(TEACHER, second if first == baseline else first)
                tables[series] = columns | {name: table[name] for name in ("window", "row", "top1") if name in table}
        reference = self.reference.model_copy(update={"teacher": baseline})
        sums = self.sums | {Series(TEACHER, b): one for (a, b), one in self.sums.items() if a == baseline}
        alone = replace(self, pairs=[], repeats={}, averaged=None)
        return replace(alone, kind="teacher", reference=reference, tables=tables, sums=sums)

    def add(
        self, series: Series, scored: Sequence[tuple[Window, WindowScores]], paths: Callable[[str, Window], str]
    ) -> None:
        places = {window.window_id: index for index, window in enumerate(self.windows)}
        parts = []
        for window, scores in scored:
            where = {
                "window": np.full(len(window.rows), places[window.id], np.int32),
                "row": window.rows.astype(np.int32),
            }
            parts.append(where | scores.columns)
            for label, source in zip(series, scores.sources, strict=True):
                self.sources.setdefault(label, {})[window.id] = source.model_copy(update={"path": paths(label, window)})
        self.tables[series] = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    @property
    def arms(self) -> list[str]:
        return list(dict.fromkeys(label for series in self.tables for label in series if label != TEACHER))

    def table(self, side: str) -> Columns:
        """An arm's rows against the teacher; for `A+B`, the per-row mean of those passes."""
        tables = [self.tables[Series(TEACHER, label)] for label in side.split(MEAN_OF)]
        if len(tables) == 1:
            return tables[0]
        averaged = ("kl", "nll", "top1", "confident_top1", "top3", "agree_text", "entropy", "cover", "floored")
        shared = {name: values for name, values in tables[0].items() if name != "argmax"}
        return shared | {
            name: np.mean([table[name] for table in tables], axis=0) for name in averaged if name in shared
        }

    def label_of_rows(self, table: Columns, label: str) -> Array:
        """A label of the windows, such as `doc_id`, for each row."""
        return np.asarray(np.array([str(getattr(window, label)) for window in self.windows])[table["window"]])

    @property
    def kl_kind(self) -> str:
        if self.stated_kl_kind:
            return self.stated_kl_kind
        if self.kind == "reference":
            whole = f"{'qualified-' if self.reference.qualified else ''}top{self.reference.top_k}-plus-tail"
            return f"engine-top{self.top_k}-of-{whole}" if self.top_k else whole
        if self.kind == "teacher":
            return f"engine-top{self.top_k}-plus-rest" if self.top_k else "full-vocabulary"
        return f"shared-top{self.top_k}-plus-rest-between-arms" if self.top_k else "full-vocabulary-between-arms"

    def rows_file(self, series: Series) -> str:
        return scores_file(self.name, series.name) if self.has_rows else WINDOW_SUMS.path(self.name, series.name)

    def in_mean_of(self, arm: str) -> list[str]:
        """The labels whose per-row mean stands for an arm."""
        chosen = self.averaged if self.averaged is not None else {} if self.kind == "pair" else self.repeats
        return [arm, *(label for label in self.repeats.get(arm, []) if label in chosen.get(arm, []))]

    @property
    def repeat_labels(self) -> set[str]:
        return {label for labels in self.repeats.values() for label in labels}

    @property
    def fullest_table(self) -> Columns:
        """One that covers every window, which that of a repeat need not."""
        return max(self.tables.values(), key=lambda table: len(table["window"]))

    def grouped(self, table: Columns, label: str, rows: Array | None = None) -> Group:
        """Some rows, in clusters by a label of their windows."""
        names, places = np.unique([str(getattr(window, label)) for window in self.windows], return_inverse=True)
        group = Group(places[table["window"]], self.bootstrap, rows)
        group.ids, group.counts_rows = names[group.ids], self.draw is not None
        return group

    def window_spans(self, table: Columns) -> Iterator[tuple[WindowRecord, slice]]:
        indexes, starts = np.unique(table["window"], return_index=True)
        for index, start, stop in zip(indexes, starts, [*starts[1:], len(table["window"])], strict=True):
            yield self.windows[index], slice(start, stop)

    def index(self) -> ScoresIndex:
        index = ScoresIndex(
            panel=self.name,
            kind=self.kind,
            engine_top_k=self.top_k,
            bootstrap=self.bootstrap,
            reference=self.reference,
            series=list(self.tables),
            pairs=self.pairs,
            repeats=self.repeats,
            errors=self.errors,
            windows=self.windows,
            sources=self.sources,
        )
        if self.averaged is not None:
            index.averaged = self.averaged
        if not self.has_rows:
            index.has_rows = False
        return index

    @classmethod
    def from_index(cls, index: ScoresIndex, run_folder: Path) -> "ScoredPanel":
        head = index.panel, index.kind, index.engine_top_k, index.bootstrap, index.windows, index.reference
        panel = cls(*head, index.pairs, index.repeats, index.errors, sources=index.sources, averaged=index.averaged)
        with expecting_layout(SCORES_INDEX.path(index.panel), "an index of scores"):
            for series in starmap(Series, index.series):
                if index.has_rows:
                    panel.tables[series] = read_columns(path := inside(run_folder, panel.rows_file(series)))
                else:
                    path = inside(run_folder, WINDOW_SUMS.path(index.panel, series.name))
                    panel.sums[series] = sums = WindowSums.read(path)
                    if min(sums.rows) < 1 or sum(sums.rows) > sum(window.n_rows for window in index.windows):
                        raise ValueError(f"the sums of {series.name} are of other rows")
                    panel.tables[series] = table_of_means(sums)
                panel._check_rows(series, path)
            if not panel.tables or not panel._series_needed() <= panel.tables.keys():
                raise ValueError("it names a pair or a repeat whose series it lacks")
        return panel

    def _series_needed(self) -> set[Series]:
        if self.kind == "pair":
            return set(starmap(Series, self.pairs))
        paired = [label for pair in self.pairs for side in pair for label in side.split(MEAN_OF)]
        return {Series(TEACHER, label) for label in (*paired, *self.repeat_labels)}

    def _check_rows(self, series: Series, path: Path) -> None:
        table = self.tables[series]
        covered = [w.n_rows if all(w.window_id in self.sources[label] for label in series) else 0 for w in self.windows]
        planned = sum(covered) == len(table["window"]) and np.array_equal(
            table["window"], np.repeat(range(len(covered)), covered)
        )
        if not planned or any(len(values) != len(table["window"]) for values in table.values()):
            raise InputError(f"{path} does not hold exactly the planned rows of the panel's windows.")


class _WindowFacts(NamedTuple):
    """What is not known is None."""

    identity: list[object]
    teacher_sha256: str | None
    teacher_nll: float | None


def _window_facts(panel: ScoredPanel, table: Columns) -> dict[str, _WindowFacts]:
    facts = {}
    for window, span in panel.window_spans(table):
        stated, teacher = window.as_json(), panel.sources.get(TEACHER, {}).get(window.window_id)
        facts[window.window_id] = _WindowFacts(
            [stated.get(name) for name in ("tokens_sha256", "first_row", "n_rows")],
            teacher.sha256 if teacher else None,
            float(table["ref_nll"][span].mean()) if "ref_nll" in table else None,
        )
    return facts


def _has_other_teacher(first: _WindowFacts, second: _WindowFacts) -> bool:
    """As far as is known. Another machine's rounding is allowed."""
    if first.teacher_sha256 and first.teacher_sha256 == second.teacher_sha256:
        return False
    if first.teacher_nll is None or second.teacher_nll is None:
        return bool(first.teacher_sha256 and second.teacher_sha256)
    return not math.isclose(first.teacher_nll, second.teacher_nll, abs_tol=_SAME_TEACHER_NLL)


def at_the_same_look(first: ScoredPanel, second: ScoredPanel) -> tuple[ScoredPanel, ScoredPanel]:
    """The samples of two runs may have ended at different looks."""
    size = min(len(first.windows), len(second.windows))
    return (first.first(size), second.first(size)) if first.draw and second.draw else (first, second)


def why_not_comparable(earlier: ScoredPanel, now: ScoredPanel, arm: str = "", teacher_advice: str = "") -> str | None:
    """In the windows of an arm, or else in all."""
    if earlier.kl_kind != now.kl_kind:
        return f"the kind of KL was {earlier.kl_kind} and is {now.kl_kind}"
    earlier, now = at_the_same_look(earlier, now)
    before, after = (_window_facts(one, one.table(arm) if arm else one.fullest_table) for one in (earlier, now))

    def is_unlike(id_: str) -> bool:
        pairs = zip(before[id_].identity, after[id_].identity, strict=True)
        return any(None not in both and both[0] != both[1] for both in pairs)

    if odd := [id_ for id_ in before | after if id_ not in before or id_ not in after or is_unlike(id_)]:
        return f"window {listing(odd, 3)} has other tokens or rows, or is missing on one side"
    if odd := [id_ for id_ in after if _has_other_teacher(before[id_], after[id_])]:
        return f"the teacher's rows of window {listing(odd, 3)} differ by more than rounding{teacher_advice}"
    return None
