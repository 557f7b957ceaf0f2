"""A run's raw records, read once. Summaries, findings and pages are pure functions of them."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from enginecompare.base.errors import InputError
from enginecompare.base.files import inside
from enginecompare.base.jsonio import Json
from enginecompare.base.version import FIRST_ANALYSIS
from enginecompare.blocks.block import Block
from enginecompare.blocks.prompt_state import has_current_prompts
from enginecompare.blocks.results import Results
from enginecompare.blocks.tally import Gap, Tally, mixed_builds, unmeasured
from enginecompare.client.receipt import Receipt
from enginecompare.display.page import Plot
from enginecompare.display.table import NOT_DECLARED, Cell
from enginecompare.engines.arms import UNABLE
from enginecompare.engines.launch_record import LAUNCH, LaunchRecord
from enginecompare.engines.unstarted import UNSTARTED
from enginecompare.prompts.index import PROMPTS_MANIFEST
from enginecompare.protocol.model import Pair, with_default_pairs
from enginecompare.protocol.sources import DerivedSource, LocalSource
from enginecompare.runs.artifacts import Artifact, ArtifactT, Deviation, Place
from enginecompare.runs.journal import with_journal
from enginecompare.runs.run import Run
from enginecompare.runs.settings import SETTINGS_FILE
from enginecompare.sources.places import source_path
from enginecompare.sources.record import SOURCE, SourceRecord
from enginecompare.stats.difference import Difference
from enginecompare.stats.measure import Measure, Question, Side
from enginecompare.stats.verdicts import Verdict, judge

if TYPE_CHECKING:
    from enginecompare.display.canvas import Look


class Records:
    def __init__(self, run: Run, blocks: Sequence[Block], analysis: int) -> None:
        self.run, self.folder, self.protocol = run, run.folder, run.protocol
        self.analysis = analysis
        """The version of the analysis to apply: the latest, unless an earlier summary is being verified."""
        self.files: dict[str, Artifact] = {}
        """Every record that was read, by its path in the run."""
        inabilities = self.find(UNABLE)
        self.unable = inabilities.unable if inabilities else {}
        self._unstarted = self.find(UNSTARTED)
        self.find(PROMPTS_MANIFEST)
        self.has_plan = has_current_prompts(run, blocks)
        """Without the prompts, the items that a run should hold are not known."""
        self.sources = self.by_name(SOURCE, lambda source: source.key)
        self.launches = self.by_path(LAUNCH)
        self.results = [block.read(self) for block in blocks]
        self.measures = {measure.name: measure for results in self.results for measure in results.measures()}

    def find(self, place: Place[ArtifactT], *names: str) -> ArtifactT | None:
        name = place.path(*names)
        return self._read(name, place.kind) if inside(self.folder, name).is_file() else None

    def _read(self, name: str, kind: type[ArtifactT]) -> ArtifactT:
        path = inside(self.folder, name)
        self.files[name] = record = with_journal(kind.read(path), path)
        return record

    def by_path(self, place: Place[ArtifactT], *leading: str) -> dict[str, ArtifactT]:
        return {name: self._read(name, place.kind) for name in place.paths_in(self.folder, *leading)}

    def by_name(
        self, place: Place[ArtifactT], name_of: Callable[[ArtifactT], str], *leading: str
    ) -> dict[str, ArtifactT]:
        named: dict[str, ArtifactT] = {}
        owners = {place.path(*leading, arm): arm for arm in self.protocol.arms}
        for path, record in self.by_path(place, *leading).items():
            if named.setdefault(name_of(record), record) is not record:
                raise InputError(
                    f"{self.folder / path} is a second record of {name_of(record)}. Move one out of the run."
                )
            if (owner := owners.get(path)) and owner != name_of(record) and name_of(record) in self.protocol.arms:
                raise InputError(f"{self.folder / path} should be of {owner}, and is of {name_of(record)}. Restore it.")
        return named

    @property
    def is_revised(self) -> bool:
        """False only while a summary of release 1.0.0 is computed again, under that release's rules and words."""
        return self.analysis > FIRST_ANALYSIS

    @cached_property
    def tallies(self) -> list[Tally]:
        if self.has_plan:
            return [tally for results in self.results for tally in results.tallies()]
        obstacle = "the prompts are not built as the protocol now has them"
        return [
            unmeasured(name, arm, f"{self.protocol.title_of(name)} of {arm}", obstacle)
            for name in self.protocol.parts
            for arm in self.able_arms(name)
        ]

    @cached_property
    def gaps(self) -> list[Gap]:
        """Every way in which the records are not those that the protocol asks for."""
        gaps = [Gap(tally.arm, tally.in_words(), tally) for tally in self.tallies if not tally.is_whole]
        return gaps + [Gap(arm, text) for arm, text in mixed_builds(self.tallies)]

    @property
    def unstarted(self) -> dict[str, str]:
        """Why each arm would not start, unless it has been measured since."""
        if not self._unstarted:
            return {}
        lacking = {tally.arm for tally in self.tallies if tally.missing}
        return {arm: why for arm, why in self._unstarted.arms.items() if arm in lacking}

    def hindrance(self, part: str, arm: str) -> str | None:
        """Why an arm's results in a panel or block cannot go into a verdict, if they cannot."""
        if (absence := self.absence(part, arm)) or not self.is_revised:
            return absence
        repeats = [name for name, other in self.protocol.arms.items() if other.relaunch_of == arm]
        own = (tally for tally in self.tallies if tally.part == part and tally.arm in (arm, *repeats))
        gap = next((tally.in_words() for tally in own if not tally.can_stand), None)
        return gap or self.results_of(part).objection(part, arm)

    def launches_of(self, arm: str) -> dict[str, LaunchRecord]:
        """Those that made its records, or any if there are none. Others are of engines that have been replaced."""
        own = {name: launch for name, launch in self.launches.items() if launch.arm == arm}
        used = {name for file in self.files.values() for name in file.provenance.hashes if name in own}
        return {name: own[name] for name in own if name in used} if used and self.is_revised else own

    @property
    def deviations(self) -> dict[str, list[Deviation]]:
        return {name: file.provenance.deviations for name, file in self.files.items() if file.provenance.deviations}

    @cached_property
    def labels(self) -> list[str]:
        """The protocol's arms, then whatever else was measured."""
        others = [label for results in self.results for label in results.labels()]
        return list(dict.fromkeys([*self.protocol.used_arms, *others]))

    def results_of(self, part: str) -> Results:
        return next(results for results in self.results if part in results.parts)

    def able_arms(self, part: str) -> list[str]:
        return [arm for arm in self.protocol.parts[part].arms if arm not in self.unable.get(part, {})]

    def pairs(self, part: str, labels: Sequence[str]) -> list[Pair]:
        return with_default_pairs(labels, self.protocol.declared_pairs(part, labels))

    def engine_facts(self, arm: str) -> list[Json]:
        return [facts for results in self.results for facts in results.engine_facts(arm)]

    def build_facts(self, arm: str) -> list[Json]:
        """All that its engine has said of itself, in captures and in launches."""
        return [*self.engine_facts(arm), *(launch.observed for launch in self.launches_of(arm).values())]

    def origin_of(self, key: str) -> SourceRecord | None:
        """The source that a checkpoint was made from in the end, which may be itself."""
        declared = self.protocol.sources
        while key in declared and "of" in declared[key].origins:
            key = declared[key].origins["of"]
        return self.sources.get(key)

    def served_models(self, label: str) -> str:
        """As requests named each, and as its replies did where that differs."""
        names: dict[str, None] = {}
        for file in self.files.values():
            if isinstance(file, Receipt) and file.label == label and file.model:
                answers = sorted({one.served_model or file.model for one in file.requests} - {file.model})
                names[f"{file.model} (answers as {', '.join(answers)})" if answers else file.model] = None
        scored = (str(facts["model"]) for facts in self.engine_facts(label) if facts.get("model"))
        return ", ".join(names or dict.fromkeys(scored))

    def absence(self, part: str, arm: str) -> str | None:
        """Why an arm has nothing in a panel or block, if it has nothing."""
        if self.results_of(part).has(part, arm):
            return None
        reason = self.unable.get(part, {}).get(arm)
        if reason:
            return f"{arm} cannot be measured so ({reason})"
        return f"{arm} would not start" if arm in self.unstarted else f"{arm} has not been measured"

    def remark_on_absent(self, part: str, arm: str) -> str:
        """What stands in a table in place of an arm's missing results."""
        reason = self.unable.get(part, {}).get(arm)
        return f"cannot: {reason}" if reason else "would not start" if arm in self.unstarted else "not measured"

    def headline_of_absent(self, part: str, arm: str) -> Cell:
        if arm not in self.protocol.parts[part].arms:
            return NOT_DECLARED
        return Cell("missing" if arm in self.able_arms(part) else "cannot")

    def side(self, measure: Measure, arm: str) -> Side[Results]:
        return Side(self.results_of(measure.part), arm)

    def difference(self, measure: Measure, pair: Pair, question: Question) -> Difference | None:
        if any(self.hindrance(measure.part, arm) for arm in pair):
            return None
        return measure.compare(self.side(measure, pair[0]), self.side(measure, pair[1]), question)

    def verdict(self, measure: Measure, pair: Pair, question: Question) -> Verdict:
        absence = " and ".join(filter(None, (self.hindrance(measure.part, arm) for arm in dict.fromkeys(pair))))
        return judge(pair, measure, self.difference(measure, pair, question), absence, is_revised=self.is_revised)

    @cached_property
    def verdicts(self) -> list[Verdict]:
        """One for each measure of each declared comparison."""
        return [
            self.verdict(self.measures[name], comparison.pair, Question(comparison.unit))
            for comparison in self.protocol.questions
            for name in comparison.measures
        ]

    def look(self, label: str) -> "Look":
        """Colour and marker. A later pass looks like its arm."""
        from enginecompare.display.canvas import look_number

        arms = (arm for part in self.protocol.parts.values() for arm in part.arms if label in part.labels(arm))
        arm = next(arms, label)
        return look_number(self.labels.index(arm) if arm in self.labels else len(self.labels))

    def difference_plots(self, part: str) -> Iterator[Plot]:
        from enginecompare.display.difference_plots import difference_plot

        for name in dict.fromkeys(verdict.measure for verdict in self.verdicts):
            if (measure := self.measures[name]).part == part:
                yield from difference_plot(self.look, measure, [one for one in self.verdicts if one.measure == name])

    def require_own_place(self, run: Run, key: str) -> None:
        """A source's path in the run's copy of the protocol is a stranger's, and is not followed."""
        is_copy = run.bundle.folder.resolve().is_relative_to(run.folder.resolve())
        is_placed = isinstance(run.protocol.sources[key], LocalSource | DerivedSource)
        if is_placed and is_copy and key not in run.settings.paths:
            raise InputError(f"Say where the source {key} is, under [paths] in {SETTINGS_FILE}.")
        for name in self.sources[key].files if key in self.sources else ():
            inside(source_path(run, key), name)
