"""What a set of decisions comes to: what was found, and the one rule for which arm to take."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from enginecompare.base.files import format_bytes
from enginecompare.base.text import enumerated
from enginecompare.compare.decision import LOSSES, OPEN, Decision, Outcome
from enginecompare.compare.ladder import Ladder
from enginecompare.compare.measure import PATH

_WORDS: dict[Outcome, str] = {
    "worse": "worse",
    "differs": "different",
    "better": "better",
    "within margin": "within the margin",
    "not checked": "not checked",
    "undecided": "undecided",
}


class Pick(NamedTuple):
    arms: list[str]
    sentence: str


def _having(decisions: Iterable[Decision], *outcomes: Outcome) -> list[Decision]:
    return [decision for decision in decisions if decision.outcome in outcomes]


def _candidates(decisions: Iterable[Decision]) -> list[str]:
    return list(dict.fromkeys(decision.candidate for decision in decisions))


def _of(decisions: Iterable[Decision], candidate: str) -> list[Decision]:
    return [decision for decision in decisions if decision.candidate == candidate]


def _where(decisions: Sequence[Decision], outcome: Outcome) -> str:
    """A topic stands for its measures, unless another of them tells a different story."""

    def name(decision: Decision) -> str:
        others = {one.outcome for one in decisions if one.measure.topic == decision.measure.topic} - {outcome}
        is_mixed = "better" in others if outcome in LOSSES else bool(others)
        return decision.measure.label if is_mixed or decision.is_against_itself else decision.measure.topic

    return enumerated(dict.fromkeys(map(name, _having(decisions, outcome))))


def _description(decisions: Sequence[Decision]) -> str:
    outcomes = [outcome for outcome in _WORDS if _having(decisions, outcome)]
    if len(outcomes) == 1 and outcomes[0] in OPEN:
        return outcomes[0]
    telling = [outcome for outcome in outcomes if outcome in ("worse", "differs", "better")]
    clauses = (f"{_WORDS[outcome]} in {_where(decisions, outcome)}" for outcome in telling or outcomes)
    is_contrast = "better" in telling or outcomes[0] == "within margin"
    first, *others = clauses
    return f"{first} but {' and '.join(others)}" if is_contrast and others else " and ".join([first, *others])


def what_was_found(decisions: Sequence[Decision]) -> str:
    by_baseline: dict[str, list[Decision]] = {}
    for decision in decisions:
        by_baseline.setdefault("" if decision.is_against_itself else decision.baseline, []).append(decision)
    if len(by_baseline) > 1:  # of an arm's own conditions, only a loss is worth the room
        by_baseline[""] = _having(by_baseline.get("", []), *LOSSES)
    sentences, faulty = [], _candidates(by_baseline.get("", ()))
    for baseline, own in by_baseline.items():
        alike: dict[str, list[str]] = {}
        # That an arm with a fault of its own has passed beside another is no news to lead with.
        for arm in (
            arm for arm in _candidates(own) if not baseline or arm not in faulty or _having(_of(own, arm), *LOSSES)
        ):
            alike.setdefault(_description(_of(own, arm)), []).append(arm)
        clauses = [f"{enumerated(arms)} {'are' if arms[1:] else 'is'} {text}" for text, arms in alike.items()]
        if clauses:
            opening = f"Against {baseline}" if baseline else "Held against itself"
            sentences.append(f"{opening}, {'; '.join(clauses)}.")
    return " ".join(sentences)


def _on_the_ladder(ladder: Ladder, decisions: Sequence[Decision]) -> Pick:
    """Only against what was asked: a size, a margin of precision against the teacher, or both."""
    asked = [one for one in decisions if (one.measure.part, one.baseline) == (ladder.part, ladder.teacher)]
    fitting = [rung for rung in ladder.rungs if rung.size <= (ladder.max_size or math.inf)]
    limit = f"fits in {format_bytes(ladder.max_size, 4)}" if ladder.max_size else ""
    if not (asked or limit):
        return Pick([], "")
    if not fitting:
        return Pick([], f"No file {limit}.")
    if not asked:
        closest = min(fitting, key=lambda rung: rung.kl).arm
        rivals = [rung.arm for rung in fitting if rung.arm != closest and not ladder.is_closer(closest, rung.arm)]
        doubt = f", though it cannot be told from {enumerated(rivals)}" if rivals else ""
        return Pick([closest], f"Take {closest}, the closest file that {limit}{doubt}.")
    left = [rung.arm for rung in fitting if _of(asked, rung.arm) and not _having(_of(decisions, rung.arm), *LOSSES)]
    within = next((arm for arm in left if not _having(_of(decisions, arm), *OPEN)), None)
    still_open = left[: left.index(within)] if within else left
    doubt = f" {enumerated(still_open)} may be too, which is not decided." if still_open else ""
    if within is None:
        return Pick(
            [], f"No file {f'that {limit} ' * bool(limit)}is decidedly within the margins.{doubt.replace(' too', '')}"
        )
    return Pick([within], f"Take {within}, the smallest file that is decidedly within the margins.{doubt}")


def pick(decisions: Sequence[Decision], sizes: Mapping[str, int], ladder: Ladder | None = None) -> Pick:
    """An arm that has lost is out. Among the rest a gain decides, and without one the size of the weights."""
    if ladder:
        return _on_the_ladder(ladder, decisions)
    between = [decision for decision in decisions if not decision.is_against_itself]
    if not between:
        return Pick([], "")
    losses = _having(decisions, *LOSSES)
    losers = _candidates(losses)
    # To lose against an arm that is out itself, such as a fast and broken one, is no reason to be out.
    ousting = [one for one in losses if one.baseline not in losers or one.is_against_itself] or losses
    out = _candidates(ousting)
    left = {arm: _of(decisions, arm) for arm in _candidates(between) if arm not in out}
    # No arm wins by having been spared what put another out.
    for topic in dict.fromkeys(one.measure.topic for one in ousting if one in between and one.measure.part != PATH):
        compared = {arm for one in between if one.measure.topic == topic for arm in one.pair}
        if spared := [arm for arm in left if arm not in compared]:
            arms, sentence = pick([one for one in decisions if one.candidate not in spared], sizes)
            return Pick(arms, f"{sentence} That leaves out {enumerated(spared)}, whose {topic} was not compared.")
    if not left:
        return _of_the_baseline(between, out)
    settled = [arm for arm, own in left.items() if not _having(own, *OPEN)]
    baselines = {arm: list(dict.fromkeys(one.baseline for one in _of(between, arm))) for arm in left}

    if best := _with_most_gains({arm: left[arm] for arm in settled}):
        return Pick(best, f"The margins favour {enumerated(best)}.")
    # A teacher may have no size, as published rows have none. The arms' own sizes then decide, if they differ.
    unknown = math.inf if len({sizes[arm] for arm in _candidates(between) if arm in sizes}) > 1 else 0
    if smaller := [arm for arm in settled if 0 < sizes.get(arm, 0) < sizes.get(baselines[arm][0], unknown)]:
        smallest = min(smaller, key=sizes.__getitem__)
        return Pick([smallest], f"The margins favour {smallest}, the smallest arm that is within them.")
    if best := _with_most_gains(left):
        still_open = dict.fromkeys(one.measure.label for arm in best for one in _having(left[arm], *OPEN))
        return Pick([], f"The margins lean to {enumerated(best)}, but leave {enumerated(still_open)} open.")
    if settled:
        replaced = dict.fromkeys(baseline for arm in settled for baseline in baselines[arm])
        return Pick(
            [], f"The margins favour no arm, and allow {enumerated(settled)} in place of {enumerated(replaced)}."
        )
    return Pick([], "The margins favour no arm yet.")


def _with_most_gains(arms: Mapping[str, Sequence[Decision]]) -> list[str]:
    gains = {arm: len({one.measure.topic for one in _having(own, "better")}) for arm, own in arms.items()}
    return [arm for arm, count in gains.items() if count and count == max(gains.values())]


def _of_the_baseline(between: Sequence[Decision], out: Sequence[str]) -> Pick:
    if any(one.measure.part != PATH for one in _having(between, "differs")) and not _having(between, "worse"):
        return Pick([], "With no teacher, nothing says which of them is right.")
    if standing := list(dict.fromkeys(one.baseline for one in between if one.baseline not in out)):
        return Pick(standing, f"The margins favour {enumerated(standing)}.")
    return Pick([], "The margins favour no arm: each has a loss beyond them.")


def conclusion(decisions: Sequence[Decision], sizes: Mapping[str, int], ladder: Ladder | None) -> str:
    found = ladder.in_words() if ladder else "", what_was_found(decisions), pick(decisions, sizes, ladder).sentence
    return " ".join(filter(None, found))
