"""`ec capture`: teacher-forced rows, one window at a time, unless another panel or run has them."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from enginecompare.base.console import Advance, note
from enginecompare.base.errors import EcError, InputError, MachineError
from enginecompare.base.files import inside, link_or_copy, require_space
from enginecompare.base.jsonio import write_json
from enginecompare.base.text import counted
from enginecompare.base.windows import Window
from enginecompare.blocks.precision.capture_plan import Labels, Pass
from enginecompare.blocks.precision.panel_state import PanelState, capture_coverage
from enginecompare.blocks.precision.records import (
    CAPTURE,
    CapturedWindow,
    CaptureItem,
    CaptureRecord,
    WindowScores,
    columns_sha256,
    engine_scores_file,
    rows_file,
    rows_folder,
)
from enginecompare.blocks.precision.row_writer import CheckedRows, write_reference_rows, write_rows
from enginecompare.blocks.precision.score import (
    SpareScoring,
    is_here,
    keep_if_recorded,
    only_use,
    score_and_discard,
    score_in_passing,
)
from enginecompare.blocks.precision.scored_panel import Series
from enginecompare.blocks.precision.sketch import read_sketch, reduced, score_against, write_sketch
from enginecompare.blocks.precision.sketch_cache import put_in_cache, take_from_shelf
from enginecompare.blocks.precision.top_files import write_top_rows
from enginecompare.client.reply import cause_of
from enginecompare.engines.adapter import CaptureJob, Endpoint, Scorer
from enginecompare.engines.arms import arm_engine, awaits_sources
from enginecompare.engines.failures import Broken
from enginecompare.engines.http import Refused
from enginecompare.engines.identity import Identity, LaunchRecord
from enginecompare.layouts.reference_files import describe_captured_teacher, write_reference_manifest
from enginecompare.layouts.row_sources import RowFile, RowSource
from enginecompare.protocol.panels import TEACHER
from enginecompare.runs import layout
from enginecompare.runs.afresh import AnotherEngine, Attic
from enginecompare.runs.redo import Redo
from enginecompare.runs.run import Command, Run
from enginecompare.schedule.coverage import Coverage
from enginecompare.schedule.engines import ForRows, OpenScorer
from enginecompare.schedule.step import Items, Job, RunOptions, Step, Turn


def _take_over(state: PanelState, label: str, run: Run, record: CaptureRecord, *, needs_rows: bool) -> list[str]:
    ours, taken = state.record(label), []
    # A sample that had gone further there does so here.
    for window_id in state.windows if state.spec.goal else state.window_ids(label):
        theirs, path = record.windows.get(window_id), rows_file(run, record.panel, label, window_id)
        if theirs is None or theirs.fingerprint != state.fingerprint(label, window_id) or window_id in ours.windows:
            continue
        is_same_engine = not ours.windows or (ours.engine, ours.identity) == (record.engine, record.identity)
        if is_same_engine and (path.is_file() or not needs_rows):
            if path.is_file():
                link_or_copy(path, state.rows_path(label, window_id))
            ours.windows[window_id] = theirs
            state.set_engine(label, record.engine, record.identity)
            taken.append(window_id)
    return taken


def take_teacher_from_other_panels(state: PanelState) -> None:
    """Two panels with the same windows need the teacher's rows only once."""
    for name in state.run.protocol.panels:
        if name != state.name and (record := state.run.find(CAPTURE, name, TEACHER)):
            _take_over(state, TEACHER, state.run, record, needs_rows=True)


def reuse(state: PanelState, earlier: Run, *, only_teacher: bool) -> None:
    state.take_over_scores(earlier)
    for label in state.arm_of:
        record = earlier.find(CAPTURE, state.name, label)
        if record is None or (only_teacher and label != TEACHER):
            continue
        taken = _take_over(state, label, earlier, record, needs_rows=False)
        for window_id in taken:
            rows = state.record(label).windows[window_id]
            rows.reused_from, rows.launch = earlier.uid, rows.launch and _bring_launch(state.run, earlier, rows.launch)
        if taken:
            state.save_record(label)
            note(f"Reusing {counted(len(taken), 'window')} of {label} in {state.title} from {earlier.folder}")
        elif not state.record(label).windows:
            note(
                f"Not reusing {label} in {state.title}: its arm, checkpoint or tokens are not those of {earlier.folder}"
            )


def _bring_launch(run: Run, earlier: Run, name: str) -> str:
    new_name = f"{layout.LAUNCHES}/{earlier.uid}-{PurePosixPath(name).name}"
    run.write(new_name, LaunchRecord.read(inside(earlier.folder, name)), {})
    return new_name


