"""Taking over captured rows from another panel or run, window by window, where the fingerprints are the same."""

from pathlib import PurePosixPath

from enginecompare.base.console import note
from enginecompare.base.files import inside, link_or_copy
from enginecompare.base.text import counted
from enginecompare.blocks.precision.panel_state import PanelState
from enginecompare.blocks.precision.records import CAPTURE, CaptureRecord, rows_file
from enginecompare.engines.launch_record import LaunchRecord
from enginecompare.protocol.panels import TEACHER
from enginecompare.runs import layout
from enginecompare.runs.run import Run


def _take_over(state: PanelState, label: str, run: Run, record: CaptureRecord, *, needs_rows: bool) -> list[str]:
    ours, taken = state.record(label), []
    for window_id in state.window_ids(label):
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
