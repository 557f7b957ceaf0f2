"""`ec capture`: teacher-forced rows, one window at a time."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from enginecompare.base.console import note, progress
from enginecompare.base.errors import EcError, InputError, MachineError
from enginecompare.base.files import link_or_copy, require_space
from enginecompare.base.jsonio import Json, write_json
from enginecompare.base.windows import Window
from enginecompare.engines.adapter import CaptureJob, Endpoint, Engine, Scorer
from enginecompare.precision.reference_files import write_reference_manifest, write_reference_rows
from enginecompare.precision.row_writer import write_rows
from enginecompare.precision.scored_panel import TEACHER
from enginecompare.precision.teacher_files import describe_captured_teacher
from enginecompare.precision.top_files import write_top_rows
from enginecompare.prompts.prompt_set import load_windows
from enginecompare.runs import layout
from enginecompare.runs.run import Run
from enginecompare.sources.fetching import locate
from enginecompare.steps.arms import arm_engine, arm_inputs
from enginecompare.steps.capture_plan import Pass, describe_passes, describe_size, plan_pass
from enginecompare.steps.panel_state import PanelState
from enginecompare.steps.redo import Redo
from enginecompare.steps.score import discard_used_rows, own_records_path, score_window
from enginecompare.steps.serve import serving

_BUILD_KEYS = ("version", "build")


@dataclass(frozen=True)
class CaptureOptions:
    discard_rows: bool = False
    redo: Redo = Redo.NONE
    endpoint: Endpoint | None = None
    """A server to use in place of launching one."""


def announce(run: Run, passes: Sequence[Pass], discard_rows: bool) -> Json:
    plan = describe_passes(run, passes, discard_rows)
    if plan["passes"]:
        note(describe_size(plan))
        for entry in plan["passes"] if discard_rows else ():
            note(f"  {entry['panel']}, {entry['label']}: {entry['rows_are']}")
        advice = "Free some, point EC_DATA_DIR at another disk" + ("." if discard_rows else ", or pass --discard-rows.")
        require_space(run.data, plan["peak_bytes"], advice)
    return plan


def capture(run: Run, labels: Sequence[tuple[PanelState, str]], options: CaptureOptions) -> None:
    """Take passes of one arm, loading or launching it once and only if a window needs it."""
    arm = labels[0][0].arm_of[labels[0][1]]
    engine = arm_engine(run, arm)
    with run.step("capture"), ExitStack() as stack:
        opened = None
        for state, label in labels:
            windows = {window.id: window for window in load_windows(run, state.name)}
            _take_from_other_panels(state, label, options.redo)
            planned = plan_pass(state, label, options.redo)
            if planned.window_ids:
                opened = opened or stack.enter_context(_open_scorer(run, engine, options.endpoint))
                _capture_pass(planned, windows, engine, *opened, options)
            _finish_pass(state, label, list(windows.values()), options.discard_rows)


@contextmanager
def _open_scorer(run: Run, engine: Engine, endpoint: Endpoint | None) -> Iterator[tuple[Scorer, str | None]]:
    """A scorer, and the record of the launch behind it."""
    arm = engine.setup.name
    if endpoint and not engine.captures_through_server:
        raise InputError(f"Arm {arm} is captured in this process, so --base-url does not apply.")
    if endpoint or not engine.captures_through_server:
        for key in [] if endpoint else engine.setup.arm.sources:
            locate(run, key)
        with engine.scorer(endpoint) as scorer:
            yield scorer, None
        return
    with serving(run, arm, capture=True) as launch, engine.scorer(launch.server.endpoint) as scorer:
        try:
            yield scorer, launch.state["record"]
        except MachineError as error:
            raise launch.failure() or error from error


def save_record(state: PanelState, label: str) -> None:
    run, arm, record = state.run, state.arm_of[label], state.record(label)
    planned = state.window_ids(label)
    windows = {window_id: record["windows"][window_id] for window_id in planned if window_id in record["windows"]}
    form, top_k = state.stored_form(label)
    content = {
        "panel": state.name,
        "label": label,
        "arm": arm,
        "score_path": run.protocol.arms[arm].shape,
        "form": form,
        "top_k": top_k,
        "engine": record.get("engine"),
        "complete": all(state.entry(label, window_id) for window_id in planned),
        "windows": windows,
    }
    launches = sorted({entry["launch"] for entry in windows.values() if entry.get("launch")})
    inputs = run.inputs(layout.panel_plan(state.name), *launches) | arm_inputs(run, arm)
    run.write(layout.capture(state.name, label), "capture", content, inputs)


def _take_from_other_panels(state: PanelState, label: str, redo: Redo) -> None:
    """Two panels with the same windows need the teacher's rows only once."""
    if label != TEACHER or redo is Redo.ALL:
        return
    for name in state.run.protocol.panels:
        record = state.run.read(layout.capture(name, label), "capture") if name != state.name else None
        if record:
            take_over(state, label, record, state.run.data / "rows" / name / label, needs_rows=True)


