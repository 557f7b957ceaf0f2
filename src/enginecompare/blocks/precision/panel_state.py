"""One panel in a run: what has been captured, what has been scored, and which rows are still needed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from enginecompare.base.errors import InputError
from enginecompare.base.files import write_atomic
from enginecompare.base.hashing import fingerprint
from enginecompare.base.jsonio import Json, read_json, write_json
from enginecompare.base.text import resolve_name
from enginecompare.base.windows import Window
from enginecompare.blocks.precision.records import (
    CAPTURE,
    PANEL_PLAN,
    SCORES_INDEX,
    CapturedWindow,
    CaptureRecord,
    ScoresIndex,
    WindowRecord,
    WindowScores,
    columns_bytes,
    read_columns,
    rows_file,
)
from enginecompare.blocks.precision.scored_panel import MEAN_OF, ScoredPanel, Series
from enginecompare.blocks.precision.windows import load_windows
from enginecompare.engines.arms import able_arms, arm_fingerprint, arm_inputs
from enginecompare.engines.identity import Identity, Origin, Origins
from enginecompare.layouts.row_sources import RowSource
from enginecompare.prompts.prompt_set import built
from enginecompare.protocol.bundle import has_public_text
from enginecompare.protocol.model import Pair, Protocol, with_default_pairs
from enginecompare.protocol.panels import TEACHER, Panel
from enginecompare.runs.run import Command, Run
from enginecompare.schedule.coverage import Coverage
from enginecompare.sources.places import source_path

# Raised when the same rows would be scored otherwise, so that kept scores are not used.
_SCORING = 1


def _scores_path(run: Run, spec: Panel, window: WindowRecord, vocab: int | None, hashes: Sequence[str | None]) -> Path:
    key = fingerprint(_SCORING, spec.kind, spec.engine_top_k, [*window.identity, vocab], hashes)
    return run.data / "scores" / f"{key[:32]}.npz"


class PanelState:
    def __init__(self, run: Run, name: str) -> None:
        self.run, self.name, self.spec = run, name, run.protocol.panels[name]
        self.plan = built(run, PANEL_PLAN, name)
        self.windows = {window.window_id: window for window in self.plan.windows}
        self.arms = able_arms(run, name)
        self.arm_of = {TEACHER: self.spec.teacher} if self.spec.teacher else {}
        """The arm behind each label that is captured."""
        self.arm_of |= {label: arm for arm in self.arms for label in self.spec.labels(arm)}
        self.is_public = has_public_text(run.protocol, name)
        self._records: dict[str, CaptureRecord] = {}
        self._arm_fingerprints: dict[str, str] = {}
        self._engines: dict[str, Origins] = {}
        self.looks = self.spec.looks(len(self.plan.windows))
        self.aim = 0
        """The size that a sample is on its way to."""

    @property
    def size(self) -> int:
        """How many windows count: those of the look that the captures have begun on."""
        if len(self.looks) == 1:
            return len(self.plan.windows)
        reached = max(self.aim, *(len(self.record(label).windows) for label in self.arm_of))
        return next((size for size in self.looks if size >= reached), self.looks[-1])

    def load_windows(self) -> list[Window]:
        return self.all_windows[: self.size]

    @cached_property
    def all_windows(self) -> list[Window]:
        return load_windows(self.run, self.plan)

    def _covers(self, label: str, window: WindowRecord) -> bool:
        """A later pass of a pair panel may cover fewer windows."""
        return label in (TEACHER, *self.arms) or self.spec.repeats_document(window.doc_id)

    def window_ids(self, label: str) -> list[str]:
        return [window.window_id for window in self.plan.windows[: self.size] if self._covers(label, window)]

    @property
    def title(self) -> str:
        return self.run.protocol.title_of(self.name)

    def record(self, label: str) -> CaptureRecord:
        """To be changed in place."""
        if label not in self._records:
            new = CaptureRecord(panel=self.name, label=label, arm=self.arm_of[label], engine=None, windows={})
            self._records[label] = self.run.find(CAPTURE, self.name, label) or new
        return self._records[label]

    def forget(self, label: str) -> None:
        """After its record was taken out of the run."""
        self._records.pop(label, None)
        self._engines.pop(label, None)

    def engine(self, label: str) -> Origins:
        if label not in self._engines:
            record = self.record(label)
            self._engines[label] = Origins(self.run, record.identity, chain.from_iterable(record.origins.values()))
        return self._engines[label]

    def set_engine(self, label: str, facts: Json | None, identity: Identity | None) -> None:
        record = self.record(label)
        record.engine = facts
        if identity:
            record.identity = identity
        else:
            record.unset("identity")
        self._engines.pop(label, None)

    def first_pass(self, label: str) -> str | None:
        """The label that this one repeats, and is averaged with."""
        return next((arm for arm, later in self.repeats.items() if label in later), None)

    def _is_of_its_engine(self, label: str, rows: CapturedWindow) -> bool:
        engine, first = self.engine(label), self.first_pass(label)
        is_unlike_first = first and self.engine(first).identity.other_build(engine.identity)
        return not (is_unlike_first or engine.objections(Origin(rows.launch, rows.build)))

    def save_record(self, label: str) -> None:
        run, record, planned = self.run, self.record(label), self.window_ids(label)
        record.arm = self.arm_of[label]
        record.score_path, (record.form, record.top_k) = self.score_path(label), self.stored_form(label)
        record.windows = {window_id: record.windows[window_id] for window_id in planned if window_id in record.windows}
        for rows in () if self.is_public else record.windows.values():
            rows.own_logprobs = []
            rows.model_fields_set.discard("own_logprobs")
        record.complete = not self.missing(label)
        launches = sorted({rows.launch for rows in record.windows.values() if rows.launch})
        inputs = run.inputs(PANEL_PLAN.path(self.name), *launches) | arm_inputs(run, record.arm)
        run.write(CAPTURE.path(self.name, label), record, inputs)

    def stored_form(self, label: str) -> tuple[str, int | None]:
        if self.spec.sketch:
            return "sketch", None
        if label == TEACHER:
            return ("reference", self.spec.reference_top_k) if self.spec.kind == "reference" else ("full", None)
        return ("top", self.spec.engine_top_k) if self.spec.engine_top_k else ("full", None)

    def score_path(self, label: str) -> str:
        return self.shape(label) or self.run.protocol.arms[self.arm_of[label]].shape

    def shape(self, label: str) -> str | None:
        """The one that the panel asks for, in place of the arm's own."""
        return None if label == TEACHER else self.spec.shape

    def fingerprint(self, label: str, window_id: str) -> str:
        arm = self.arm_of[label]
        if arm not in self._arm_fingerprints:
            self._arm_fingerprints[arm] = arm_fingerprint(self.run, arm, capture=True)
        window = [*self.windows[window_id].identity, self.plan.vocab, *self.spec.declared("prefill_context")]
        window += filter(None, [self.shape(label)])
        return fingerprint(self._arm_fingerprints[arm], label, self.stored_form(label), window)

    def rows_sha256(self, label: str, window_id: str) -> str | None:
        """The hash of a window's rows, if they are published or were captured as the protocol now says."""
        if label not in self.arm_of:
            return self.plan.published[window_id].sha256
        rows = self.record(label).windows.get(window_id)
        is_fresh = (
            rows and rows.fingerprint == self.fingerprint(label, window_id) and self._is_of_its_engine(label, rows)
        )
        return rows.sha256 if rows and is_fresh else None

    def missing(self, label: str) -> list[str]:
        return [window_id for window_id in self.window_ids(label) if not self.rows_sha256(label, window_id)]

    def stale(self, label: str) -> list[str]:
        return [window_id for window_id in self.missing(label) if window_id in self.record(label).windows]

    def rows_path(self, label: str, window_id: str) -> Path:
        if label not in self.arm_of:
            return source_path(self.run, self.plan.source or "") / self.plan.published[window_id].file
        return rows_file(self.run, self.name, label, window_id)

    @cached_property
    def repeats(self) -> dict[str, list[str]]:
        later = {arm: self.run.protocol.repeats(self.name, arm)[1:] for arm in self.arms}
        return {arm: kept for arm, labels in later.items() if (kept := [one for one in labels if one in self.arm_of])}

    @cached_property
    def averaged(self) -> dict[str, list[str]] | None:
        """As `ScoredPanel` has it."""
        if self.spec.mean_of == "passes":
            return None
        return {arm: [label for label in later if label in self.arms] for arm, later in self.repeats.items()}

    @cached_property
    def pairs(self) -> list[Pair]:
        protocol = self.run.protocol
        first_launches = [arm for arm in self.arms if protocol.arms[arm].relaunch_of not in self.arms]
        pairs = with_default_pairs(first_launches, protocol.declared_pairs(self.name, self.arms))
        if self.spec.kind != "pair":
            later = self.repeats if self.averaged is None else self.averaged
            mean_of = {arm: MEAN_OF.join([arm, *later.get(arm, [])]) for arm in self.arms}
            pairs += [(mean_of[first], mean_of[second]) for first, second in pairs]
            pairs += [(arm, label) for arm, labels in self.repeats.items() for label in labels]
        return list(dict.fromkeys(pairs))

    @cached_property
    def series(self) -> list[Series]:
        if self.spec.kind != "pair":
            return [Series(TEACHER, label) for label in self.arm_of if label != TEACHER]
        floors = [(arm, label) for arm, labels in self.repeats.items() for label in labels] if self.pairs else []
        return [Series(*pair) for pair in dict.fromkeys([*self.pairs, *floors])]

    def series_in(self, window_id: str) -> list[Series]:
        return [series for series in self.series if self._covers(series.second, self.windows[window_id])]

    def scores_path(self, series: Series, window_id: str) -> Path | None:
        """Where a window's results are kept, named after the rows that they come from; None until both sides exist."""
        hashes = [self.rows_sha256(label, window_id) for label in series]
        window = self.windows[window_id]
        return _scores_path(self.run, self.spec, window, self.plan.vocab, hashes) if all(hashes) else None

    def is_scored(self, series: Series, window_id: str) -> bool:
        path = self.scores_path(series, window_id)
        return path is not None and path.is_file()

    def rows_are_needed(self, label: str, window_id: str) -> bool:
        return any(label in series and not self.is_scored(series, window_id) for series in self.series_in(window_id))

    def take_over_scores(self, run: Run) -> None:
        """Make the per-row results of a run usable again, with or without the rows behind them."""
        index = run.find(SCORES_INDEX, self.name)
        if index is None or (index.kind, index.engine_top_k) != (self.spec.kind, self.spec.engine_top_k):
            return
        if run is self.run and not index.has_rows:
            return
        panel = ScoredPanel.from_index(index, run.folder)
        for series, table in panel.tables.items():
            for window, span in panel.window_spans(table):
                sources = [panel.sources[label][window.window_id] for label in series]
                path, theirs = (_kept_for(one, self.spec, panel, series, window) for one in (self.run, run))
                if panel.has_rows and not path.is_file():
                    names = [name for name in table if name not in ("window", "row")]
                    keep_scores(path, WindowScores({name: np.array(table[name][span]) for name in names}, sources))
                elif theirs.is_file() and not path.is_file():
                    keep_scores(path, kept_scores(theirs))

    @property
    def is_summed(self) -> bool:
        """Whether the run has its sums by window, and so needs nothing of the data folder."""
        index = self.run.find(SCORES_INDEX, self.name)
        return bool(
            index and not (index.has_rows or self.is_public) and all(one.is_whole for one in score_coverages(self))
        )


