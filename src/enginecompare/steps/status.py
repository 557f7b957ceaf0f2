"""`ec status`: what is done, what is stale, and what comes next. It takes no lock and writes nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from enginecompare.base.text import ec_command
from enginecompare.precision.scored_panel import TEACHER
from enginecompare.runs import layout
from enginecompare.runs.artifacts import inputs_of
from enginecompare.runs.run import Run
from enginecompare.sources.fetching import is_fetched
from enginecompare.steps.arms import able_arms
from enginecompare.steps.block_l import BlockLStep
from enginecompare.steps.block_t import BlockTStep
from enginecompare.steps.build_prompts import prompts_state
from enginecompare.steps.cache_probe import CacheProbeStep
from enginecompare.steps.panel_state import PanelState
from enginecompare.steps.score import scores_state
from enginecompare.steps.targets import Target

DONE, STALE, TO_DO, INCOMPLETE = "done", "stale", "to do", "incomplete"


@dataclass(frozen=True)
class Item:
    command: str
    """Without `ec` and `--run`."""
    state: str
    detail: str = ""


def _counted(command: str, total: int, missing: int, stale: Sequence[object], what: str) -> Item:
    state = STALE if stale else DONE if not missing else TO_DO if missing >= total else INCOMPLETE
    return Item(command, state, f"{max(0, total - missing)} of {total} {what}" + f", {len(stale)} stale" * bool(stale))


def run_items(run: Run) -> Iterator[Item]:
    sources = run.protocol.used_sources
    missing = [key for key in sources if not is_fetched(run, key)]
    yield _counted(
        "fetch", len(sources), len(missing), [key for key in missing if run.has(layout.source(key))], "sources"
    )
    yield Item("build-prompts", prompts := prompts_state(run))
    if prompts != DONE:
        yield Item("run", TO_DO, "the other steps wait for the prompts")
        return

    def waiting(arm: str) -> bool:
        return bool(set(run.protocol.arms[arm].sources) & set(missing))

    for state in (PanelState(run, name) for name in run.protocol.panels):
        for label, arm in state.arm_of.items():
            number = 1 if label == TEACHER else state.spec.labels(arm).index(label) + 1
            command = f"capture {arm} --panel {state.name}" + f" --pass {number}" * (state.spec.passes.get(arm, 1) > 1)
            windows = state.window_ids(label)
            absent, stale = (
                (windows, [])
                if waiting(arm)
                else ([w for w in windows if not state.entry(label, w)], state.stale(label))
            )
            yield _counted(command, len(windows), len(absent), stale, "windows")
        yield Item(
            f"score --panel {state.name}", TO_DO if any(map(waiting, state.arm_of.values())) else scores_state(state)
        )
    for command, arm in serving_order(run):
        yield Item(command, TO_DO) if waiting(arm) else _serving_item(run, command, arm)
    yield Item("summarize", _summary_state(run))


def serving_order(run: Run) -> list[tuple[str, str]]:
    """The commands of Blocks T and L, each with its arm: every arm's grid, then drift, probes and long output."""
    block_t, block_l, order = run.protocol.block_t, run.protocol.block_l, []
    if block_t:
        arms = able_arms(run, "t", block_t.arms)
        order += [(f"block-t {arm}", arm) for arm in arms]
        order += [
            (f"block-t {arm} --drift", arm) for arm in arms if block_t.drift and arm in (block_t.drift.arms or arms)
        ]
        order += [
            (f"block-t {arm} --cache-probe", arm)
            for arm in arms
            if block_t.cache_probe and arm in block_t.cache_probe.arms
        ]
    return order + [(f"block-l {arm}", arm) for arm in (able_arms(run, "l", block_l.arms) if block_l else [])]


def serving_step(run: Run, command: str, target: Target) -> BlockTStep | BlockLStep | CacheProbeStep:
    if command.startswith("block-l"):
        return BlockLStep(run, target)
    if command.endswith("--cache-probe"):
        return CacheProbeStep(run, target)
    return BlockTStep(run, target, phase="drift" if command.endswith("--drift") else "main")


def _serving_item(run: Run, command: str, arm: str) -> Item:
    step = serving_step(run, command, Target(label=arm))
    if isinstance(step, CacheProbeStep):
        return Item(command, step.state())
    if isinstance(step, BlockTStep):
        missing = [batch for batch in step.remaining() if batch.kind != "warmup"]
        return _counted(
            command, sum(batch.kind != "warmup" for batch in step.batches), len(missing), step.stale(), "batches"
        )
    total, missing_count = (
        sum(len(count(name)) for name in step.stages) for count in (step.planned.__getitem__, step.remaining)
    )
    item = _counted(command, total, missing_count, step.stale(), "replies")
    gate = step.closed_gate()
    return Item(command, "blocked", f"{item.detail}; {gate}") if gate and missing_count else item


def _summary_state(run: Run) -> str:
    tables = run.read(layout.TABLE_FIGURES, "tables")
    if tables is None:
        return TO_DO
    used = inputs_of(tables)
    measured = {
        path.relative_to(run.folder).as_posix()
        for pattern in ("t/**/*-*.json", "l/*-*.json", "q/*/*.scores.json")
        for path in run.folder.glob(pattern)
    }
    current = measured <= used.keys() and all(map(run.has, used)) and run.inputs(*used) == used
    return DONE if current and tables["provenance"]["protocol_sha256"] == run.protocol_sha256 else STALE


def next_command(run: Run) -> str:
    if not run.has(layout.RUN):
        protocol = run.bundle.folder.name if run.bundle.is_builtin else run.bundle.folder
        return ec_command("run", "--protocol", protocol, "--run", run.folder)
    for item in run_items(run):
        if item.state in (STALE, TO_DO, INCOMPLETE):
            redo = " --redo stale" * (item.state == STALE and item.command.startswith(("capture", "block")))
            return run.command(item.command + redo)
    return ec_command("verify", run.folder)
