"""Which windows a capture will take, in which order, and how much disk that needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby

from enginecompare.base.console import note
from enginecompare.base.errors import InputError
from enginecompare.base.files import format_bytes, free_bytes, require_space
from enginecompare.blocks.precision.panel_state import PanelState
from enginecompare.blocks.precision.sketch import TOP
from enginecompare.engines.adapter import Engine
from enginecompare.engines.arms import arm_engine, in_shape
from enginecompare.protocol.panels import TEACHER, pass_label
from enginecompare.runs.redo import Redo, refuse_stale
from enginecompare.runs.run import Run

Labels = list[tuple[PanelState, str]]
"""Passes, each as a panel and a label."""
SKETCH_BYTES, RESULT_BYTES = 16 * TOP, 100
"""Of a row."""


@dataclass(frozen=True)
class Pass:
    """The windows that one label still has to give in one panel."""

    state: PanelState
    label: str
    window_ids: list[str]

    @classmethod
    def of(cls, state: PanelState, label: str, redo: Redo, *, afresh: bool = False) -> "Pass":
        """`afresh` is for the size of a `--redo all` that has not yet set the earlier windows aside."""
        refuse_stale(
            redo,
            f"The capture of {label} in {state.title}",
            [f"window {window_id}" for window_id in state.stale(label)],
        )

        is_summed = cache(lambda: state.is_summed)

        def is_due(window_id: str) -> bool:
            if afresh or not state.rows_sha256(label, window_id):
                return True
            is_gone = not state.rows_path(label, window_id).is_file()
            return is_gone and state.rows_are_needed(label, window_id) and not is_summed()

        return cls(state, label, list(filter(is_due, state.window_ids(label))))

    @property
    def arm(self) -> str:
        return self.state.arm_of[self.label]

    def window_bytes(self) -> list[int]:
        form, top_k = self.state.stored_form(self.label)
        if form == "sketch":
            row = RESULT_BYTES + (SKETCH_BYTES if self.label == TEACHER else 0)
            return [row * self.state.windows[window_id].n_rows for window_id in self.window_ids]
        per_logit = arm_engine(self.state.run, self.arm).bytes_per_logit()
        row = self.state.plan.vocab * per_logit if top_k is None else top_k * (8 if form == "reference" else 12)
        return [row * self.state.windows[window_id].n_rows for window_id in self.window_ids]


def reason_not_captured(run: Run, panel: str, engine: Engine) -> str | None:
    spec, arm = run.protocol.panels[panel], engine.setup.name
    if arm == spec.teacher and (reason := engine.cannot_capture(None)):
        raise run.bundle.error(("panels", panel, "teacher"), f"Arm {arm} cannot be the teacher: {reason}.")
    return in_shape(engine, spec.shape).cannot_capture(spec.engine_top_k) if arm in spec.arms else None


def _is_later_pass(one: tuple[PanelState, str]) -> bool:
    """An engine takes every panel once before it takes any again."""
    state, label = one
    return label not in (TEACHER, *state.arms)


def passes_of(states: Sequence[PanelState], arm: str, number: int | None) -> Labels:
    """The passes that `ec capture ARM` means."""
    passes = [
        (state, label)
        for state in states
        for label in state.arm_of
        if state.arm_of[label] == arm
        and (number is None or label == pass_label(arm, number) or (label, number) == (TEACHER, 1))
    ]
    if passes:
        return sorted(passes, key=_is_later_pass)
    for state in states:
        if reason := reason_not_captured(state.run, state.name, arm_engine(state.run, arm)):
            raise InputError(f"Arm {arm} cannot be captured for {state.title}: {reason}.")
    which = f"Pass {number} of arm {arm}" if number else f"Arm {arm}"
    raise InputError(f"{which} is not in panel {' or '.join(state.name for state in states)}.")


_Rank = tuple[bool, bool, int]


def _is_launched(run: Run, arm: str) -> bool:
    try:
        return arm_engine(run, arm).captures_through_server
    except InputError:  # a reviewer may lack the engine, and `ec status` can do without the order
        return False


def turns(run: Run, captured: set[str]) -> Callable[[str, str, bool], _Rank]:
    """When a pass is made, from its panel, its arm and whether it is the teacher's.

    A launch takes minutes, so where there is one each arm does all its panels at once. Otherwise the first panel is
    finished first, for an early table.
    """
    launches = any(_is_launched(run, arm) for arm in captured)
    arms, panels = list(run.protocol.arms), list(run.protocol.panels)
    return lambda panel, arm, teaches: (not launches and panel != panels[0], not teaches, arms.index(arm))


def capture_order(run: Run, states: Sequence[PanelState]) -> list[Labels]:
    """Passes in groups that share one engine."""
    passes = [(state, label) for state in states for label in state.arm_of]
    turn_of = turns(run, {state.arm_of[label] for state, label in passes})

    def turn(one: tuple[PanelState, str]) -> _Rank:
        state, label = one
        return turn_of(state.name, state.arm_of[label], label == TEACHER)

    return [sorted(group, key=_is_later_pass) for _, group in groupby(sorted(passes, key=turn), key=turn)]


@dataclass(frozen=True)
class PassSize:
    panel: str
    label: str
    arm: str
    windows: int
    rows: int
    bytes: int
    rows_are: str


@dataclass(frozen=True)
class CaptureSize:
    passes: list[PassSize]
    bytes: int
    peak_bytes: int
    """The most that is on disk at once."""
    free_bytes: int

    @classmethod
    def of(cls, run: Run, passes: Sequence[Pass], discard_rows: bool) -> "CaptureSize":
        """When the passes are taken in this order."""
        sizes, peak = [], 0
        # For each pass whose rows are on disk: its panel, its bytes, and the labels that it waits for.
        held: list[tuple[str, int, set[str]]] = []
        for index, one in enumerate(passes):
            if not one.window_ids:
                continue
            state, windows, waits_for = one.state, one.window_bytes(), _partners_to_come(passes, index)
            if not discard_rows or state.stored_form(one.label)[0] in ("reference", "sketch"):
                fate, waits_for = "kept", {"the end"}
            elif waits_for:
                fate = f"kept until {', '.join(sorted(waits_for))} {'is' if len(waits_for) == 1 else 'are'} captured"
            else:
                fate = "scored window by window, and not kept"
            on_disk = sum(size for _, size, awaited in held if awaited) + (sum(windows) if waits_for else max(windows))
            peak = max(peak, on_disk + max(windows))  # an engine may hold a window of its own while ours is written
            held.append((state.name, sum(windows), waits_for))
            for panel, _, awaited in held:
                if panel == state.name:
                    awaited.discard(one.label)
            rows = sum(state.windows[window_id].n_rows for window_id in one.window_ids)
            sizes.append(PassSize(state.name, one.label, one.arm, len(windows), rows, sum(windows), fate))
        return cls(sizes, sum(size.bytes for size in sizes), peak, free_bytes(run.data))

    def in_words(self) -> str:
        total, peak, free = map(format_bytes, (self.bytes, self.peak_bytes, self.free_bytes))
        on_disk = f", at most {peak} on disk at once" if self.peak_bytes < self.bytes else ""
        return f"{total} of rows or sketches to store{on_disk}; {free} is free."


def _partners_to_come(passes: Sequence[Pass], index: int) -> set[str]:
    """The labels that a pass is scored against, and that will not have been captured by then."""
    state, label = passes[index].state, passes[index].label
    earlier = {one.label for one in passes[:index] if one.state is state}
    later = {one.label for one in passes[index + 1 :] if one.state is state and one.window_ids}
    partners = {other for series in state.series if label in series for other in series} - {label, *earlier}
    return {other for other in partners if other in later or (other in state.arm_of and state.missing(other))}


def announce(run: Run, passes: Sequence[Pass], discard_rows: bool) -> CaptureSize:
    """Say how much is to be captured, and refuse it if the disk is too small."""
    size = CaptureSize.of(run, passes, discard_rows)
    if size.passes:
        note(size.in_words())
        if discard_rows:
            for one in size.passes:
                note(f"  {one.panel}, {one.label}: {one.rows_are}")
        advice = "Free some, point EC_DATA_DIR at another disk" + ("." if discard_rows else ", or pass --discard-rows.")
        require_space(run.data, size.peak_bytes, advice)
    return size
