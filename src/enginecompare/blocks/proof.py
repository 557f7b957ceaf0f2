"""A pass is earned: each path that a change acts on has to be exercised, and each setting has to have acted."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from enginecompare.base.text import enumerated, listing
from enginecompare.changes.arms import run_changes
from enginecompare.changes.change import (
    LONG_TOKENS,
    PATHS,
    PLACING,
    SAMPLER_DEFAULTS,
    Change,
    EnginePath,
    is_among,
    paths_of,
)
from enginecompare.changes.checkpoints import CONTEXT, UNREAD, WEIGHTS, Traits, stated_changes
from enginecompare.changes.record import model_key, origin_key, teachers_of
from enginecompare.compare.decision import Decision, Outcome
from enginecompare.compare.finding import Finding, Subject
from enginecompare.compare.measure import PATH, POINTS, Measure
from enginecompare.engines.arms import is_built_in
from enginecompare.protocol.model import Pair
from enginecompare.runs.redaction import hide_private

if TYPE_CHECKING:
    from enginecompare.blocks.records import Records


_MEASURES = {
    path: Measure(
        part=PATH,
        metric=path,
        title=words,
        topic=words,
        scale=POINTS,
        higher_is_better=False,
        tolerance=0,
        compare=lambda *_: None,
        says_which_is_right=False,
    )
    for path, words in PATHS.items()
}
_REMEDIES: dict[EnginePath, str] = {
    "long": f"--window-tokens {LONG_TOKENS}",
    "cache": "--conditions cache",
    "load": "--conditions load",
    "sampling": "--conditions sampling",
}
_NAMED = 3
# A text's end, or the room for a reply, may keep a window a little shorter.
_NEARLY = 0.9


@dataclass
class Proof:
    """Of one pair of arms. `earlier` holds the baseline, and may be the same run."""

    earlier: "Records"
    records: "Records"
    pair: Pair

    @cached_property
    def is_against_the_model(self) -> bool:
        return self.earlier is self.records and self.pair[0] in teachers_of(self.records.protocol)

    @cached_property
    def _is_ranked(self) -> bool:
        return self.earlier is self.records and self.pair in self.records.ranked

    @cached_property
    def changes(self) -> list[Change]:
        """The gravest first."""
        first, second = (one.protocol.arms.get(arm) for one, arm in self._sides)
        if not (first and second):
            return []
        of_running = list(run_changes(None if self.is_against_the_model else first, second))
        if self._is_ranked and any(
            one.pair[0] != self.pair[0] and self.pair[1] in one.pair for one in self.records.protocol.comparisons
        ):
            of_running = []  # they are judged in the arm's own comparison
        shown = (change for results in self.records.results for change in results.changes(self.pair))
        of_checkpoints = self._of_checkpoints() if first.model and second.model else []
        changes = [*(shown if self.earlier is self.records else ()), *of_checkpoints, *of_running]
        if not (self.is_against_the_model or any(one.kind == "build" for one in changes)):
            changes += self._told()
        return sorted(changes, key=lambda one: (not one.is_of_text, not one.paths, one.kind == "types"))

    @property
    def _sides(self) -> list[tuple["Records", str]]:
        return list(zip((self.earlier, self.records), self.pair, strict=True))

    def _of_checkpoints(self) -> list[Change]:
        keys = model_key(self.earlier.protocol, self.pair[0]), self.records.protocol.arms[self.pair[1]].model
        first, second = (one.sources.get(key or "") for (one, _), key in zip(self._sides, keys, strict=True))
        if (first and second and first.identity == second.identity) or (
            self.earlier is self.records and keys[0] == keys[1]
        ):
            return []
        hashes = first and first.identity, second and second.identity
        for one in self.records.checkpoints.compared:
            if (one.first, one.second) == hashes:
                return one.changes
        changes = stated_changes(
            self.earlier.checkpoints.traits.get(hashes[0] or ""), self.records.checkpoints.traits.get(hashes[1] or "")
        )
        origins = {origin_key(one.protocol, key) for (one, _), key in zip(self._sides, keys, strict=True)}
        # What ec has made of one model has that model's tokenizer.
        return [WEIGHTS] if self.earlier is self.records and len(origins) == 1 else changes

    def _told(self) -> Iterator[Change]:
        first, second = (one.told(arm) for one, arm in self._sides)
        for name in (name for name in first if second.get(name, first[name]) != first[name]):
            yield Change(kind="told", name=name, first=first[name], second=second[name])

    @cached_property
    def _parts(self) -> list[str]:
        """The panels whose decisions on this pair count."""
        records, (baseline, candidate) = self.records, self.pair
        asked = {
            name.rpartition(".")[0]
            for one in records.protocol.comparisons
            if candidate in one.pair
            for name in one.measures
        }
        return [
            one.part
            for results in records.results
            for one in results.exercised(candidate)
            if (one.part in asked or one.part == results.parts[0]) and not self.earlier.absence(one.part, baseline)
        ]

    def _traits(self, records: "Records", arm: str) -> Traits | None:
        source = records.sources.get(records.protocol.arms[arm].model or "") if arm in records.protocol.arms else None
        return records.checkpoints.traits.get(source.identity) if source else None

    @cached_property
    def covered(self) -> list[EnginePath]:
        records, candidate = self.records, self.pair[1]
        told = (facts.get("settings") for one, arm in self._sides for facts in one.engine_facts(arm))
        contexts = [one.get("context") for one in told if isinstance(one, dict)]
        contexts += [traits.context_tokens for side in self._sides if (traits := self._traits(*side))]
        long = _NEARLY * min([LONG_TOKENS, *(one for one in contexts if isinstance(one, int))])
        own = [one for results in records.results for one in results.exercised(candidate) if one.part in self._parts]
        paths = {path for one in own for path in (*one.paths, *["long"] * (one.tokens >= long))}
        return [path for path in PATHS if path in paths and (path != "drafting" or True in self._drafted)]

    @property
    def _drafted(self) -> set[bool | None]:
        return {results.drafted(arm) for one, arm in self._sides for results in one.results}

    def _is_required(self, change: Change, path: EnginePath) -> bool:
        """Otherwise it is only named as not covered."""
        if change.kind == "everything":
            return path not in ("long", "cache")
        if change.kind in ("setting", "unread") and not is_built_in(self.records.protocol.arms[self.pair[1]].engine):
            return False  # ec knows neither the settings nor the files of another package's engine
        return not (self.is_against_the_model and change.paths == ("prefill", "decoding") and path == "decoding")

    def _why_idle(self, change: Change) -> str | None:
        """Why a setting has not acted, if that is known."""
        engine = self.records.protocol.arms[self.pair[1]].engine
        if change.kind != "setting" or not is_built_in(engine):
            return None
        sides = self._sides[self.is_against_the_model :]
        places = [one for side, arm in sides for one in side.placements(arm)]
        if is_among(change.name, PLACING) and places and not any(one.devices for one in places):
            return None if change.second in ("0", "none", "cpu") and self.is_against_the_model else "no GPU was used"
        if is_among(change.name, SAMPLER_DEFAULTS) and engine != "ollama":
            return "every request of ec sets its own value"
        if change.paths == ("drafting",) and self._drafted - {None} == {False}:
            return "no draft was proposed"
        is_in_rows = change.paths in (("prefill",), ("long",)) and change.paths[0] in self.covered
        return "no row and no setting that is read back differs" if is_in_rows and self._is_identical else None

    @cached_property
    def _is_identical(self) -> bool:
        records = self.records
        told = [[facts.get("settings") for facts in one.engine_facts(arm)] for one, arm in self._sides]
        measures = [records.measures[f"{part}.kl"] for part in self._parts if f"{part}.kl" in records.measures]
        if self.earlier is not records or self.is_against_the_model or told[0] != told[1] or not measures:
            return False
        first, second = self.pair
        gaps = (
            one.compare(records.side(one, first), records.side(one, second), records.question(one, self.pair))
            for one in measures
        )
        return all(gap and gap.is_identical for gap in gaps)

    def _differs(self, change: Change) -> bool:
        """A ladder is of one model, and a sample may miss a fault in a header or in one tensor. And a server refuses
        what is beyond a context that rows may exceed."""
        is_shorter = (
            change.name == CONTEXT
            and change.first.isdigit()
            and change.second.isdigit()
            and int(change.second) < int(change.first)
        )
        return change.is_of_text or (
            change.kind in ("header", "tensor") and (is_shorter or (self._is_ranked and change.name != CONTEXT))
        )

    @cached_property
    def decisions(self) -> list[Decision]:
        """For each path that differs, or that a change acts on and that was not checked."""
        found: dict[EnginePath, tuple[Outcome, str]] = {}
        measures = dict(_MEASURES)
        for change in filter(self._differs, self.changes):
            if change.paths[0] not in found and not change.is_of_text:  # the key or tensor says more than its path
                name = hide_private(change.name.removeprefix("other values in "))
                measures[change.paths[0]] = replace(measures[change.paths[0]], short_title=name, topic=name)
            found.setdefault(change.paths[0], ("differs", f"it differs in {change.in_words()}"))
        for change in (one for one in self.changes if one.paths and not self._differs(one)):
            if reason := self._why_idle(change):
                found.setdefault(change.paths[0], ("not checked", f"{change.name} did not act: {reason}"))
            elif self._parts:
                for path in (one for one in change.paths if one not in self.covered and self._is_required(change, one)):
                    found.setdefault(path, ("not checked", self._why_open(change, path)))
        return [
            Decision(*self.pair, measures[path], None, outcome, hide_private(reason))
            for path, (outcome, reason) in found.items()
        ]

    def _why_open(self, change: Change, path: EnginePath) -> str:
        if change == UNREAD:
            return "its tokenizer, template and end tokens were not tried. `ec fetch` does that, with llama.cpp at hand"
        what = "anything may differ in its server" if change.kind == "everything" else f"{change.name} acts there"
        return f"{what}, and nothing exercised it. `ec init` does with {_REMEDIES.get(path, '--generated')}"

    def findings(self) -> Iterator[Finding]:
        """A pass is withheld if it would be of rows that are fed the model's own tokens while the arm's differ, or if
        no change has acted on what was measured."""
        baseline, candidate = self.pair
        acting = [one for one in self.changes if one.kind != "told" and not self._why_idle(one)]
        is_empty = not any(set(one.paths) & set(self.covered) for one in acting)
        panels = [part for part in self._parts if part in self.records.protocol.panels]
        for one in {one.reason: one for one in reversed(self.decisions)}.values():
            if one.outcome == "differs":
                text, parts = f"{candidate} does not behave as {baseline} does: {one.reason}.", panels
            else:
                where = enumerated(other.measure.title for other in self.decisions if other.reason == one.reason)
                text = f"{candidate} is not checked in {where}, since {one.reason}."
                parts = [""] if not acting else self._parts if is_empty else []
            for part in parts or [""]:
                subject = Subject(part, (candidate,), f"{baseline}-vs-{candidate}:{one.measure.metric}")
                yield Finding(
                    f"path-{one.outcome.replace(' ', '-')}", subject, "objection" if parts else "notice", text
                )

    def reach(self) -> str:
        """What a pass covers, and what a change acts on beyond that."""
        rest = [PATHS[path] for path in paths_of(self.changes) if path not in self.covered]
        beyond = f"; not {listing(rest, _NAMED)}" if rest else ""
        return enumerated(PATHS[path] for path in self.covered) + beyond if self.covered else ""

    def in_words(self) -> str:
        changes = [change for change in self.changes if change.kind != "told"] or self.changes
        more = f"; and {len(changes) - _NAMED} more" if changes[_NAMED:] else ""
        return hide_private("; ".join(change.in_words() for change in changes[:_NAMED]) + more)
