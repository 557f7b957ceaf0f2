"""`--reuse`: taking over an earlier run's Block Q, window by window, where the fingerprints are the same.

Blocks T and L are never taken over: timings from another day belong to another state of the machine.
"""

from dataclasses import dataclass
from pathlib import Path

from enginecompare.base.console import note
from enginecompare.base.text import counted
from enginecompare.precision.scored_panel import TEACHER
from enginecompare.runs import layout
from enginecompare.runs.opening import RunChoice, refuse_changed_measurements, stored_run
from enginecompare.runs.run import Run
from enginecompare.steps.capture import save_record, take_over
from enginecompare.steps.panel_state import PanelState


@dataclass(frozen=True)
class Earlier:
    folder: Path
    only_teacher: bool = False
    """For a run that is to show what an upgrade has changed: its arms have the same names and settings."""


def reuse(run: Run, source: Earlier) -> None:
    folder = source.folder
    earlier = stored_run(RunChoice(folder, settings={"data_dir": run.settings.data_dir}))
    refuse_changed_measurements(earlier)
    with run.step("capture"):
        for state in (PanelState(run, name) for name in run.protocol.panels):
            state.take_over_scores(earlier)
            for label in state.arm_of:
                record = earlier.read(layout.capture(state.name, label), "capture")
                if record is None or (source.only_teacher and label != TEACHER):
                    continue
                taken = take_over(state, label, record, earlier.data / "rows" / state.name / label, needs_rows=False)
                for window_id in taken:
                    entry = state.record(label)["windows"][window_id]
                    entry |= {
                        "reused_from": earlier.uid,
                        "launch": entry["launch"] and _bring_launch(run, earlier, entry["launch"]),
                    }
                if taken:
                    save_record(state, label)
                    note(f"Reusing {counted(len(taken), 'window')} of {state.name}, {label} from {folder}")
                elif not state.record(label)["windows"]:
                    note(f"Not reusing {state.name}, {label}: its arm, checkpoint or tokens are not those of {folder}")


def _bring_launch(run: Run, earlier: Run, name: str) -> str:
    record = earlier.read(name, "launch") or {}
    own_name = name.replace("launches/", f"launches/{earlier.uid}-")
    run.write(
        own_name, "launch", {key: value for key, value in record.items() if key not in ("schema", "provenance")}, {}
    )
    return own_name
