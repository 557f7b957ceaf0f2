"""A run's raw records, read once. Summaries, findings and pages are pure functions of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from enginecompare.base.errors import InputError
from enginecompare.base.files import inside
from enginecompare.base.hashing import fingerprint
from enginecompare.base.jsonio import Json
from enginecompare.base.text import by_arm, capitalised, listing
from enginecompare.blocks.block import Block, Results
from enginecompare.blocks.proof import Proof
from enginecompare.blocks.run_findings import run_findings
from enginecompare.changes.record import CHANGES, CheckpointChanges, origin_key
from enginecompare.client.receipt import Receipt
from enginecompare.compare.decision import LOSSES, PASSES, Decision, decide, outcome_of
from enginecompare.compare.finding import Finding, NotRun
from enginecompare.compare.intervals import LEVEL
from enginecompare.compare.ladder import Ladder
from enginecompare.compare.measure import Measure, Question, Side
from enginecompare.compare.pick import conclusion
from enginecompare.display.page import Plot, sentences
from enginecompare.display.table import NOT_DECLARED, Cell
from enginecompare.engines.arms import UNABLE, has_right_teacher
from enginecompare.engines.failures import FAILED_ARMS, ArmFailure
from enginecompare.engines.identity import LAUNCH, LaunchRecord
from enginecompare.engines.placement import Placement
from enginecompare.prompts.index import PROMPTS_MANIFEST
from enginecompare.protocol.model import Pair, with_default_pairs
from enginecompare.protocol.sources import DerivedSource, LocalSource
from enginecompare.runs.amended import AMENDED
from enginecompare.runs.artifacts import Artifact, ArtifactT, Deviation, RecordPath, with_journal
from enginecompare.runs.run import Run
from enginecompare.runs.settings import SETTINGS_FILE
from enginecompare.schedule.coverage import Coverage, Shortfall, mixed_builds, unmeasured
from enginecompare.sources.places import source_path
from enginecompare.sources.record import SOURCE, SourceRecord

if TYPE_CHECKING:
    from enginecompare.display.canvas import Look


def prompts_fingerprint(run: Run, blocks: Iterable[Block]) -> str:
    protocol = run.protocol
    material = {
        name: value
        for name, value in run.bundle.hashes.items()
        if name.rpartition("/")[2].lower() not in ("protocol.toml", "protocol.md")
    }
    return fingerprint(
        protocol.declared("tokenizer", "vocab", "pools", "documents", "tasks", "prompts"),
        protocol.sampling.thinking,
        # Stored fingerprints have a place for Q, T and L. Any other block counts only where it is declared.
        *(block.prompt_settings(protocol) for block in blocks if block.name == block.letter or block.parts(protocol)),
        run.inputs(*filter(run.has, map(SOURCE.path, protocol.prompt_sources))),
        material,
    )


def has_current_prompts(run: Run, blocks: Iterable[Block]) -> bool:
    manifest = run.find(PROMPTS_MANIFEST)
    return manifest is not None and manifest.fingerprint == prompts_fingerprint(run, blocks)


class Records:
    def __init__(self, run: Run, blocks: Sequence[Block]) -> None:
        self.run, self.folder, self.protocol = run, run.folder, run.protocol
        self.files: dict[str, Artifact] = {}
        """Every record that was read, by its path in the run."""
        inabilities = self.find(UNABLE)
        self.unable = inabilities.unable if inabilities else {}
        self._failed = self.find(FAILED_ARMS)
        self.amended = self.find(AMENDED)
        self.find(PROMPTS_MANIFEST)
        self.has_plan = has_current_prompts(run, blocks)
        """Without the prompts, the items that a run should hold are not known."""
        self.sources = self.by_name(SOURCE, lambda source: source.key)
        self.checkpoints = self.find(CHANGES) or CheckpointChanges(traits={}, compared=[])
        self.launches = self.by_path(LAUNCH)
        self.results = [block.read(self) for block in blocks]
        self.measures = {
            measure.name: replace(
                measure if has_right_teacher(run, measure.part) else measure.as_distance(), topic=results.topic
            )
            for results in self.results
            for measure in results.block.measures(self.protocol)
        }
        self._proofs: dict[Pair, Proof] = {}
        self._decided: dict[tuple[str, Pair], Decision] = {}

    def find(self, place: RecordPath[ArtifactT], *names: str) -> ArtifactT | None:
        name = place.path(*names)
        return self._read(name, place.kind) if inside(self.folder, name).is_file() else None

    def _read(self, name: str, kind: type[ArtifactT]) -> ArtifactT:
        path = inside(self.folder, name)
        self.files[name] = record = with_journal(kind.read(path), path)
        return record

    def by_path(self, place: RecordPath[ArtifactT], *leading: str) -> dict[str, ArtifactT]:
        return {name: self._read(name, place.kind) for name in place.paths_in(self.folder, *leading)}

    def by_name(
        self, place: RecordPath[ArtifactT], name_of: Callable[[ArtifactT], str], *leading: str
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

    @cached_property
    def coverages(self) -> list[Coverage]:
        if self.has_plan:
            return [coverage for results in self.results for coverage in results.coverages()]
        obstacle = "the prompts are not built as the protocol now has them"
        return [
            unmeasured(name, arm, f"{self.protocol.title_of(name)} of {arm}", obstacle)
            for name in self.protocol.parts
            for arm in self.able_arms(name)
        ]

    @cached_property
    def gaps(self) -> list[Shortfall]:
        """Every way in which the records are not those that the protocol asks for."""
        gaps = [
            Shortfall(coverage.arm, coverage.in_words(), coverage)
            for coverage in self.coverages
            if not coverage.is_whole
        ]
        return gaps + [Shortfall(arm, text) for arm, text in mixed_builds(self.coverages)]

    @cached_property
    def failed_arms(self) -> dict[str, ArmFailure]:
        """Those that failed in the last `ec run`, unless they have been measured since."""
        lacking = {coverage.arm for coverage in self.coverages if coverage.missing}
        return {arm: one for arm, one in self._failed.failures.items() if arm in lacking} if self._failed else {}

    @property
    def sizes(self) -> dict[str, int]:
        """Of each arm's weights, where that is known."""
        checkpoints = {name: self.sources.get(arm.model or "") for name, arm in self.protocol.arms.items()}
        return {
            name: size for name, source in checkpoints.items() if source and (size := source.facts.checkpoint_bytes)
        }

    def hindrance(self, part: str, arm: str) -> str | None:
        """Why an arm's results in a panel or block cannot go into a verdict, if they cannot."""
        if absence := self.absence(part, arm):
            return absence
        repeats = [name for name, other in self.protocol.arms.items() if other.relaunch_of == arm]
        own = (coverage for coverage in self.coverages if coverage.part == part and coverage.arm in (arm, *repeats))
        return next((coverage.in_words() for coverage in own if not coverage.can_stand), None)

    def launches_of(self, arm: str) -> dict[str, LaunchRecord]:
        """Those that made its records, or any if there are none. Others are of engines that have been replaced."""
        own = {name: launch for name, launch in self.launches.items() if launch.arm == arm}
        used = {name for file in self.files.values() for name in file.provenance.hashes if name in own}
        return {name: own[name] for name in own if name in used} if used else own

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

    def placements(self, arm: str) -> list[Placement]:
        return list(filter(None, map(Placement.stated_in, self.build_facts(arm))))

    def devices(self, arms: Sequence[str]) -> str:
        """Where they computed, in words, if any did on a GPU."""
        told = {arm: places[0] for arm in arms if (places := self.placements(arm))}
        if not any(one.devices for one in told.values()):
            return ""
        return "; ".join(by_arm(arms, lambda arm: told[arm].in_words() if arm in told else ""))

    def changes_in_words(self) -> str:
        """Of a ladder's files, only what differs beyond their types."""
        by_pair = {
            proof.pair: proof.in_words()
            for proof in self.proofs
            if any(one.kind != "types" for one in proof.changes) or (proof.changes and not self.ranked)
        }
        gravest = sorted(by_pair, key=lambda pair: all(one.kind == "types" for one in self.proof(pair).changes))
        alike: dict[str, list[str]] = {}
        for pair in gravest:
            alike.setdefault(by_pair[pair], []).append(pair[1])
        return sentences(*(f"In {listing(dict.fromkeys(arms), 3)}, {text}" for text, arms in alike.items()))

    def reach_in_words(self) -> str:
        passed = dict.fromkeys(
            one.pair for one in self.decisions if one.outcome in PASSES and one.measure.topic == "precision"
        )
        reach = {second: self.proof((first, second)).reach() for first, second in passed if first != second}
        return capitalised(". ".join(by_arm(list(reach), reach.__getitem__)))

    def has_fetched_build(self, arm: str) -> bool:
        """Whether ec chose the arm's build, and not its user."""
        source = self.sources.get(self.protocol.arms[arm].build or "")
        return bool(source and source.facts.build)

    def told(self, arm: str) -> dict[str, str]:
        """What its engine has said of itself and of where it ran."""
        identities = [coverage.identity for coverage in self.coverages if coverage.arm == arm and coverage.identity]
        told: dict[str, object] = {"placement": " or ".join(one.in_words() for one in self.placements(arm))}
        for one in identities:
            told |= one.model_dump(include={"version", "build", "answers_as", "system_fingerprint"}) | one.says
        return {name.replace("_", " "): str(value) for name, value in told.items() if value}

    def origin_of(self, key: str) -> SourceRecord | None:
        return self.sources.get(origin_key(self.protocol, key) or "")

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
        if part in self.protocol.parts and self.results_of(part).has(part, arm):
            return None
        reason = self.unable.get(part, {}).get(arm)
        if reason:
            return f"{arm} cannot be measured so ({reason})"
        return failure.in_words(arm) if (failure := self.failed_arms.get(arm)) else f"{arm} has not been measured"

    def remark_on_absent(self, part: str, arm: str) -> str:
        """What stands in a table in place of an arm's missing results."""
        state, reason = self.state_of_absent(part, arm)
        return f"{state}: {reason}" if reason else state

    def state_of_absent(self, part: str, arm: str) -> tuple[str, str]:
        """In a word or two, and with the reason if there is one."""
        if reason := self.unable.get(part, {}).get(arm):
            return "cannot", reason
        if failure := self.failed_arms.get(arm):
            return failure.state, failure.reason if failure.state == "broken" else ""
        return "not measured", ""

    def headline_of_absent(self, part: str, arm: str) -> Cell:
        if arm not in self.protocol.parts[part].arms:
            return NOT_DECLARED
        return Cell("missing" if arm in self.able_arms(part) else "cannot")

    def side(self, measure: Measure, arm: str) -> Side[Results]:
        return Side(self.results_of(measure.part), arm)

    @cached_property
    def findings(self) -> list[Finding | NotRun]:
        """Of every check that needs no decision."""
        declared = [results for results in self.results if results.parts]
        of_paths = (one for proof in self.proofs for one in proof.findings())
        return [*of_paths, *run_findings(self), *(one for results in declared for one in results.findings())]

    @cached_property
    def ranked(self) -> list[Pair]:
        return [pair for results in self.results for pair in results.ranked()]

    def proof(self, pair: Pair, earlier: "Records | None" = None) -> Proof:
        if earlier and earlier is not self:
            return Proof(earlier, self, pair)
        return self._proofs.setdefault(pair, Proof(self, self, pair))

    @cached_property
    def proofs(self) -> list[Proof]:
        """Of each pair that is compared, and of each file that is ranked."""
        return list(map(self.proof, dict.fromkeys([*(one.pair for one in self.protocol.comparisons), *self.ranked])))

    @cached_property
    def path_decisions(self) -> list[Decision]:
        return [one for proof in self.proofs for one in proof.decisions]

    @cached_property
    def objections(self) -> list[Finding]:
        return [one for one in self.findings if isinstance(one, Finding) and one.severity == "objection"]

    def is_void(self, measure: Measure, arm: str) -> bool:
        """Whether an objection says that the arm's figure is of something else than its name says."""
        return any(one.voids and one.bears_on(measure, (arm, arm)) for one in self.objections)

    def has_void_figures(self, part: str, *arms: str) -> bool:
        """Whether any of the arms has. The figures that stand for a panel or block go with its first measure."""
        first = next((measure for measure in self.measures.values() if measure.part == part), None)
        return bool(first and any(self.is_void(first, arm) for arm in arms))

    @cached_property
    def declared(self) -> dict[tuple[str, Pair], str]:
        """Each measure and pair that the protocol asks about, with the unit of its interval."""
        return {(name, one.pair): one.unit for one in self.protocol.questions for name in one.measures}

    @property
    def strict_level(self) -> float:
        """With it, all the declared intervals hold together."""
        return 1 - (1 - LEVEL) / max(1, len(self.declared))

    def question(self, measure: Measure, pair: Pair, level: float = LEVEL) -> Question:
        return Question(self.declared.get((measure.name, pair)) or self.protocol.unit_of(measure.part, pair), level)

    def decision(self, measure: Measure, pair: Pair) -> Decision:
        if (measure.name, pair) not in self._decided:
            self._decided[measure.name, pair] = self.decision_against(self, measure, pair)
        return self._decided[measure.name, pair]

    def decision_against(self, earlier: "Records", measure: Measure, pair: Pair) -> Decision:
        """`earlier` holds the baseline, and may be this run."""
        part, (baseline, candidate) = measure.part, pair
        sides = earlier.side(measure, baseline), self.side(measure, candidate)
        names = pair if earlier is self else (f"{baseline} in {earlier.folder.name}", candidate)
        reasons = [earlier.hindrance(part, baseline), self.hindrance(part, candidate)]
        failure = self.failed_arms.get(candidate)
        if failure and (failure.state, failure.part) == ("broken", part) and not reasons[0]:
            return Decision(*names, measure, None, "worse", failure.in_words(candidate))
        if not any(reasons) and (unlike := sides[0].results.unlike(part, baseline, sides[1])):
            reasons.append(f"they are not comparable: {unlike}")
        if earlier is not self and measure.belongs_to_its_run:
            reasons.append(measure.why_its_run)
        if any(reasons):
            return decide(names, measure, None, absence=" and ".join(dict.fromkeys(filter(None, reasons))))

        difference, doubt = measure.compare(*sides, self.question(measure, pair)), ""
        if outcome_of(measure, difference) == "better":
            stricter = measure.compare(*sides, self.question(measure, pair, self.strict_level))
            if outcome_of(measure, stricter) != "better":
                doubt = f"its gain does not hold at {self.strict_level:.2%}, which allows for the number of decisions"
        objections = self.objections
        if earlier is not self:
            objections = [*earlier._objections_to(baseline, names[0]), *self._objections_to(candidate, candidate)]
        if baseline != candidate or earlier is not self:
            proof = self.proof(pair, earlier)
            objections = [*objections, *(one for one in proof.findings() if one.severity == "objection")]
            if difference and measure.topic == "precision" and (reach := proof.reach()):
                difference = replace(difference, remarks_on_pass=(f"this covers {reach}", *difference.remarks_on_pass))
        return decide(names, measure, difference, objections, doubt_of_gain=doubt)

    def _objections_to(self, arm: str, name: str) -> Iterator[Finding]:
        """For a comparison with another run, in which the arm has this name."""
        for one in self.objections:
            if arm in (one.subject.arms or [arm]) and not one.subject.is_pair:
                yield replace(one, subject=replace(one.subject, arms=(name,)))

    @cached_property
    def declared_decisions(self) -> list[Decision]:
        found = (self.decision(self.measures[name], pair) for name, pair in self.declared)
        return [one for one in found if not one.is_moot]

    @cached_property
    def decisions(self) -> list[Decision]:
        """What the answer rests on: those that are declared, and any other for which `ec gate` would fail a pair."""
        beside = {
            (name, comparison.pair): self.decision(measure, comparison.pair)
            for comparison in self.protocol.comparisons
            for name, measure in self.measures.items()
            if measure.is_gated_by_default and comparison.metrics_of(measure.part)
        }
        losses = [one for key, one in beside.items() if key not in self.declared and one.outcome in LOSSES]
        return [*self.declared_decisions, *losses, *self.path_decisions]

    @cached_property
    def ladder(self) -> Ladder | None:
        return next(filter(None, (results.ladder() for results in self.results)), None)

    @property
    def conclusion(self) -> str:
        return conclusion(self.decisions, self.sizes, self.ladder)

    def look(self, label: str) -> "Look":
        """Colour and marker. A later pass looks like its arm."""
        from enginecompare.display.canvas import look_number

        arms = (arm for part in self.protocol.parts.values() for arm in part.arms if label in part.labels(arm))
        arm = next(arms, label)
        return look_number(self.labels.index(arm) if arm in self.labels else len(self.labels))

    def difference_plots(self, part: str) -> Iterator[Plot]:
        from enginecompare.display.difference_plots import difference_plot

        for name in dict.fromkeys(name for name, _ in self.declared):
            if (measure := self.measures[name]).part == part:
                own = [one for one in self.declared_decisions if one.measure.name == name]
                yield from difference_plot(self.look, measure, own)

    def require_own_place(self, run: Run, key: str) -> None:
        """A source's path in the run's copy of the protocol is a stranger's, and is not followed."""
        is_copy = run.bundle.folder.resolve().is_relative_to(run.folder.resolve())
        is_placed = isinstance(run.protocol.sources[key], LocalSource | DerivedSource)
        if is_placed and is_copy and key not in run.settings.paths:
            raise InputError(f"Say where the source {key} is, under [paths] in {SETTINGS_FILE}.")
        for name in self.sources[key].files if key in self.sources else ():
            inside(source_path(run, key), name)
