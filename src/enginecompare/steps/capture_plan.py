"""Which windows a capture will take, and how much disk that needs."""

from collections.abc import Sequence
from dataclasses import dataclass

from enginecompare.base.errors import InputError
from enginecompare.base.files import format_bytes, free_bytes
from enginecompare.base.jsonio import Json
from enginecompare.base.text import resolve_name
from enginecompare.precision.scored_panel import TEACHER
from enginecompare.protocol.panels import pass_label
from enginecompare.runs.run import Run
from enginecompare.steps.arms import arm_engine, inabilities
from enginecompare.steps.build_prompts import require_prompts
from enginecompare.steps.panel_state import PanelState
from enginecompare.steps.redo import Redo, refuse_stale


@dataclass(frozen=True)
class Pass:
    """The windows that one label still has to give in one panel."""

    state: PanelState
    label: str
    window_ids: list[str]

    @property
    def arm(self) -> str:
        return self.state.arm_of[self.label]

    def window_bytes(self) -> list[int]:
        form, top_k = self.state.stored_form(self.label)
        per_logit = arm_engine(self.state.run, self.arm).bytes_per_logit()
        row = self.state.meta["vocab"] * per_logit if top_k is None else top_k * (8 if form == "reference" else 12)
        return [row * self.state.windows[window_id]["n_rows"] for window_id in self.window_ids]


def panel_states(run: Run, panel: str | None) -> list[PanelState]:
    if not run.protocol.panels:
        raise InputError("This protocol has no Block Q: it declares no panel.")
    names = [resolve_name("panel", panel, run.protocol.panels)] if panel else list(run.protocol.panels)
    require_prompts(run)
    return [PanelState(run, name) for name in names]


def labels_of(states: Sequence[PanelState], arm: str, number: int | None) -> list[tuple[PanelState, str]]:
    """The passes that `ec capture ARM` means."""
    found = [
        (state, label)
        for state in states
        for label, own in state.arm_of.items()
        if own == arm and (number is None or label == pass_label(arm, number) or (label, number) == (TEACHER, 1))
    ]
    if found:
        return found
    unable = inabilities(states[0].run)
    for state in states:
        if reason := unable[state.name].get(arm):
            raise InputError(f"Arm {arm} cannot be captured for panel {state.name}: {reason}.")
    which = f"Pass {number} of arm {arm}" if number else f"Arm {arm}"
    raise InputError(f"{which} is not in panel {' or '.join(state.name for state in states)}.")


def plan_pass(state: PanelState, label: str, redo: Redo) -> Pass:
    refuse_stale(redo, f"Panel {state.name}, {label}", [f"window {window_id}" for window_id in state.stale(label)])
    return Pass(
        state,
        label,
        [
            window_id
            for window_id in state.window_ids(label)
            if redo is Redo.ALL
            or not state.entry(label, window_id)
            or (not state.rows_path(label, window_id).is_file() and state.rows_are_needed(label, window_id))
        ],
    )


def describe_passes(run: Run, passes: Sequence[Pass], discard_rows: bool) -> Json:
    """Sizes, and the most that is on disk at once when the passes are taken in this order."""
    entries: list[Json] = []
    held: dict[tuple[str, str], tuple[int, set[str]]] = {}
    peak = 0
    todo = [(one.state.name, one.label) for one in passes if one.window_ids]
    for one in (one for one in passes if one.window_ids):
        state, sizes = one.state, one.window_bytes()
        todo.remove((state.name, one.label))
        partners = {other for series in state.series if one.label in series for other in series} - {one.label}
        waiting = {
            other
            for other in partners
            if other in state.arm_of
            and ((state.name, other) in todo or not all(state.entry(other, w) for w in state.window_ids(other)))
            and not any(earlier.state is state and earlier.label == other for earlier in passes[: passes.index(one)])
        }
        if not discard_rows or state.stored_form(one.label)[0] == "reference":
            kept, waiting = "kept", {""}
        elif waiting:
            kept = f"kept until {', '.join(sorted(waiting))} {'is' if len(waiting) == 1 else 'are'} captured"
        else:
            kept = "deleted as each window is scored"
        # An engine may hold a window of its own while ours is written.
        peak = max(peak, sum(size for size, _ in held.values()) + (sum(sizes) if waiting else max(sizes)) + max(sizes))
        held[state.name, one.label] = sum(sizes), waiting
        held = {
            key: (size, left)
            for key, (size, own) in held.items()
            if (left := own - {one.label} if key[0] == state.name else own)
        }
        entries.append(
            {
                "panel": state.name,
                "label": one.label,
                "arm": one.arm,
                "windows": len(sizes),
                "rows": sum(state.windows[window_id]["n_rows"] for window_id in one.window_ids),
                "bytes": sum(sizes),
                "rows_are": kept,
            }
        )
    return {
        "passes": entries,
        "bytes": sum(entry["bytes"] for entry in entries),
        "peak_bytes": peak,
        "free_bytes": free_bytes(run.data),
    }


def describe_size(plan: Json) -> str:
    total, peak, free = (format_bytes(plan[key]) for key in ("bytes", "peak_bytes", "free_bytes"))
    on_disk = f", at most {peak} on disk at once" if plan["peak_bytes"] < plan["bytes"] else ""
    return f"{total} of rows to capture, stored losslessly in each engine's own type{on_disk}; {free} is free."
