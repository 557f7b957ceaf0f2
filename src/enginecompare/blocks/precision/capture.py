"""`ec capture`: teacher-forced rows, one window at a time."""

import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import replace

from enginecompare.base.console import progress
from enginecompare.base.errors import EcError, InputError, MachineError
from enginecompare.base.files import require_space
from enginecompare.base.jsonio import write_json
from enginecompare.base.windows import Window
from enginecompare.blocks.precision.capture_plan import Labels, Pass
from enginecompare.blocks.precision.columns import WindowScores
from enginecompare.blocks.precision.panel_state import PanelState
from enginecompare.blocks.precision.plan import capture_tally
from enginecompare.blocks.precision.records import (
    CAPTURE,
    CapturedWindow,
    CaptureItem,
    CaptureRecord,
    engine_scores_file,
    rows_folder,
)
from enginecompare.blocks.precision.reuse import take_teacher_from_other_panels
from enginecompare.blocks.precision.row_writer import CheckedRows, write_reference_rows, write_rows
from enginecompare.blocks.precision.scored_panel import Series
from enginecompare.blocks.precision.top_files import write_top_rows
from enginecompare.blocks.precision.window_scoring import (
    SpareScoring,
    keep_if_recorded,
    only_use,
    score_and_discard,
    score_in_passing,
)
from enginecompare.blocks.step import Measuring, RunOptions, Use
from enginecompare.blocks.tally import Tally
from enginecompare.client.server_fields import cause_of
from enginecompare.engines.adapter import CaptureJob, Endpoint, Engine, Scorer
from enginecompare.engines.arms import arm_engine, awaits_sources, require_sources
from enginecompare.engines.http import Refused
from enginecompare.engines.identity import Identity
from enginecompare.engines.launches import Launch
from enginecompare.engines.scorers import open_scorer, scorer_identity
from enginecompare.protocol.panels import TEACHER
from enginecompare.runs.afresh import AnotherEngine, Attic
from enginecompare.runs.redo import Redo
from enginecompare.study.reference_files import write_reference_manifest
from enginecompare.study.row_sources import RowFile
from enginecompare.study.teacher_files import describe_captured_teacher