def take_over(state: PanelState, label: str, record: Json, folder: Path, *, needs_rows: bool) -> list[str]:
    """Adopt the windows of another capture record whose fingerprints are the ones wanted here."""
    own, taken = state.record(label), []
    for window_id in state.window_ids(label):
        entry, rows = record["windows"].get(window_id), folder / f"{window_id}.safetensors"
        fits = entry and entry["fingerprint"] == state.fingerprint(label, window_id)
        if (
            fits
            and window_id not in own["windows"]
            and own.get("engine") in (None, record["engine"])
            and (rows.is_file() or not needs_rows)
        ):
            if rows.is_file():
                link_or_copy(rows, state.rows_path(label, window_id))
            own["windows"][window_id], own["engine"] = entry, record["engine"]
            taken.append(window_id)
    return taken


def _capture_pass(
    planned: Pass,
    windows: dict[str, Window],
    engine: Engine,
    scorer: Scorer,
    launch: str | None,
    options: CaptureOptions,
) -> None:
    state, label, run = planned.state, planned.label, planned.state.run
    record, facts = state.record(label), run.placeholders.apply(scorer.facts())
    staying = [w for w in state.window_ids(label) if w not in planned.window_ids]
    if staying and any(record["engine"].get(key) != facts.get(key) for key in _BUILD_KEYS):
        raise InputError(
            f"Panel {state.name}, {label} was begun with {record['engine'].get('version')}, and this is another build "
            f"({facts.get('version')}). Two builds cannot share a pass: go back to the first, or pass --redo all."
        )
    record["engine"] = facts
    source = run.protocol.sources[state.spec.source] if state.spec.source else None
    job = CaptureJob(
        panel=state.name,
        kind=state.spec.kind,
        label=label,
        vocab=state.meta["vocab"],
        top_k=state.stored_form(label)[1] if label != TEACHER else None,
        windows=[windows[window_id] for window_id in planned.window_ids],
        panel_window_ids=list(windows),
        reference=source,
        reference_folder=state.spec.folder,
    )
    require_space(run.data, engine.scratch_bytes(job), f"The engine of arm {planned.arm} needs it for its own dump.")
    with progress(f"Capturing {state.name}, {label}", sum(len(window.tokens) for window in job.windows)) as advance:
        scorer.begin(job)
        for window in job.windows:
            started = time.monotonic()
            try:
                written = _write_window(state, label, window, scorer)
            except EcError as error:
                raise MachineError(f"Arm {planned.arm}, panel {state.name}: {error}") from error
            earlier = state.entry(label, window.id)
            if earlier and earlier["sha256"] != written["sha256"] and options.redo is Redo.NONE:
                state.rows_path(label, window.id).unlink()
                raise InputError(
                    f"The rows of {label} for window {window.id} were deleted, are needed again, and now come out "
                    "differently. Pass --redo stale to replace the earlier capture and its scores."
                )
            if (records := scorer.own_records(window)) is not None:
                write_json(own_records_path(state, label, window.id), records)
            details = {"seconds": time.monotonic() - started, "launch": launch, **scorer.window_facts(window)}
            record["windows"][window.id] = {"fingerprint": state.fingerprint(label, window.id), **written, **details}
            save_record(state, label)
            if options.discard_rows:
                score_window(state, window)
                discard_used_rows(state, window.id)
            advance(len(window.tokens))


def _write_window(state: PanelState, label: str, window: Window, scorer: Scorer) -> Json:
    path, vocab = state.rows_path(label, window.id), state.meta["vocab"]
    shape, (form, top_k) = state.run.protocol.arms[state.arm_of[label]].shape, state.stored_form(label)
    if top_k is None:
        return write_rows(path, window, scorer.rows(window), shape, vocab)
    if form == "reference":
        return write_reference_rows(path, window, scorer.rows(window), top_k, vocab)
    return write_top_rows(path, window, scorer.top_rows(window, top_k, vocab), shape)


def _finish_pass(state: PanelState, label: str, windows: list[Window], discard_rows: bool) -> None:
    save_record(state, label)
    if label == TEACHER and state.spec.kind == "reference":
        files = state.record(label)["windows"]
        write_reference_manifest(state.rows_folder(label), windows, files, state.meta["vocab"], state.arm_of[label])
    elif label == TEACHER:
        describe_captured_teacher(state.rows_folder(label), windows, state.arm_of[label])
    for window in windows if discard_rows else ():  # what an interrupted capture had not yet scored
        score_window(state, window)
        discard_used_rows(state, window.id)