def chosen_panels(protocol: Protocol, panel: str | None) -> list[str]:
    if not protocol.panels:
        raise InputError("This protocol has no Block Q: it declares no panel.")
    return [resolve_name("panel", panel, protocol.panels)] if panel else list(protocol.panels)


def panel_states(run: Run) -> list[PanelState]:
    return [PanelState(run, name) for name in run.protocol.panels]


def keep_scores(path: Path, scores: WindowScores) -> None:
    write_json(path.with_suffix(".json"), scores.sources)
    write_atomic(path, columns_bytes(scores.columns))


def kept_scores(path: Path) -> WindowScores:
    return WindowScores(read_columns(path), list(map(RowSource.model_validate, read_json(path.with_suffix(".json")))))


def _kept_for(run: Run, spec: Panel, panel: ScoredPanel, series: Series, window: WindowRecord) -> Path:
    hashes = [panel.sources[label][window.window_id].sha256 for label in series]
    return _scores_path(run, spec, window, panel.reference.vocab, hashes)


def with_rows(run: Run, panel: ScoredPanel, windows: Sequence[Window]) -> ScoredPanel:
    """With the values of each token, which for a private text are only in the data folder."""
    if panel.has_rows:
        return panel
    whole, spec = replace(panel, sums={}, tables={}, sources={}), run.protocol.panels[panel.name]
    by_id = {window.id: window for window in windows}
    for series, table in panel.tables.items():
        paths = {one.window_id: _kept_for(run, spec, panel, series, one) for one, _ in panel.window_spans(table)}
        if not all(path.is_file() for path in paths.values()):
            raise InputError(f"its results by token are not in {run.data}")
        scored = [(by_id[window_id], kept_scores(path)) for window_id, path in paths.items()]
        whole.add(series, scored, lambda label, window: panel.sources[label][window.id].path)
    return whole


