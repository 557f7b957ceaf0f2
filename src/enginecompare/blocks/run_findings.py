"""Checks of a run as a whole: its plan, its launches, and what differs within a pair."""

from collections import Counter
from itertools import chain
from typing import TYPE_CHECKING

from enginecompare.base.text import listing
from enginecompare.compare.finding import Finding, Findings, Subject
from enginecompare.engines.arms import arms_left_out, is_quantised
from enginecompare.engines.llama_cpp.cpu_features import BLAS_FROM_TOKENS, lacks_vector_instructions, unused_features

if TYPE_CHECKING:
    from enginecompare.blocks.records import Records

_GAPS_NAMED = 4


def run_findings(records: "Records") -> Findings:
    for check in (_deviations, _launches, _gaps, _settings_by_arm, _narrow_builds, _placements):
        yield from check(records)


def _deviations(records: "Records") -> Findings:
    changes = [f"{one.key} is {one.used}, not {one.frozen}" for one in chain.from_iterable(records.deviations.values())]
    if changes:
        text = (
            f"This run is exploratory: {listing(dict.fromkeys(changes))}. Do not set it beside runs of the frozen"
            " protocol."
        )
        yield Finding("exploratory", Subject(), "notice", text, {"files": len(records.deviations)})


def _gaps(records: "Records") -> Findings:
    # An exploratory run has its own caveat, which says what was chosen in place of the plan.
    if gaps := [
        gap for gap in records.gaps if not (gap.coverage and gap.coverage.deviates and not gap.coverage.faults)
    ]:
        text = (
            f"This run is not what its protocol plans: {'; '.join(gap.text for gap in gaps[:_GAPS_NAMED])}"
            + (f"; and {len(gaps) - _GAPS_NAMED} more" if len(gaps) > _GAPS_NAMED else "")
            + ". `ec status` lists what is left to do."
        )
        yield Finding("plan", Subject(), "notice", text, {"gaps": len(gaps)})
    if left_out := arms_left_out(records.run):
        text = f"Not every arm is measured: {'; '.join(left_out)}."
        yield Finding("left-out", Subject(), "notice", text, {"arms": len(left_out)})


def _launches(records: "Records") -> Findings:
    for arm, failure in records.failed_arms.items():
        check = "not-started" if failure.state == "would not start" else "arm-failed"
        yield Finding(check, Subject.arm("", arm), "notice", f"Arm {failure.in_words(arm)}.")
    launches = (launch for arm in records.protocol.arms for launch in records.launches_of(arm).values())
    for a, b in sorted({tuple(sorted((launch.arm, twin))) for launch in launches for twin in launch.twins}):
        text = f"{a} and {b} were started with the same command, so nothing that was meant to differ has acted."
        for part in (part for part in records.protocol.parts if part not in records.protocol.panels):
            yield Finding("same-command", Subject.pair(part, a, b), "objection", text)


def _settings_by_arm(records: "Records") -> Findings:
    for arm in dict.fromkeys(launch.arm for launch in records.launches.values()):
        launches = records.launches_of(arm)
        seen: dict[tuple[str, str], list[str]] = {}
        for name, launch in launches.items():
            for one in launch.differences:
                seen.setdefault((one.key, f"{one.found} for {one.declared}"), []).append(name)
        numbers: Counter[str] = Counter()
        for (key, values), names in seen.items():
            numbers[key] += 1
            where = names[0] if len(names) == 1 else f"{len(names)} of {len(launches)} launches, such as {names[0]}"
            text = (
                f"Arm {arm} did not start as declared ({where}): {key} = {values}. Amend the protocol or launch it"
                " again."
            )
            subject = Subject("", (arm,), f"{arm}:{key}:{numbers[key]}")
            yield Finding("launch-settings", subject, "objection", text, {"launches": len(names)})


def _narrow_builds(records: "Records") -> Findings:
    """A build of the user's own is what they serve with. One that ec chose has to stand for a usual one."""
    arms: dict[tuple[str, str], list[str]] = {}
    for arm, declared in records.protocol.arms.items():
        told = [facts for facts in records.build_facts(arm) if unused_features(facts)]
        if not told:
            continue
        arms.setdefault((str(told[0].get("version")), str(unused_features(told[0]))), []).append(arm)
        model, narrow = records.sources.get(declared.model or ""), list(filter(lacks_vector_instructions, told))
        if not (narrow and records.has_fetched_build(arm)):
            continue
        lack = f"The build that ec fetched for {arm} {unused_features(narrow[0])}"

        passes = (facts.get("settings", {}).get("ubatch", BLAS_FROM_TOKENS) for facts in records.engine_facts(arm))
        if model and is_quantised(model.facts) and max(passes, default=0) >= BLAS_FROM_TOKENS:
            text = f"{lack}, and in passes of {BLAS_FROM_TOKENS} tokens or more it gives quantised files too low a KL."
            for name, panel in records.protocol.panels.items():
                for judged in (one for one in panel.arms if arm in (one, panel.teacher)):
                    subject = Subject(name, (judged,), f"{name}:{arm}:{judged}")
                    yield Finding("narrow-build-kl", subject, "objection", text, voids=True)
    for (version, lack), names in arms.items():
        text = f"The build of {listing(names)} ({version}) {lack}."
        yield Finding("cpu-features", Subject("", tuple(names), ":".join(names)), "note", text, {"arms": len(names)})


def _placements(records: "Records") -> Findings:
    for arm in records.protocol.arms:
        if split := [one for one in records.placements(arm) if one.is_split]:
            text = f"{arm} ran partly on the CPU: {split[0].in_words()}."
            yield Finding("spill", Subject.arm("", arm), "note", text, {"spilled_bytes": split[0].spilled_bytes})
