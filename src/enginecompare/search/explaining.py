"""`ec explain`: choose the text and the way to search, search, and measure what was found on fresh text."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path

from enginecompare.base import figures
from enginecompare.base.console import note
from enginecompare.base.files import format_bytes
from enginecompare.base.text import counted
from enginecompare.base.windows import Window
from enginecompare.blocks.generated.plan import GeneratedPlan
from enginecompare.blocks.generated.sample import PromptSample
from enginecompare.blocks.precision.panel_state import PanelState
from enginecompare.blocks.records import Records
from enginecompare.engines.arms import arm_engine, engine_class
from enginecompare.prompts.prompt_set import load_tokenizer
from enginecompare.protocol.generated import GENERATED
from enginecompare.protocol.model import Pair
from enginecompare.protocol.panels import TEACHER
from enginecompare.runs import layout
from enginecompare.runs.redaction import hide_private
from enginecompare.schedule.scheduler import Scheduler
from enginecompare.search.causes import FEWEST_FRESH, Explanation, gaps_by_window, lossy_parts, search_fingerprint
from enginecompare.search.differences import Differences, gguf_of
from enginecompare.search.imitating import Imitation, Written, replies_of, window_of
from enginecompare.search.leads import Outcome, reproduction
from enginecompare.search.records import SEARCH, Contrast, GroupTrial, Search, Suspect, group_of
from enginecompare.search.splicing import scratch
from enginecompare.search.taking_apart import TakingApart
from enginecompare.search.trials import Probe, Reference, Trials, Variant

_SEARCH_TOKENS, _FRESH_TOKENS, _FEWEST_WANTED, _MOST_FRESH = 400, 2000, 5, 16
# Files that show less of the gap on another engine do not explain it.
_SHOWN_ELSEWHERE = 0.5

Probing = Callable[[Variant, Sequence[str]], list[Probe]]


def divided(lengths: Mapping[str, int], gaps: Mapping[str, float]) -> tuple[list[str], list[str]]:
    """The windows to search on, which have the largest gaps, and fresh ones, in the order in which they were drawn."""

    def enough(windows: Sequence[str], tokens: int) -> int:
        return 1 + sum(total < tokens for total in accumulate(lengths[one] for one in windows))

    worst = sorted(lengths, key=lambda window: -gaps.get(window, 0))
    searched = worst[: min(enough(worst, _SEARCH_TOKENS), max(1, len(worst) // 3))]
    rest = [window for window in lengths if window not in searched]
    return searched, rest[: min(_MOST_FRESH, max(_FEWEST_WANTED, enough(rest, _FRESH_TOKENS)))]


@dataclass
class Explainer:
    records: Records
    pair: Pair
    builds: Sequence[Path]
    deadline: float
    _shown: dict[str, tuple[Variant, Variant] | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.run, (self.baseline, self.arm) = self.records.run, self.pair
        self.name, fingerprint = SEARCH.path(self.arm, self.baseline), search_fingerprint(self.records, self.pair)
        self.search = Search(arm=self.arm, baseline=self.baseline, fingerprint=fingerprint, variants={}, trials=[])
        if (earlier := self.run.read(self.name, Search)) and earlier.fingerprint == fingerprint:
            self.search.variants, self.search.trials = earlier.variants, earlier.trials
        self._count = 0

    @cached_property
    def has_work(self) -> bool:
        return bool(lossy_parts(self.records, self.pair) or Explanation(self.records, self.search).causes)

    def _gives_rows(self, arm: str) -> bool:
        return arm_engine(self.run, arm).cannot_capture(None) is None

    @cached_property
    def _disk_bytes(self) -> int:
        """For one spliced GGUF: of the pair's files, or of any of the run's where an arm has none."""
        arms, sizes = self.run.protocol.arms, self.records.sizes
        names = self.pair if all(name in sizes for name in self.pair) else sizes
        return max((sizes[name] for name in names if engine_class(arms[name].engine).model_format == "gguf"), default=0)

    def explain(self) -> None:
        """It is saved however it ends."""
        parts = lossy_parts(self.records, self.pair)
        panel = next((part for part in parts if part in self.run.protocol.panels), None)
        if panel and not all(map(self._gives_rows, self.pair)):
            panel = None
        try:
            if panel or GENERATED in parts:
                note(f"The trials need up to {format_bytes(self._disk_bytes)} in {self.run.data}, until they end.")
                with scratch(self.run.data / layout.SEARCHES, self._disk_bytes) as folder, Scheduler(self.run) as own:
                    trials = Trials(own, "explain", self.name, self.search, 0, self.deadline, self._tell)
                    if panel:
                        self._in_panel(trials, folder, panel)
                    else:
                        self._in_replies(trials, folder)
            self.search.is_finished = True
        finally:
            with self.run.step("explain"):
                self.run.write(self.name, self.search, {})

    def reproduces(self, cause: str) -> str:
        """A command for a cause, by its text. For any other text it reproduces the whole gap."""
        good, bad = self._shown.get(cause) or (Variant.of(self.run, name) for name in self.pair)
        return reproduction(self.run, good, bad)

    def _tell(self, variant: Variant, loss: float, windows: int) -> None:
        self._count += 1
        result = "does not run" if math.isnan(loss) else f"{figures.nats(loss)} nats on {counted(windows, 'window')}"
        note(f"  Trial {self._count}, {variant.label}: {result}")

    def _plan(self, part: str, windows: Mapping[str, Window]) -> bool:
        search, gaps = self.search, gaps_by_window(self.records, part, self.pair)
        search.part = part
        search.searched, search.fresh = divided({name: len(one.tokens) for name, one in windows.items()}, gaps)
        return len(search.fresh) >= FEWEST_FRESH

    def _in_panel(self, trials: Trials, folder: Path, panel: str) -> None:
        state = PanelState(self.run, panel)
        windows, trials.vocab = {one.id: one for one in state.load_windows()}, state.plan.vocab
        sketches = {name: state.rows_path(TEACHER, name) for name in windows if state.spec.sketch}
        at_hand = {name: path for name, path in sketches.items() if path.is_file()}
        teacher = state.spec.teacher or self.baseline
        if not (len(at_hand) == len(windows) or self._gives_rows(teacher)):
            teacher, at_hand = self.baseline, {}
        shape = {"shape": state.spec.shape} if state.spec.shape else {}
        first, second = (Variant.of(self.run, name, **shape) for name in self.pair)
        differences = Differences(self.run, first, second, folder)
        if self._plan(panel, windows):
            self._take_apart(Reference(trials, Variant.of(self.run, teacher), at_hand), differences, windows)

    def _take_apart(
        self, reference: Reference, differences: Differences, windows: Mapping[str, Window], least_gap: float = 0
    ) -> bool:
        def probing(_: object, names: Sequence[str]) -> list[Probe]:
            return reference.probes([windows[name] for name in names])

        differences.require_builds(self.builds)
        note(f"Narrowing down {counted(len(differences.pieces), 'change')}")
        search = TakingApart(reference.trials, differences, probing(None, self.search.searched), self.builds)
        if not (differences.pieces and search.gap_of(differences.pieces) > least_gap):
            return False
        self.search.method = "changes"
        self._confirm(reference.trials, search.search(), probing)
        return True

    def _in_replies(self, trials: Trials, folder: Path) -> None:
        run, arms, tokenizer = self.run, self.run.protocol.arms, load_tokenizer(self.run)
        sample = PromptSample.on_disk(GeneratedPlan(run))
        trials.vocab, teacher = run.protocol.vocab or tokenizer.size, Variant.of(run, sample.plan.panel.teacher)
        replies: dict[str, dict[str, Written]] = {name: replies_of(run, sample, name) for name in self.pair[::-1]}
        replies = {name: own for name, own in replies.items() if own or name == self.arm}
        shared = {name: one for name, one in replies[self.arm].items() if all(name in own for own in replies.values())}
        # Regret is far noisier than log-probs, so a few replies without those must not force it on the rest.
        with_tops = {name: one for name, one in shared.items() if all(own[name].tops for own in replies.values())}
        shared = with_tops if 2 * len(with_tops) > len(shared) else shared
        replies = {arm: {name: own[name] for name in shared} for arm, own in replies.items()}
        windows = {name: window_of(name, one.prompt, one.tokens) for name, one in shared.items()}
        if not self._plan(GENERATED, windows):
            return
        files = {str(arms[name].model): name for name in run.protocol.used_arms[::-1] if gguf_of(run, arms[name])}
        on_its_engine = {
            name: replace(teacher, label=name, arm=teacher.arm.model_copy(update={"model": arms[name].model}))
            for name in self.pair
            if arms[name].model in files and teacher.arm.model in files
        }
        if len(on_its_engine) == 2 and self._gives_rows(teacher.label):
            gaps = gaps_by_window(self.records, GENERATED, self.pair)
            least = _SHOWN_ELSEWHERE * sum(gaps.get(one, 0) for one in self.search.searched) / len(self.search.searched)
            as_they_are = all(map(self._gives_rows, self.pair))
            first, second = (Variant.of(run, name) if as_they_are else on_its_engine[name] for name in self.pair)
            differences = Differences(run, first, second, folder)
            if self._take_apart(Reference(trials, teacher), differences, windows, least):
                return
        note(f"Giving the model one fault after another, to see with which it writes as {self.arm} does")
        start, files = on_its_engine.get(self.arm, teacher), {} if self.arm in on_its_engine else files
        imitation = Imitation(trials, tokenizer, start, replies, self.search.searched, folder, files)
        self.search.method = "imitation"
        self._confirm(trials, imitation.search(), imitation.probes)

    def _confirm(self, trials: Trials, outcome: Outcome, probing: Probing) -> None:
        run, search = self.run, self.search

        def contrast(worse: Variant, better: Variant) -> Contrast:
            return Contrast(worse=worse.key(run), better=better.key(run))

        search.gap = contrast(outcome.worse, outcome.better)
        search.groups = [
            GroupTrial(**dict(group_of(names)), **dict(contrast(variant, outcome.better)))
            for names, variant in outcome.groups.items()
        ]
        suspects = []
        for lead in outcome.leads:
            text, remedy, names = hide_private(lead.text), hide_private(lead.remedy), [*map(hide_private, lead.names)]
            both = dict(contrast(lead.worse, lead.better))
            suspects.append(Suspect(**both, kind=lead.kind, names=names, text=text, remedy=remedy))
            self._shown[text] = lead.shown
        search.suspects = suspects
        if suspects:
            note(f"Confirming on {counted(len(search.fresh), 'window')} that the search has not seen")
            of_leads = (one for lead in outcome.leads for one in (lead.better, lead.worse))
            for variant in (outcome.better, outcome.worse, *of_leads):
                trials.loss(variant, probing(variant, search.fresh), must_run=True)
