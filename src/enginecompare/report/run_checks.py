"""The audit of a run: each block's checks, and those of the run as a whole."""

from collections import Counter
from itertools import chain

from enginecompare.base.text import listing
from enginecompare.blocks.records import Records
from enginecompare.engines.arms import arms_left_out
from enginecompare.engines.llama_cpp.cpu_features import unused_features_caveat
from enginecompare.report.first_wording import in_first_wording
from enginecompare.runs.private import hide_private
from enginecompare.stats.finding import Audit, Finding, Findings
from enginecompare.stats.measure import Question
from enginecompare.stats.verdicts import in_words, result_of

_LEVEL_SPENT = 0.05
_GAPS_NAMED = 4
MULTIPLICITY = "multiplicity"
"""Its figures name each verdict that it weakens."""


def audit_run(records: Records) -> Audit:
    findings = [
        *_deviations(records),
        *_gaps(records),
        *_launches(records),
        *(_narrow_builds(records) if records.is_revised else ()),
        *_of_the_blocks(records),
        *multiplicity(records),
        *_several_factors(records),
        *(finding for results in records.results for finding in results.limits()),
    ]
    return Audit.of(records.verdicts, findings if records.is_revised else map(in_first_wording, findings))


def _of_the_blocks(records: Records) -> Findings:
    for results in records.results:
        # Nobody misses the checks of a block that the protocol lacks.
        is_missed = bool(results.parts) or not records.is_revised
        yield from (one for one in results.findings() if is_missed or isinstance(one, Finding))


def _gaps(records: Records) -> Findings:
    if not records.is_revised:
        return
    # An exploratory run has its own caveat, which says what was chosen in place of the plan.
    if gaps := [gap for gap in records.gaps if not (gap.tally and gap.tally.deviates and not gap.tally.faults)]:
        text = (
            f"This run is not what its protocol plans: {'; '.join(gap.text for gap in gaps[:_GAPS_NAMED])}"
            + (f"; and {len(gaps) - _GAPS_NAMED} more" if len(gaps) > _GAPS_NAMED else "")
            + ". `ec status` lists what is left to do."
        )
        yield Finding("plan", "caveat", text, {"gaps": len(gaps)})
    if left_out := arms_left_out(records.run):
        yield Finding(
            "left-out", "caveat", f"Not every arm is measured: {'; '.join(left_out)}.", {"arms": len(left_out)}
        )


def _launches(records: Records) -> Findings:
    for arm, reason in records.unstarted.items():
        yield Finding(f"not-started:{arm}", "caveat", f"Arm {arm} would not start: {reason}.")
    launches = (launch for arm in records.protocol.arms for launch in records.launches_of(arm).values())
    for a, b in sorted({tuple(sorted((launch.arm, twin))) for launch in launches for twin in launch.twins}):
        text = f"{a} and {b} were started with the same command, so a gap between them is noise."
        yield Finding(f"same-command:{a}-vs-{b}", "caveat", text)


def _narrow_builds(records: Records) -> Findings:
    arms: dict[tuple[str, str], dict[str, None]] = {}
    for arm in records.protocol.arms:
        for facts in records.build_facts(arm):
            if caveat := unused_features_caveat(facts):
                arms.setdefault((str(facts.get("version")), caveat), {})[arm] = None
    for (version, caveat), names in arms.items():
        text = f"The build of {listing(names)} ({version}) {caveat}"
        yield Finding(f"cpu-features:{':'.join(names)}", "caveat", text, {"arms": len(names)})


def _deviations(records: Records) -> Findings:
    changes = [f"{one.key} is {one.used}, not {one.frozen}" for one in chain.from_iterable(records.deviations.values())]
    if changes:
        text = (
            f"This run is exploratory: {listing(dict.fromkeys(changes))}. Do not set it beside runs of the frozen"
            " protocol."
        )
        yield Finding("exploratory", "caveat", text, {"files": len(records.deviations)})
    yield from _settings_by_arm(records) if records.is_revised else _settings_by_launch(records)


