"""`ec run`: every step in order. Each skips what is done, so running it again resumes."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from enginecompare.base.console import format_duration, note, warn
from enginecompare.blocks.records import Records
from enginecompare.blocks.registry import blocks_of, declared_blocks, inabilities
from enginecompare.display.table import Table
from enginecompare.engines.failures import ArmFailed, record_failures
from enginecompare.engines.launches import stop_leftovers
from enginecompare.prompts.index import PROMPTS_MANIFEST
from enginecompare.report.summary import Summary
from enginecompare.runs import layout
from enginecompare.runs.afresh import Attic, afresh, end_redo
from enginecompare.runs.amended import AMENDED
from enginecompare.runs.redo import Redo
from enginecompare.runs.run import Run
from enginecompare.schedule.scheduler import Scheduler
from enginecompare.schedule.step import RunOptions
from enginecompare.search.records import SEARCH
from enginecompare.sources.fetching import hash_local_files_ahead, is_fetched
from enginecompare.workflow.build_prompts import build_prompts, try_prompts
from enginecompare.workflow.doctor import (
    empty_parts,
    engine_needs,
    require_publishable_protocol,
    require_publishable_run,
    require_something_to_measure,
    require_sources_can_be_made,
    warn_of_idle_settings,
)
from enginecompare.workflow.fetch import FetchPlan, check_headers, fetch_each, require_disk
from enginecompare.workflow.summarize import summarize

Preview = Callable[[list[Table]], None]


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
            plan.commands.extend(command.shown(run.protocol.names_panels) for command in outline.commands)
            for name, entries in outline.details.items():
                plan.details.setdefault(name, []).extend(entries)
        return plan


@dataclass(frozen=True)
class Finished:
    summary: Summary
    pages: dict[str, bytes]
    failures: list[str]
    """What went wrong, or was not measured, without stopping the run."""
    arm_errors: list[ArmFailed]


def check_before_running(run: Run, redo: Redo) -> None:
    """Nothing has been frozen, written or downloaded when one of these refuses."""
    unable = inabilities(run)
    require_publishable_protocol(run)
    require_something_to_measure(run, unable)
    require_sources_can_be_made(run, run.protocol.used_sources, engine_needs(run, redo, unable))
    warn_of_idle_settings(run)


def run_all(run: Run, options: RunOptions, show: Preview | None) -> Finished:
    """`show` is given the first results there are."""
    started, unable = time.monotonic(), inabilities(run)

    def heading(text: str) -> None:
        note(f"\n== {text} ({format_duration(time.monotonic() - started)} in)")

    for part, arms in unable.items():
        for arm, reason in arms.items():
            warn(f"Arm {arm} is left out of {run.protocol.title_of(part)}: {reason}.")
    scheduler = Scheduler(run)
    work = partial(_measure, scheduler, options, heading, show)
    failures = afresh(run, "run", "all", partial(_discard, run), work) if options.redo is Redo.ALL else work()
    stop_leftovers(run)
    record_failures(run, scheduler.failures)
    heading("Summary")
    summary, pages = summarize(run)
    if all(failure.state != "failed" for failure in scheduler.failures.values()):  # or the same command goes on
        end_redo(run)
    failures += [*empty_parts(run, unable), *_shortfalls(summary.records)]
    return Finished(summary, pages, failures, list(scheduler.errors.values()))


def _discard(run: Run) -> None:
    stop_leftovers(run)
    blocks = blocks_of(run.protocol)
    summary = [*layout.summary_files(run.folder), *SEARCH.paths_in(run.folder)]
    Attic(run).take(
        {*summary, *filter(run.has, [AMENDED.path()]), *(name for block in blocks for name in block.files(run))}
    )


def _measure(
    scheduler: Scheduler, options: RunOptions, heading: Callable[[str], None], show: Preview | None
) -> list[str]:
    run, failures = scheduler.run, []
    heading("Sources and prompts")
    with ThreadPoolExecutor(1) as pool:
        for block in () if run.has(PROMPTS_MANIFEST.path()) else declared_blocks(run.protocol):
            pool.submit(block.load_ahead, run.protocol)
        _fetch_and_build(run)
    require_publishable_run(run)
    with scheduler:
        for block in declared_blocks(run.protocol):
            heading(f"Block {block.letter.upper()}: {block.title.lower()}")
            block.prepare(run, options)
            steps = block.steps(run, options)
            for number, step in enumerate(steps, 1):
                note(f"-- {number} of {len(steps)}: {step.command.shown(run.protocol.names_panels)}")
                scheduler.take(step, options.redo)
                failures += step.failures()
                if show and (tables := step.preview()):
                    show(tables)
                    show = None
    return failures


def _fetch_and_build(run: Run) -> None:
    """Building the prompts is the step likeliest to fail, so it comes before the large downloads."""
    protocol = run.protocol
    require_disk(run, FetchPlan.of(run, ask_hub=True))
    hash_local_files_ahead(run, protocol.used_sources)
    published = [key for part in protocol.parts.values() for key in part.needs.prompt_sources]
    texts = [key for key in protocol.prompt_sources if key not in published]
    fetch_each(run, first := protocol.with_origins(texts))
    if not all(is_fetched(run, key) for key in published):
        try_prompts(run)
    fetch_each(run, [key for key in protocol.with_origins(published) if key not in first])
    build_prompts(run)
    fetched = protocol.with_origins(protocol.prompt_sources)
    fetch_each(run, [key for key in protocol.used_sources if key not in fetched])
    check_headers(run)


def _shortfalls(records: Records) -> Iterator[str]:
    """What was asked for and is not there. A closed gate is already among the failures of its step."""
    for gap in records.gaps:
        if gap.arm in records.protocol.arms and not (gap.coverage and (gap.coverage.deviates or gap.coverage.obstacle)):
            yield f"{gap.text}. Next: {records.run.command(gap.remedy)}"
    for comparison in records.protocol.comparisons:
        for part in dict.fromkeys(name.rpartition(".")[0] for name in comparison.measures):
            for arm in (arm for arm in comparison.pair if arm in records.unable.get(part, {})):
                yield f"A declared comparison has no answer: {records.absence(part, arm)}"
