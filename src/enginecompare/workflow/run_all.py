"""`ec run`: every step in order. Each skips what is done, so running it again resumes."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from enginecompare.base.console import format_duration, note, warn
from enginecompare.blocks.registry import blocks_of, declared_blocks, inabilities
from enginecompare.blocks.step import RunOptions
from enginecompare.display.table import Table
from enginecompare.engines.launches import stop_leftovers
from enginecompare.report.summary import Summary
from enginecompare.runs.run import Run
from enginecompare.workflow.build_prompts import build_prompts
from enginecompare.workflow.fetch import FetchPlan, fetch
from enginecompare.workflow.summarize import summarize


@dataclass(frozen=True)
class RunPlan:
    fetch: FetchPlan
    commands: list[str]
    details: dict[str, list[object]]

    @classmethod
    def of(cls, run: Run) -> "RunPlan":
        unable = inabilities(run)
        plan = cls(FetchPlan.of(run), [], {})
        for block in blocks_of(run.protocol):
            outline = block.outline(run, unable)
            plan.commands.extend(outline.commands)
            for name, entries in outline.details.items():
                plan.details.setdefault(name, []).extend(entries)
        return plan


def run_all(run: Run, options: RunOptions, show: Callable[[list[Table]], None]) -> tuple[Summary, list[str]]:
    """The summary, and the failures that did not stop the run. `show` is given the first results there are."""
    started, failures, has_shown = time.monotonic(), [], False

    def heading(text: str) -> None:
        note(f"\n== {text} ({format_duration(time.monotonic() - started)} in)")

    for part, arms in inabilities(run).items():
        for arm, reason in arms.items():
            warn(f"Arm {arm} is left out of {run.protocol.parts[part].title(part)}: {reason}.")
    try:
        heading("Sources and prompts")
        fetch(run)
        build_prompts(run)
        for block in declared_blocks(run.protocol):
            heading(f"Block {block.name.upper()}: {block.title.lower()}")
            block.prepare(run, options)
            steps = block.steps(run, options)
            for number, step in enumerate(steps, 1):
                note(f"-- {number} of {len(steps)}: {step.command}")
                step.complete()
                failures += step.failures()
                if not has_shown and (tables := step.preview()):
                    show(tables)
                    has_shown = True
    finally:
        stop_leftovers(run)
    heading("Summary")
    return summarize(run), failures
