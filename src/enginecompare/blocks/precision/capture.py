"""`ec capture`: teacher-forced rows, one window at a time."""

import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager

from enginecompare.base.console import progress
from enginecompare.base.errors import EcError, InputError, MachineError
from enginecompare.base.files import require_space
from enginecompare.base.jsonio import write_json
from enginecompare.base.windows import Window
from enginecompare.blocks.precision.capture_plan import Labels, Pass
from enginecompare.blocks.precision.panel_state import PanelState
from enginecompare.blocks.precision.records import (
    CAPTURE,
    CapturedWindow,
    CaptureItem,
    CaptureRecord,
    engine_scores_file,
    rows_folder,
)
from enginecompare.blocks.precision.reuse import take_teacher_from_other_panels
from enginecompare.blocks.precision.row_writer import write_reference_rows, write_rows
from enginecompare.blocks.precision.score import score_and_discard
from enginecompare.blocks.precision.top_files import write_top_rows
from enginecompare.blocks.step import Progress, RunOptions, Step
from enginecompare.engines.adapter import CaptureJob, Endpoint, Engine, Scorer
from enginecompare.engines.arms import arm_engine, awaits_sources
from enginecompare.engines.launches import serving
from enginecompare.protocol.panels import TEACHER
from enginecompare.runs.redo import Redo
from enginecompare.sources.fetching import locate
from enginecompare.study.reference_files import write_reference_manifest
from enginecompare.study.row_sources import RowFile
from enginecompare.study.teacher_files import describe_captured_teacher

_BUILD_KEYS = ("version", "build")


class CaptureStep(Step):
    """Passes of one arm, which is loaded or launched once, and only if a window needs it."""

    def __init__(self, passes: Labels, options: RunOptions, endpoint: Endpoint | None = None) -> None:
        """`endpoint` is a server to use in place of launching one."""
        self._passes, self._options, self._endpoint = passes, options, endpoint
        state, label = passes[0]
        self._run, self._arm = state.run, state.arm_of[label]
        self.command = f"capture {self._arm}"

    def progress(self) -> list[Progress]:
        lines, waits = [], awaits_sources(self._run, self._arm)
        for state, label in self._passes:
            command, total = f"{self.command} --panel {state.name}", len(state.window_ids(label))
            if len(labels := state.spec.labels(self._arm)) > 1:
                command += f" --pass {1 if label == TEACHER else labels.index(label) + 1}"
            missing, stale = (total, 0) if waits else (len(state.missing(label)), len(state.stale(label)))
            lines.append(Progress.counting(command, "windows", total=total, missing=missing, stale=stale))
        return lines

    def work(self) -> Generator[str, None, None]:
        engine, redo = arm_engine(self._run, self._arm), self._options.redo
        with self._run.step("capture"), ExitStack() as stack:
            opened = None
            for state, label in self._passes:
                windows = state.load_windows()
                if label == TEACHER and redo is not Redo.ALL:
                    take_teacher_from_other_panels(state)
                if (planned := Pass.of(state, label, redo)).window_ids:
                    opened = opened or stack.enter_context(self._open_scorer(engine))
                    yield from self._capture(planned, windows, engine, *opened)
                self._finish(state, label, windows)

    @contextmanager
    def _open_scorer(self, engine: Engine) -> Iterator[tuple[Scorer, str | None]]:
        """A scorer, and the record of the launch behind it."""
        if self._endpoint and not engine.captures_through_server:
            raise InputError(f"Arm {self._arm} is captured in this process, so --base-url does not apply.")
        if not engine.captures_through_server:
            for key in engine.setup.arm.sources:
                locate(self._run, key)
        if self._endpoint or not engine.captures_through_server:
            with engine.scorer(self._endpoint) as scorer:
                yield scorer, None
            return
        with serving(self._run, self._arm, capture=True) as launch, engine.scorer(launch.server.endpoint) as scorer:
            try:
                yield scorer, launch.state.record
            except MachineError as error:
                raise launch.failure() or error from error

    def _capture(
        self, planned: Pass, windows: list[Window], engine: Engine, scorer: Scorer, launch: str | None
    ) -> Iterator[str]:
        state, label, run = planned.state, planned.label, self._run
        record, facts = state.record(label), run.placeholders.apply(scorer.facts())
        begun_with, some_stay = record.engine or {}, len(planned.window_ids) < len(state.window_ids(label))
        if some_stay and any(begun_with.get(key) != facts.get(key) for key in _BUILD_KEYS):
            raise InputError(
                f"Panel {state.name}, {label} was begun with {begun_with.get('version')}, and this is another build "
                f"({facts.get('version')}). Two builds cannot share a pass: go back to the first, or pass --redo all."
            )
        record.engine, due = facts, set(planned.window_ids)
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
        )
        require_space(run.data, engine.scratch_bytes(job), f"The engine of arm {self._arm} needs it for its own dump.")
        with progress(f"Capturing {state.name}, {label}", sum(len(window.tokens) for window in job.windows)) as advance:
            scorer.begin(job)
            for window in job.windows:
                record.windows[window.id] = rows = self._capture_window(state, label, window, scorer, launch)
                if window is job.windows[0]:
                    state.save_record(label)
                else:
                    run.append(
                        CAPTURE.path(state.name, label), CaptureRecord, CaptureItem(window_id=window.id, rows=rows)
                    )
                if self._options.discard_rows:
                    score_and_discard(state, window)
                advance(len(window.tokens))
                yield f"{state.name}/{label}/{window.id}"

    def _capture_window(
        self, state: PanelState, label: str, window: Window, scorer: Scorer, launch: str | None
    ) -> CapturedWindow:
        started = time.monotonic()
        try:
            written = _write_window(state, label, window, scorer)
        except EcError as error:
            raise MachineError(f"Arm {self._arm}, panel {state.name}: {error}") from error
        if state.rows_sha256(label, window.id) not in (None, written.sha256) and self._options.redo is Redo.NONE:
            state.rows_path(label, window.id).unlink()
            raise InputError(
                f"The rows of {label} for window {window.id} were deleted, are needed again, and now come out "
                "differently. Pass --redo stale to replace the earlier capture and its scores."
            )
        if (records := scorer.own_records(window)) is not None:
            write_json(engine_scores_file(self._run, state.name, label, window.id), records)
        origin = {
            "fingerprint": state.fingerprint(label, window.id),
            "seconds": time.monotonic() - started,
            "launch": launch,
        }
        return CapturedWindow.model_validate({**dict(written), **origin, **scorer.window_facts(window)})

    def _finish(self, state: PanelState, label: str, windows: list[Window]) -> None:
        state.save_record(label)
        folder = rows_folder(self._run, state.name, label)
        if label == TEACHER and state.spec.kind == "reference":
            write_reference_manifest(folder, windows, state.record(label).windows, state.plan.vocab, self._arm)
        elif label == TEACHER:
            describe_captured_teacher(folder, windows, self._arm)
        if self._options.discard_rows:
            for window in windows:  # what an interrupted capture had not yet scored
                score_and_discard(state, window)


def _write_window(state: PanelState, label: str, window: Window, scorer: Scorer) -> RowFile:
    path, vocab = state.rows_path(label, window.id), state.plan.vocab
    shape, (form, top_k) = state.run.protocol.arms[state.arm_of[label]].shape, state.stored_form(label)
    if top_k is None:
        return write_rows(path, window, scorer.rows(window), shape, vocab)
    if form == "reference":
        return write_reference_rows(path, window, scorer.rows(window), top_k, vocab)
    return write_top_rows(path, window, scorer.top_rows(window, top_k, vocab), shape)