class CaptureStep(Measuring):
    """Passes of one arm, which is loaded or launched once, and only if a window needs it."""

    def __init__(
        self, passes: Labels, options: RunOptions, endpoint: Endpoint | None = None, *, scores_too: bool = False
    ) -> None:
        """`endpoint` is a server to use in place of launching one. `scores_too` if scoring is to follow anyway."""
        self._passes, self._options, self._endpoint, self._scores_too = passes, options, endpoint, scores_too
        state, label = passes[0]
        self.run, self._arm = state.run, state.arm_of[label]
        self.command, self.uses = f"capture {self._arm}", Use(self._arm, capture=True)

    def tallies(self) -> list[Tally]:
        tallies = [capture_tally(state, label) for state, label in self._passes]
        if awaits_sources(self.run, self._arm):
            return [replace(tally, missing=list(tally.planned), stale=[]) for tally in tallies]
        return tallies

    @property
    def chosen_items(self) -> list[str]:
        return [state.fingerprint(label, one) for state, label in self._passes for one in state.window_ids(label)]

    def discard(self, attic: Attic) -> None:
        attic.take(filter(self.run.has, (CAPTURE.path(state.name, label) for state, label in self._passes)))
        for state, label in self._passes:
            state.forget(label)

    def work(self) -> Generator[str, None, None]:
        require_sources(self.run, self._arm)
        engine, redo = arm_engine(self.run, self._arm, starts=True), self._options.redo
        with self.run.step("capture"), ExitStack() as stack:
            opened = None
            for state, label in self._passes:
                windows = state.load_windows()
                if label == TEACHER and redo is not Redo.ALL:
                    take_teacher_from_other_panels(state)
                if (planned := Pass.of(state, label, redo)).window_ids:
                    opened = opened or stack.enter_context(open_scorer(self.run, engine, self._endpoint))
                    yield from self._capture(planned, windows, engine, *opened)
                self._finish(state, label, windows)

    def _take_up(self, planned: Pass, scorer: Scorer, launch: Launch | None) -> Identity:
        """Enter the engine in the pass's record, unless windows of another would stay there."""
        state, label, facts = planned.state, planned.label, self.run.door.apply(scorer.facts())
        record, stated = state.record(label), Identity.stated_in(facts)
        identity = scorer_identity(self.run, facts, launch)
        changes = state.engine(label).identity.changes(identity) or Identity.stated_in(record.engine or {}).changes(
            stated
        )
        some_stay = len(planned.window_ids) < len(state.window_ids(label))
        if changes and some_stay:
            raise AnotherEngine(
                f"In {state.title}, {label} was begun on another build: {'; '.join(changes)}.\nTwo builds cannot"
                " share a pass. Go back to the first, or measure it all again with --redo all."
            )
        first = state.first_pass(label)
        if first and (unlike := state.engine(first).identity.other_build(identity)):
            raise AnotherEngine(
                f"In {state.title}, {label} would repeat {first} on another build: {'; '.join(unlike)}.\nGo back to"
                f" the first, or: {self.run.command(f'capture {first} --panel {state.name} --redo all')}"
            )
        if changes:
            record.windows = {}
        identity = record.identity if record.windows and record.identity else identity
        state.set_engine(label, facts, identity)
        return identity

    def _capture(
        self, planned: Pass, windows: list[Window], engine: Engine, scorer: Scorer, launch: Launch | None
    ) -> Iterator[str]:
        state, label, run, due = planned.state, planned.label, self.run, set(planned.window_ids)
        record, earlier = state.record(label), {one: state.rows_sha256(label, one) for one in due}
        identity = self._take_up(planned, scorer, launch)
        job = CaptureJob(
            panel=state.name,
            kind=state.spec.kind,
            label=label,
            vocab=state.plan.vocab,
            top_k=state.stored_form(label)[1] if label != TEACHER else None,
            windows=[window for window in windows if window.id in due],
            panel_window_ids=[window.id for window in windows],
            reference=run.protocol.sources[state.spec.source] if state.spec.source else None,
            reference_folder=state.spec.folder,
            prefill_context=state.spec.prefill_context,
        )
        require_space(run.data, engine.scratch_bytes(job), f"The engine of arm {self._arm} needs it for its own dump.")
        tokens = sum(len(window.tokens) for window in job.windows)
        with (
            progress(f"Capturing {label} in {state.title}", tokens) as advance,
            SpareScoring(self._options.jobs) as spare,
        ):
            scorer.begin(job)
            for window in job.windows:
                series = only_use(state, label, window.id) if self._options.discard_rows else None
                rows, scores = self._capture_window(state, label, window, scorer, earlier[window.id], series)
                rows.launch, rows.build = launch.state.record if launch else None, identity.digest
                record.windows[window.id] = rows
                if series and scores:  # before the record, since these rows cannot be scored again
                    keep_if_recorded(state, series, window, scores)
                if window is job.windows[0]:
                    state.save_record(label)
                else:
                    run.append(
                        CAPTURE.path(state.name, label), CaptureRecord, CaptureItem(window_id=window.id, rows=rows)
                    )
                if self._options.discard_rows:
                    score_and_discard(state, window)
                elif self._scores_too:
                    spare.offer(state, window)
                advance(len(window.tokens))
                yield f"{state.name}/{label}/{window.id}"

    def _capture_window(
        self,
        state: PanelState,
        label: str,
        window: Window,
        scorer: Scorer,
        earlier_sha256: str | None,
        series: Series | None,
    ) -> tuple[CapturedWindow, WindowScores | None]:
        """With a series, the rows are scored for it and not stored."""
        started = time.monotonic()
        try:
            written, scores = _take_window(state, label, window, scorer, series)
        except Refused as error:
            cause = f" ({found})" if (found := cause_of(error.text)) else ""
            words = f"{error.status}{cause}. Its own words are in {self.run.set_aside(error.text)}."
            raise MachineError(f"Arm {self._arm}, {state.title}: {words}") from None
        except EcError as error:
            raise MachineError(f"Arm {self._arm}, {state.title}: {error}") from error
        if earlier_sha256 not in (None, written.sha256) and self._options.redo is Redo.NONE:
            state.rows_path(label, window.id).unlink(missing_ok=True)
            raise InputError(
                f"The rows of {label} for window {window.id} were deleted, are needed again, and now come out "
                "differently. Pass --redo stale to replace the earlier capture and its scores."
            )
        if (records := scorer.own_records(window)) is not None:
            write_json(engine_scores_file(self.run, state.name, label, window.id), records)
        origin = {
            "fingerprint": state.fingerprint(label, window.id),
            "seconds": time.monotonic() - started,
            "launch": None,
        }
        return CapturedWindow.model_validate({**dict(written), **origin, **scorer.window_facts(window)}), scores

    def _finish(self, state: PanelState, label: str, windows: list[Window]) -> None:
        state.save_record(label)
        folder = rows_folder(self.run, state.name, label)
        if label == TEACHER and state.spec.kind == "reference":
            write_reference_manifest(folder, windows, state.record(label).windows, state.plan.vocab, self._arm)
        elif label == TEACHER:
            describe_captured_teacher(folder, windows, self._arm)
        if self._options.discard_rows:
            for window in windows:  # what an interrupted capture had not yet scored
                score_and_discard(state, window)


def _take_window(
    state: PanelState, label: str, window: Window, scorer: Scorer, series: Series | None
) -> tuple[RowFile, WindowScores | None]:
    path, vocab = state.rows_path(label, window.id), state.plan.vocab
    shape, (form, top_k) = state.run.protocol.arms[state.arm_of[label]].shape, state.stored_form(label)
    if series:
        path.unlink(missing_ok=True)  # of an earlier capture
        rows = CheckedRows(window, scorer.rows(window), shape, vocab)
        scores = score_in_passing(state, series, label, rows)
        return rows.file(scores.sources[series.index(label)].sha256), scores
    if top_k is None:
        return write_rows(path, window, scorer.rows(window), shape, vocab), None
    if form == "reference":
        return write_reference_rows(path, window, scorer.rows(window), top_k, vocab), None
    return write_top_rows(path, window, scorer.top_rows(window, top_k, vocab), shape), None