def capture_step(
    passes: Labels, options: RunOptions, endpoint: Endpoint | None = None, *, scores_too: bool = False
) -> Step:
    """Passes of one arm. `endpoint` is a server to use in place of launching one. `scores_too` if scoring follows."""
    jobs = [PassJob(state, label, options, endpoint, scores_too) for state, label in passes]
    return Step(jobs[0].run, Command("capture", jobs[0].arm), jobs)


class PassJob(Job[OpenScorer, Pass]):
    """One pass of an arm over the windows of a panel."""

    def __init__(
        self, state: PanelState, label: str, options: RunOptions, endpoint: Endpoint | None, scores_too: bool
    ) -> None:
        need, subject = (
            ForRows(state.arm_of[label], endpoint, state.shape(label)),
            f"The capture of {label} in {state.title}",
        )
        super().__init__(state.run, state.name, need, CAPTURE.path(state.name, label), subject)
        self._state, self._label, self._options, self._scores_too = state, label, options, scores_too
        self._is_given = endpoint is not None
        self.is_essential = label == TEACHER and (state.spec.sketch or len(state.looks) > 1)
        self._earlier: dict[str, str | None] = {}
        """For each window that is due: the hash that its rows had."""

    @property
    def record(self) -> CaptureRecord:
        return self._state.record(self._label)

    def write(self) -> None:
        self._state.save_record(self._label)

    def coverages(self) -> list[Coverage]:
        coverage = capture_coverage(self._state, self._label)
        return [
            replace(coverage, missing=list(coverage.planned), stale=[])
            if awaits_sources(self.run, self.arm)
            else coverage
        ]

    @property
    def chosen_items(self) -> list[str]:
        state = self._state
        return [state.fingerprint(self._label, one) for one in state.window_ids(self._label)[: state.looks[0]]]

    def discard(self, attic: Attic) -> None:
        super().discard(attic)
        self._state.forget(self._label)

    def due(self, size: int) -> Iterator[Turn[Pass]]:
        state, label, redo = self._state, self._label, self._options.redo
        if label == TEACHER and redo is not Redo.ALL:
            take_teacher_from_other_panels(state)
        planned = Pass.of(state, label, redo)
        is_afresh = (redo is Redo.ALL or self._is_given) and not state.spec.windows_from
        if (
            label == TEACHER
            and state.spec.sketch
            and not is_afresh
            and (taken := take_from_shelf(state, planned.window_ids))
        ):
            note(f"The sketch of {self.arm} is at hand for {counted(taken, 'window')}")
            planned = Pass.of(state, label, redo)
        if planned.window_ids:
            if state.spec.sketch and label != TEACHER:
                _require_sketches(state, planned.window_ids)
            tokens = sum(state.windows[window_id].n_tokens for window_id in planned.window_ids)
            yield Turn(f"Capturing {label} in {state.title}", planned, tokens)
        # At once, and not when the step ends: the next pass may be scored against this one.
        self._complete()

    def begin(self, session: OpenScorer, work: Pass) -> None:
        """Enter the engine in the pass's record, unless windows of another would stay there."""
        state, label, record, identity = self._state, self._label, self.record, session.identity
        self._earlier = {window_id: state.rows_sha256(label, window_id) for window_id in work.window_ids}
        stated, stated_now = (Identity.stated_in(facts) for facts in (record.engine or {}, session.facts))
        changes = state.engine(label).identity.changes(identity) or stated.changes(stated_now)
        some_stay = len(work.window_ids) < len(state.window_ids(label))
        if changes and some_stay:
            raise AnotherEngine(
                f"In {state.title}, {label} was begun on another build: {'; '.join(changes)}.\nTwo builds cannot"
                " share a pass. Go back to the first, or measure it all again with --redo all."
            )
        first = state.first_pass(label)
        if first and (unlike := state.engine(first).identity.other_build(identity)):
            again = Command("capture", first, panel=state.name)
            raise AnotherEngine(
                f"In {state.title}, {label} would repeat {first} on another build: {'; '.join(unlike)}.\nGo back to"
                f" the first, or: {self.run.command(again, '--redo', 'all')}"
            )
        if changes:
            record.windows = {}
        identity = record.identity if record.windows and record.identity else identity
        state.set_engine(label, session.facts, identity)

    def measure(self, session: OpenScorer, work: Pass, advance: Advance) -> Items:
        state, label, run, scorer = self._state, self._label, self.run, session.scorer
        windows = state.load_windows()
        job = CaptureJob(
            panel=state.name,
            kind=state.spec.kind,
            label=label,
            vocab=state.plan.vocab,
            top_k=state.stored_form(label)[1] if label != TEACHER else None,
            windows=[window for window in windows if window.id in work.window_ids],
            panel_window_ids=[window.id for window in windows],
            reference=run.protocol.sources[state.spec.source] if state.spec.source else None,
            reference_folder=state.spec.folder,
            prefill_context=state.spec.prefill_context,
        )
        scratch = arm_engine(run, self.arm).scratch_bytes(job)
        require_space(run.data, scratch, f"The engine of arm {self.arm} needs it for its own dump.")
        assert self.record.identity
        with SpareScoring(self._options.jobs) as spare:
            scorer.begin(job)
            for window in job.windows:
                is_passing = self._options.discard_rows or state.spec.sketch
                series = only_use(state, label, window.id) if is_passing else None
                rows, scores = self._capture_window(window, scorer, series)
                rows.launch, rows.build = session.launch_record, self.record.identity.digest
                self.record.windows[window.id] = rows
                if series and scores:  # before the record, since these rows cannot be scored again
                    keep_if_recorded(state, series, window, scores)
                yield CaptureItem(window_id=window.id, rows=rows)
                if self._options.discard_rows:
                    score_and_discard(state, window)
                elif self._scores_too and not is_passing:
                    spare.offer(state, window)
                advance(len(window.tokens))

    def end(self, session: OpenScorer, work: Pass) -> None:
        if self._label == TEACHER and self._state.spec.sketch and not self._is_given:
            put_in_cache(self._state, [one for one in self._state.load_windows() if one.id in work.window_ids])

    def _capture_window(
        self, window: Window, scorer: Scorer, series: Series | None
    ) -> tuple[CapturedWindow, WindowScores | None]:
        """With a series, the rows are scored for it and not stored."""
        state, label, started = self._state, self._label, time.monotonic()
        try:
            written, scores = _take_window(state, label, window, scorer, series)
        except Refused as error:
            cause = f" ({found})" if (found := cause_of(error.text)) else ""
            words = f"{error.status}{cause}. Its own words are in {self.run.set_aside(error.text)}."
            raise MachineError(f"Arm {self.arm}, {state.title}: {words}") from None
        except Broken as error:
            raise Broken(f"Arm {self.arm}, {state.title}: {error}", error.reason) from error
        except EcError as error:
            raise MachineError(f"Arm {self.arm}, {state.title}: {error}") from error
        if self._earlier[window.id] not in (None, written.sha256) and self._options.redo is Redo.NONE:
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
        facts = {
            key: one for key, one in scorer.window_facts(window).items() if state.is_public or key != "own_logprobs"
        }
        return CapturedWindow.model_validate({**dict(written), **origin, **facts}), scores

    def _complete(self) -> None:
        state, label, windows = self._state, self._label, self._state.load_windows()
        self.save()
        folder = rows_folder(self.run, state.name, label)
        if label == TEACHER and state.spec.kind == "reference":
            write_reference_manifest(folder, windows, self.record.windows, state.plan.vocab, self.arm)
        elif label == TEACHER and not state.spec.sketch:
            describe_captured_teacher(folder, windows, self.arm)
        if self._options.discard_rows:
            for window in windows:  # what an interrupted capture had not yet scored
                score_and_discard(state, window)


