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


@dataclass(frozen=True)
class Outcome:
    summary: Summary
    failures: list[str]
    """Checks and requests that failed, without stopping the run."""


def plan_run(run: Run) -> Json:
    unable = inabilities(run)
    captures = [
        {"panel": name, "arm": arm, "passes": panel.passes.get(arm, 1), "cannot": unable[name].get(arm)}
        for name, panel in run.protocol.panels.items()
        for arm in panel.captured_arms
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


def capture_order(run: Run, states: Sequence[PanelState]) -> list[Labels]:
    """Passes in groups that share one engine.

    A launch takes minutes, so where there is one each arm does all its panels at once. Otherwise the first panel is
    finished first, for an early table.
    """
    passes = [(state, label) for state in states for label in state.arm_of]
    launches = any(arm_engine(run, state.arm_of[label]).captures_through_server for state, label in passes)
    arms = list(run.protocol.arms)

    def turn(one: tuple[PanelState, str]) -> tuple[bool, bool, int]:
        state, label = one
        return not launches and state is not states[0], label != TEACHER, arms.index(state.arm_of[label])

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