def _settings_by_arm(records: Records) -> Findings:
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
            yield Finding(f"launch-settings:{arm}:{key}:{numbers[key]}", "caveat", text, {"launches": len(names)})


def _settings_by_launch(records: Records) -> Findings:
    for name, launch in records.launches.items():
        if launch.differences and name in records.launches_of(launch.arm):
            each = listing(f"{one.key} = {one.found} for {one.declared}" for one in launch.differences)
            text = (
                f"Arm {launch.arm} did not start as declared ({name}): {each}. Amend the protocol or launch it again."
            )
            yield Finding(f"launch-settings:{name}", "caveat", text, {"differences": len(launch.differences)})


def multiplicity(records: Records) -> Findings:
    verdicts = records.verdicts
    if len(verdicts) < 2:
        return
    level, weak = 1 - _LEVEL_SPENT / len(verdicts), []
    estimates: dict[str, float] = {}
    clusters = {(c.pair, measure): c.unit for c in records.protocol.questions for measure in c.measures}
    for verdict in (verdict for verdict in verdicts if verdict.verdict == "differs"):
        measure, pair = records.measures[verdict.measure], (verdict.baseline, verdict.candidate)
        stricter = records.difference(measure, pair, Question(clusters[pair, measure.name], level))
        if stricter is None or stricter.declared is None:
            continue
        is_lost = stricter.is_never_zero and result_of(measure, stricter, records.is_revised) != "differs"
        if is_lost or not stricter.widest.excludes_zero:
            weak.append(f"{in_words(pair)} in {measure.title}, {measure.spell_interval(stricter.widest)}")
            estimates[verdict.id] = measure.shown(stricter.estimate)
    text = f"The protocol declares {len(verdicts)} comparisons, each judged at 95%; every other figure is descriptive. "
    text += f"At {level:.2%}, which allows for their number, "
    if weak and records.is_revised:  # the answer may have room for only the first sentence
        text = f"At {level:.2%}, which allows for there being {len(verdicts)} verdicts, "
    text += (
        f"these no longer {'differ' if records.is_revised else 'exclude zero'}: {'; '.join(weak)}. Take them as leads."
        if weak
        else "every difference still stands."
    )
    numbers = {"comparisons": len(verdicts), "weakened": len(weak), **(estimates if records.is_revised else {})}
    yield Finding(MULTIPLICITY, "caveat" if weak else "note", text, numbers)


def _arm_settings(records: Records, name: str) -> dict[str, object]:
    """What an arm declares, and over that what its engine turned out to use."""
    arm = records.protocol.arms[name]
    declared = arm.declared("engine", "model", "drafter", "image", "config", "command", "shape", "served_model", "gpus")
    launched = [launch.observed for launch in records.launches_of(name).values() if launch.mode == "serve"]
    observed = next(iter(records.engine_facts(name) + launched), {})
    return {
        **declared,
        **arm.settings,
        **arm.env,
        **({"version": observed["version"]} if "version" in observed else {}),
    }


def _several_factors(records: Records) -> Findings:
    for a, b in dict.fromkeys(comparison.pair for comparison in records.protocol.comparisons):
        first, second = _arm_settings(records, a), _arm_settings(records, b)
        # A version is known only of an arm that has run.
        keys = [
            key
            for key in first | second
            if first.get(key) != second.get(key) and (key != "version" or key in first.keys() & second)
        ]
        if len(keys) > 1:
            each = listing((f"{key} ({first.get(key, 'default')}, {second.get(key, 'default')})" for key in keys), 12)
            text = f"{a} and {b} differ in {len(keys)} things: {each}. A gap belongs to all of them together."
            yield Finding(f"several-factors:{a}-vs-{b}", "note", hide_private(text), {"factors": len(keys)})