def _require_sketches(state: PanelState, window_ids: Sequence[str]) -> None:
    if not all(is_here(state, TEACHER, window_id) for window_id in window_ids):
        command = state.run.command(Command("capture", state.arm_of[TEACHER], panel=state.name))
        raise InputError(
            f"In {state.title}, rows are scored as they come, against the teacher's sketch. Next: {command}"
        )


def _take_window(
    state: PanelState, label: str, window: Window, scorer: Scorer, series: Series | None
) -> tuple[RowFile, WindowScores | None]:
    path, vocab = state.rows_path(label, window.id), state.plan.vocab
    shape, (form, top_k) = state.score_path(label), state.stored_form(label)
    if form == "sketch":
        rows = CheckedRows(window, scorer.rows(window), shape, vocab)
        if label == TEACHER:
            return write_sketch(path, window, reduced(window, rows.shaped, vocab)), None
        teacher, source = read_sketch(state.rows_path(TEACHER, window.id), window, vocab)
        columns = score_against(teacher, window, rows.shaped, vocab)
        file = RowFile(sha256=columns_sha256(columns), bytes=0, dtype=rows.dtype, width=rows.width)
        own = RowSource(sha256=file.sha256, layout="sketch", dtype=rows.dtype, dropped_columns=rows.width - vocab)
        return file, WindowScores(columns, [source, own])
    if series:
        path.unlink(missing_ok=True)  # of an earlier capture
        rows = CheckedRows(window, scorer.rows(window), shape, vocab)
        scores = score_in_passing(state, series, label, rows)
        return rows.file(scores.sources[series.index(label)].sha256), scores
    if top_k is None:
        return write_rows(path, window, scorer.rows(window), shape, vocab), None
    if form == "reference":
        return write_reference_rows(path, window, scorer.rows(window), top_k, vocab), None
    return write_top_rows(path, window, scorer.top_rows(window, top_k, vocab), shape, vocab), None
