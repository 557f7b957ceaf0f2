"""A panel whose arms go through it together: against the teacher's sketch, or in a sample that grows look by look."""

import math
import time
from collections.abc import Iterator, Sequence
from statistics import fmean

from enginecompare.base.console import format_duration, hushed, note
from enginecompare.blocks.precision.capture import PassJob
from enginecompare.blocks.precision.capture_plan import Pass, announce
from enginecompare.blocks.precision.measures import PanelSide, is_broken, panel_difference, panel_measures
from enginecompare.blocks.precision.panel_state import PanelState
from enginecompare.blocks.precision.records import SCORES_INDEX
from enginecompare.blocks.precision.score import score_what_is_ready, scored_panel
from enginecompare.blocks.precision.scored_panel import ScoredPanel
from enginecompare.compare.decision import Outcome, outcome_of
from enginecompare.compare.measure import Measure
from enginecompare.engines.arms import has_right_teacher
from enginecompare.protocol.model import Pair
from enginecompare.runs.run import Command, Run
from enginecompare.schedule.step import Progress, RunOptions, Step

# So small a KL is rounding, and no choice needs it to a few percent.
_FINE_ENOUGH = 2e-5
# An interval narrows a little faster than by the root of the size, as its multiplier and its widening fall too.
_HASTE = 0.7


def half_widths(panel: ScoredPanel) -> dict[str, float]:
    """For each arm whose KL is worth knowing closely: how far its interval reaches, as a share of its KL."""
    shares = {}
    for arm in (arm for arm in panel.arms if arm not in panel.repeat_labels):
        side = PanelSide.of(panel, arm)
        kl = side and not is_broken(side.table) and panel_difference(PanelSide(panel, []), side, "kl", "window")
        if kl and kl.declared and (half := (kl.declared.high - kl.declared.low) / 2) > _FINE_ENOUGH:
            shares[arm] = half / kl.estimate
    return shares


def questions_of(run: Run, name: str) -> list[tuple[Measure, Pair]]:
    measures, is_right = panel_measures(name, "teacher", run.protocol.margins), has_right_teacher(run, name)
    return [
        (measures[metric] if is_right else measures[metric].as_distance(), comparison.pair)
        for comparison in run.protocol.comparisons
        for metric in comparison.metrics_of(name)
    ]


def outcome_in(panel: ScoredPanel, measure: Measure, pair: Pair) -> Outcome:
    baseline, candidate = (PanelSide.of(panel, arm) for arm in pair)
    gap = panel_difference(baseline, candidate, measure.metric, "window") if baseline and candidate else None
    return outcome_of(measure, gap)


def next_look(panel: ScoredPanel, goal: float | None, questions: Sequence[tuple[Measure, Pair]]) -> int | None:
    """None if the sample has enough, or can have no more. Looks that the spread shows to be too early are skipped."""
    size = len(panel.windows)
    if not (goal and (later := [look for look in panel.looks if look > size])):
        return None
    widest = max(half_widths(panel).values(), default=0.0)
    if widest <= goal and all(outcome_in(panel, *question) != "undecided" for question in questions):
        return None
    wanted = _HASTE * size * (widest / goal) ** 2 if math.isfinite(widest) else 0
    return next((look for look in later if look >= wanted), later[-1])


class SampleStep(Step):
    def __init__(self, state: PanelState, options: RunOptions) -> None:
        jobs = [PassJob(state, label, options, None, scores_too=True) for label in state.arm_of]
        super().__init__(state.run, Command("capture", panel=state.name), jobs)
        self._state, self._options = state, options

    def looks(self) -> Iterator[int]:
        state, options = self._state, self._options
        state.aim = options.windows
        while True:
            passes = [Pass.of(state, label, options.redo) for label in state.arm_of]
            started, windows = time.monotonic(), sum(len(one.window_ids) for one in passes)
            with hushed():
                announce(state.run, passes, options.discard_rows)
            yield (size := state.size)
            if size == state.looks[-1]:
                return
            score_what_is_ready(state, options.jobs)
            panel = scored_panel(state, state.load_windows())
            widest = max(half_widths(panel).values(), default=0)
            reach = f"After {size} windows, each KL is known to {widest:.1%}"
            if not panel.tables or (wanted := self._next_look(panel)) is None:
                note(f"{reach}, and that is enough")
                return
            pace = (time.monotonic() - started) / windows * len(passes) if windows else self._recorded_pace()
            fitting = [one for one in state.looks if size < one <= wanted and self._ends_in_time((one - size) * pace)]
            if not fitting:
                note(f"{reach}. No further look fits the time limit; the same command goes on from here")
                return
            state.aim = fitting[-1]
            note(f"{reach}. Going on to {state.aim}, which takes about {format_duration((state.aim - size) * pace)}")

    def _next_look(self, panel: ScoredPanel) -> int | None:
        return next_look(panel, self._state.spec.goal, questions_of(self.run, panel.name))

    def _ends_in_time(self, seconds: float) -> bool:
        return time.monotonic() + seconds <= self._options.deadline

    def _recorded_pace(self) -> float:
        """The seconds that all arms together have taken for a window."""
        records = map(self._state.record, self._state.arm_of)
        return sum(fmean(one.seconds for one in record.windows.values()) for record in records if record.windows)

    def progress(self) -> list[Progress]:
        state, lines = self._state, super().progress()
        index = state.run.find(SCORES_INDEX, state.name)
        if index and state.spec.goal and all(line.state == "done" for line in lines):
            panel = ScoredPanel.from_index(index, state.run.folder)
            panel.heed(state.spec, state.plan, is_named=True)
            if len(panel.windows) == state.size and self._next_look(panel):
                lines.append(Progress(Command("run"), "incomplete", f"{state.size} windows do not reach the goal"))
        return lines
