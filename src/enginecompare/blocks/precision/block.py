"""Block Q, as the rest of ec meets it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import numpy as np

from enginecompare.base.errors import EcError
from enginecompare.base.files import format_bytes, free_bytes
from enginecompare.base.known_answer import KnownAnswer
from enginecompare.base.windows import Window
from enginecompare.blocks.block import Block, Outline, Results, Unable
from enginecompare.blocks.precision.capture import capture_step, reuse
from enginecompare.blocks.precision.capture_plan import (
    CaptureSize,
    Pass,
    announce,
    capture_order,
    reason_not_captured,
    turns,
)
from enginecompare.blocks.precision.drafting import PanelDrafter
from enginecompare.blocks.precision.measures import protocol_measures
from enginecompare.blocks.precision.panel_state import PanelState, panel_states
from enginecompare.blocks.precision.records import (
    CAPTURE,
    PAIR_SCORE,
    PANEL_PLAN,
    REFERENCE_PAIR,
    REFERENCE_SCORE,
    SCORES_FILE,
    SCORES_INDEX,
    TAILS,
    TEACHER_PAIR,
    TEACHER_SCORE,
    VALIDATION,
    WINDOW_SUMS,
)
from enginecompare.blocks.precision.results import PrecisionResults
from enginecompare.blocks.precision.sampling import SampleStep
from enginecompare.blocks.precision.score import ScoreStep
from enginecompare.blocks.precision.sketch import reduced
from enginecompare.blocks.precision.sketch_cache import cache_folder
from enginecompare.blocks.precision.verifying import require_small_panels
from enginecompare.blocks.precision.windows import build_panel
from enginecompare.blocks.records import Records
from enginecompare.compare.measure import Measure
from enginecompare.display.page import Facts, listed, sentences
from enginecompare.engines.adapter import Engine, HostNeed
from enginecompare.inspection.inspection import Inspection
from enginecompare.prompts.prompt_set import PromptBuild
from enginecompare.protocol.model import Protocol
from enginecompare.protocol.panels import Panel
from enginecompare.runs.redo import Redo
from enginecompare.runs.run import Command, Run
from enginecompare.schedule.step import RunOptions, Step

_WINDOW_KEYS = (
    "kind", "source", "folder", "documents", "lengths", "windows", "scored_rows", "bos", "tokens_sha256", "file_sha256",
    "cut", "seed", "windows_from",
)  # fmt: skip


class Precision(Block):
    name = "q"
    title = "Precision"
    records = (CAPTURE, SCORES_INDEX)
    derived = (
        PANEL_PLAN,
        WINDOW_SUMS,
        TEACHER_SCORE,
        TEACHER_PAIR,
        REFERENCE_SCORE,
        REFERENCE_PAIR,
        VALIDATION,
        PAIR_SCORE,
        TAILS,
    )
    bulk_data = {"rows": "`ec verify --deep` cannot score rows again, and a new arm needs the teacher captured again"}
    drafter = PanelDrafter()

    def parts(self, protocol: Protocol) -> list[str]:
        return list(protocol.panels)

    def measures(self, protocol: Protocol) -> list[Measure]:
        return protocol_measures(protocol)

    def cannot(self, run: Run, part: str, engine: Engine) -> str | None:
        return reason_not_captured(run, part, engine)

    def host_needs(self, run: Run, has_prompts: bool) -> Iterator[HostNeed]:
        free = free_bytes(run.data)
        if not has_prompts:
            yield HostNeed(
                f"disk for rows: {format_bytes(free)} is free; the need is known after `ec build-prompts`", True, ""
            )
            return
        passes = _passes(run, panel_states(run), Redo.STALE)
        kept, discarding = (CaptureSize.of(run, passes, discard).peak_bytes for discard in (False, True))
        what = f"{format_bytes(kept)} for rows, or {format_bytes(discarding)} with --discard-rows"
        remedy = f"{format_bytes(free)} is free. Free more, or point EC_DATA_DIR at another disk."
        yield HostNeed(what, discarding < free, remedy)

    def prompt_settings(self, protocol: Protocol) -> object:
        return {name: panel.declared(*_WINDOW_KEYS) for name, panel in protocol.panels.items()}

    def build_prompts(self, build: PromptBuild) -> None:
        for name, panel in build.protocol.panels.items():
            if not ((panel.source or panel.windows_from) and build.is_trial):
                build_panel(build, name, panel)

    def outline(self, run: Run, unable: Unable) -> Outline:
        panels, commands, captures = run.protocol.panels, [], []
        passes = [(name, arm, arm == panel.teacher) for name, panel in panels.items() for arm in panel.measured_arms]
        turn = turns(run, {arm for name, arm, _ in passes if arm not in unable[name]})
        for name, arm, _ in sorted(passes, key=lambda one: turn(*one)):
            reason = unable[name].get(arm)
            commands.append(Command("capture", arm, panel=name, remark=f"cannot: {reason}" if reason else ""))
            captures.append({"panel": name, "arm": arm, "passes": len(panels[name].labels(arm)), "cannot": reason})
        return Outline([*commands, Command("score")] if commands else [], {"captures": captures})

    def files(self, run: Run) -> list[str]:
        return [path.relative_to(run.folder).as_posix() for path in (run.folder / "q").rglob("*") if path.is_file()]

    def caches(self, run: Run) -> dict[str, tuple[list[Path], str]]:
        sketched = [name for name, panel in run.protocol.panels.items() if panel.sketch]
        folders = []
        for name in sketched:
            with suppress(EcError):  # the machine that tidies up may lack an engine
                folders.append(cache_folder(PanelState(run, name)))
        return {"sketches": (list(filter(None, folders)), "the next study of this teacher has to run it again")}

    def load_ahead(self, protocol: Protocol) -> None:
        if any(panel.sketch for panel in protocol.panels.values()):
            reduced(Window("trial", np.arange(2), np.arange(1)), [np.eye(1, 2, dtype=np.float32)], 2)
            import_module(f"{__package__}.plots")

    def prepare(self, run: Run, options: RunOptions) -> None:
        states = panel_states(run)
        if options.earlier and options.redo is not Redo.ALL:
            with run.step("capture"):
                for state in states:
                    reuse(state, options.earlier, only_teacher=options.only_teacher)
        for state in states:
            state.take_over_scores(run)
        announce(run, _passes(run, states, options.redo), options.discard_rows)

    def steps(self, run: Run, options: RunOptions) -> list[Step]:
        """A panel is scored as soon as its last pass is captured."""
        states, steps = panel_states(run), list[Step]()
        together = [state for state in states if state.spec.sketch or len(state.looks) > 1]
        for state in together:
            steps += [SampleStep(state, options), ScoreStep(state, options.jobs)]
        groups = capture_order(run, [state for state in states if state not in together])
        last_group = {state: index for index, group in enumerate(groups) for state, _ in group}
        for index, group in enumerate(groups):
            steps.append(capture_step(group, options, scores_too=True))
            steps += [ScoreStep(state, options.jobs) for state in states if last_group.get(state) == index]
        return steps

    def read(self, records: Records) -> Results:
        return PrecisionResults(self, records)

    def method(self, protocol: Protocol) -> dict[str, Facts]:
        return {"Precision panels": [(name, _in_words(panel)) for name, panel in protocol.panels.items()]}

    def require_small(self, inspection: Inspection) -> None:
        require_small_panels(inspection)

    def is_derived(self, name: str) -> bool:
        """A validation is too, but only from records that stay in the data folder."""
        return name.startswith("q/") and not name.startswith("q/captures/") and not name.endswith(".validation.json")

    def is_binary(self, name: str) -> bool:
        return bool(SCORES_FILE.fullmatch(name))

    def known_answers(self) -> dict[str, Iterable[KnownAnswer]]:
        from enginecompare.blocks.precision.known_answers import CHECKS

        return {"scorers": CHECKS}


def _passes(run: Run, states: Sequence[PanelState], redo: Redo) -> list[Pass]:
    return [Pass.of(state, label, redo) for group in capture_order(run, states) for state, label in group]


def _in_words(panel: Panel) -> str:
    origin = panel.teacher or f"the published rows in {panel.source}"
    against = {"teacher": f"the full rows of {origin}", "reference": f"a top-k reference from {origin}"}
    arms = (f"{arm} ({panel.passes[arm]} passes)" if panel.passes.get(arm, 1) > 1 else arm for arm in panel.arms)
    lengths = " and ".join(f"{length:,}" for length in panel.lengths)
    return sentences(
        panel.about,
        f"Scores {listed(arms)} against {against.get(panel.kind, 'each other')}",
        f"Windows of {lengths} tokens from {listed(panel.documents)}" if panel.documents else "",
        "They are drawn at random from all of the text" if panel.cut == "random" else "",
        "The teacher's rows are kept as sketches" if panel.sketch else "",
        "Windows and rows are those of llama-perplexity" if panel.cut == "llama-perplexity" else "",
        f"Only the last {panel.scored_rows} rows of a window are scored" if panel.scored_rows else "",
        f"The engine gives its top {panel.engine_top_k} log-probs" if panel.engine_top_k else "",
        "An arm is the mean of its launches' first passes" if panel.mean_of == "launches" else "",
    )
