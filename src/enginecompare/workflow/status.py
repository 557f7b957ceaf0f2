"""`ec status`: what is done, what is stale, and what comes next. It takes no lock and writes nothing."""

from collections.abc import Iterator

from enginecompare.blocks.registry import blocks_of, declared_blocks
from enginecompare.report.summary import TABLE_FIGURES
from enginecompare.runs import layout
from enginecompare.runs.run import Command, Run
from enginecompare.schedule.coverage import mixed_builds
from enginecompare.schedule.step import Progress, RunOptions, State
from enginecompare.sources.fetching import is_fetched
from enginecompare.sources.record import SOURCE
from enginecompare.workflow.build_prompts import prompts_state


def _lines(run: Run) -> Iterator[tuple[Progress, bool]]:
    """Each with whether its step measures."""
    sources = run.protocol.used_sources
    missing = [key for key in sources if not is_fetched(run, key)]
    stale = sum(run.has(SOURCE.path(key)) for key in missing)
    yield Progress.counting(Command("fetch"), "sources", total=len(sources), missing=len(missing), stale=stale), False
    yield Progress(Command("build-prompts"), prompts := prompts_state(run)), False
    if prompts != "done":
        yield Progress(Command("run"), "to do", "the other steps wait for the prompts"), False
        return
    steps = [step for block in declared_blocks(run.protocol) for step in block.steps(run, RunOptions())]
    for step in steps:
        yield from ((line, step.observes) for line in step.progress())
    for _, mixture in mixed_builds(coverage for step in steps for coverage in step.coverages()):
        yield Progress(Command("run", flags=("--redo", "all")), "to do", mixture), False
    yield Progress(Command("summarize"), _summary_state(run)), False


def run_progress(run: Run) -> list[Progress]:
    return [line for line, _ in _lines(run)]


def _summary_state(run: Run) -> State:
    if (tables := run.find(TABLE_FIGURES)) is None:
        return "to do"
    used, places = tables.provenance.hashes, [place for block in blocks_of(run.protocol) for place in block.records]
    measured = {name for place in places for name in place.paths_in(run.folder)}
    is_current = measured <= used.keys() and all(map(run.has, used)) and run.inputs(*used) == used
    return "done" if is_current and tables.provenance.protocol_sha256 == run.protocol_sha256 else "stale"


def protocol_flags(run: Run) -> list[object]:
    """A run that is not there yet has to be told its protocol."""
    protocol = run.bundle.folder.name if run.bundle.is_builtin else run.bundle.folder
    return [] if run.has(layout.RUN) else ["--protocol", protocol]


def next_command(run: Run) -> str:
    if not run.has(layout.RUN):
        return run.command("run", *protocol_flags(run))
    closed = None
    for line, observes in _lines(run):
        if line.state == "stale" and observes:
            return run.command(line.command, "--redo", "stale")
        if line.state == "blocked":  # what else can be done comes first
            closed = closed or run.command(line.command, "--redo", "failed")
        elif line.state != "done":
            return run.command(line.command)
    return closed or run.command("verify")