def capture_coverage(state: PanelState, label: str) -> Coverage:
    arm, record, planned = state.arm_of[label], state.record(label), state.window_ids(label)
    command, labels = Command("capture", arm, panel=state.name), state.spec.labels(arm)
    if len(labels) > 1:
        command = command.with_flags("--pass", str(1 if label == TEACHER else labels.index(label) + 1))
    subject = f"the capture of {label} in {state.title}"
    coverage = Coverage(part=state.name, arm=arm, subject=subject, command=command, items="windows", planned=planned)
    coverage.count(
        list(record.windows), {window_id: bool(state.rows_sha256(label, window_id)) for window_id in planned}
    )
    if record.windows:
        coverage.hold_to_one_engine(state.engine(label), record.origins)
        # What a scorer says of itself is too little to hold against another block's engine.
        coverage.identity = coverage.identity if record.identity else None
    return coverage


def _lays_out(index: ScoresIndex, state: PanelState) -> bool:
    return (index.pairs, {arm: later for arm, later in index.repeats.items() if later}) == (
        state.pairs,
        {arm: later for arm, later in state.repeats.items() if arm in index.sources},
    )


def score_coverages(state: PanelState) -> list[Coverage]:
    """For each arm: whether the published scores are those of all its planned captures, and of no others."""
    index = state.run.find(SCORES_INDEX, state.name)
    held = [Series(*series) for series in index.series] if index else []
    is_laid_out_as_planned = not index or held != state.series or _lays_out(index, state)

    def is_fresh(series: Series) -> bool:
        return is_laid_out_as_planned and all(
            {window_id: source.sha256 for window_id, source in (index.sources.get(label, {}) if index else {}).items()}
            == {window_id: state.rows_sha256(label, window_id) for window_id in state.window_ids(label)}
            for label in series
        )

    def arm_of(series: Series) -> str:
        return state.arm_of.get(series.second, series.second)

    coverages = []
    for arm in dict.fromkeys(map(arm_of, [*state.series, *held])):
        planned = [series for series in state.series if arm_of(series) == arm]
        coverage = Coverage(
            part=state.name,
            arm=arm,
            subject=f"the scoring of {arm} in {state.title}",
            command=Command("score", panel=state.name),
            observes=False,
            items="passes",
            planned=[series.name for series in planned],
        )
        coverage.count(
            [series.name for series in held if arm_of(series) == arm],
            {series.name: series not in held or is_fresh(series) for series in planned},
        )
        coverages.append(coverage)
    return coverages
