"""`ec run`: every step in order. Each skips what is done, so running it again resumes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from enginecompare.base.console import format_duration, note, warn
from enginecompare.base.jsonio import Json
from enginecompare.base.text import counted
from enginecompare.precision.scored_panel import TEACHER
from enginecompare.report.summary import Summary
from enginecompare.runs.run import Run
from enginecompare.steps.arms import arm_engine, inabilities
from enginecompare.steps.block_l import BlockLStep
from enginecompare.steps.build_prompts import build_prompts
from enginecompare.steps.capture import CaptureOptions, announce, capture
from enginecompare.steps.capture_plan import plan_pass
from enginecompare.steps.fetch import fetch, plan_fetch
from enginecompare.steps.panel_output import Scored
from enginecompare.steps.panel_state import PanelState
from enginecompare.steps.reuse import Earlier, reuse
from enginecompare.steps.score import score_panel
from enginecompare.steps.serve import stop_leftovers
from enginecompare.steps.status import serving_order, serving_step
from enginecompare.steps.summarize import summarize
from enginecompare.steps.targets import Target

Labels = list[tuple[PanelState, str]]
Turn = tuple[bool, bool, int]


@dataclass(frozen=True)
class Outcome:
    summary: Summary
    failures: list[str]
    """Checks and requests that failed, without stopping the run."""


def plan_run(run: Run) -> Json:
    unable = inabilities(run)
    panels = run.protocol.panels
    passes = [(name, arm, arm == panel.teacher) for name, panel in panels.items() for arm in panel.captured_arms]
    turn = _turns(run, {arm for name, arm, _ in passes if arm not in unable[name]})
    captures = [
        {"panel": name, "arm": arm, "passes": panels[name].passes.get(arm, 1), "cannot": unable[name].get(arm)}
        for name, arm, _ in sorted(passes, key=lambda one: turn(*one))
    ]
    return {"fetch": plan_fetch(run), "captures": captures, "serving": [command for command, _ in serving_order(run)]}


def run_all(
    run: Run, options: CaptureOptions, jobs: int, show: Callable[[Scored], None], earlier: Earlier | None = None
) -> Outcome:
    """`show` is given the first panel as soon as it is scored."""
    started, failures = time.monotonic(), []

    def heading(text: str) -> None:
        note(f"\n== {text} ({format_duration(time.monotonic() - started)} in)")

    for part, arms in inabilities(run).items():
        for arm, reason in arms.items():
            warn(
                f"Arm {arm} is left out of {f'Block {part.upper()}' if part in ('t', 'l') else f'panel {part}'}:"
                f" {reason}."
            )
    try:
        heading("Sources and prompts")
        fetch(run)
        build_prompts(run)
        if run.protocol.panels:
            heading("Block Q: precision")
            if earlier:
                reuse(run, earlier)
            failures += [
                f"{one.panel.name}: {error}" for one in _precision(run, options, jobs, show) for error in one.errors
            ]
        order = serving_order(run)
        for number, (command, arm) in enumerate(order, 1):
            heading(f"{command}, {number} of {len(order)}")
            step = serving_step(run, command, Target(label=arm, redo=options.redo))
            receipt = step.measure()
            errors = receipt.get("errors_total") or sum(stage["errors"] for stage in receipt.get("stages", []))
            gate = step.closed_gate() if isinstance(step, BlockLStep) else None
            failures += [f"{command}: {gate or counted(errors, 'failed request')}"] if errors or gate else []
    finally:
        stop_leftovers(run)
    heading("Summary")
    return Outcome(summarize(run), failures)


def _turns(run: Run, captured: set[str]) -> Callable[[str, str, bool], Turn]:
    """When a pass is made, from its panel, its arm and whether it is the teacher's.

    A launch takes minutes, so where there is one each arm does all its panels at once. Otherwise the first panel is
    finished first, for an early table.
    """
    launches = any(arm_engine(run, arm).captures_through_server for arm in captured)
    arms, panels = list(run.protocol.arms), list(run.protocol.panels)
    return lambda panel, arm, teaches: (not launches and panel != panels[0], not teaches, arms.index(arm))


def capture_order(run: Run, states: Sequence[PanelState]) -> list[Labels]:
    """Passes in groups that share one engine."""
    passes = [(state, label) for state in states for label in state.arm_of]
    turn_of = _turns(run, {state.arm_of[label] for state, label in passes})

    def turn(one: tuple[PanelState, str]) -> Turn:
        state, label = one
        return turn_of(state.name, state.arm_of[label], label == TEACHER)

    return [list(group) for _, group in groupby(sorted(passes, key=turn), key=turn)]


def _precision(run: Run, options: CaptureOptions, jobs: int, show: Callable[[Scored], None]) -> list[Scored]:
    states = [PanelState(run, name) for name in run.protocol.panels]
    for state in states:
        state.take_over_scores(run)
    groups = capture_order(run, states)
    announce(
        run, [plan_pass(state, label, options.redo) for group in groups for state, label in group], options.discard_rows
    )
    scored: list[Scored] = []
    for index, group in enumerate(groups):
        capture(run, group, options)
        later = {state for coming in groups[index + 1 :] for state, _ in coming}
        for state in dict.fromkeys(state for state, _ in group if state not in later):
            with run.step("score"):
                result = score_panel(state, jobs)
            if result and not scored:
                show(result)
            scored += [result] if result else []
    return scored
