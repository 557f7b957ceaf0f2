"""The answer's opening: what was found, and which arm the margins favour."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from enginecompare.base.text import enumerated
from enginecompare.report.answer.readings import Reading
from enginecompare.stats.marks import Mark

_WORDS: dict[Mark, str] = {
    "worse": "worse",
    "differs": "different",
    "better": "better",
    "within margin": "within the margin",
    "undecided": "undecided",
}


class Favour(NamedTuple):
    arms: list[str]
    sentence: str


def _having(readings: Iterable[Reading], *marks: Mark) -> list[Reading]:
    return [reading for reading in readings if reading.mark in marks]


def _candidates(readings: Iterable[Reading]) -> list[str]:
    return list(dict.fromkeys(reading.candidate for reading in readings))


def _of(readings: Iterable[Reading], candidate: str) -> list[Reading]:
    return [reading for reading in readings if reading.candidate == candidate]


def _where(readings: Sequence[Reading], mark: Mark) -> str:
    """A topic stands for its measures, unless another of them tells a different story."""

    def name(reading: Reading) -> str:
        others = {one.mark for one in readings if one.topic == reading.topic} - {mark}
        is_mixed = "better" in others if mark in ("worse", "differs") else bool(others)
        return reading.measure.label if is_mixed or reading.is_against_itself else reading.topic

    return enumerated(dict.fromkeys(map(name, _having(readings, mark))))


def _description(readings: Sequence[Reading]) -> str:
    marks = [mark for mark in _WORDS if _having(readings, mark)]
    if marks == ["undecided"]:
        return "undecided"
    telling = [mark for mark in marks if mark in ("worse", "differs", "better")]
    clauses = (f"{_WORDS[mark]} in {_where(readings, mark)}" for mark in telling or marks)
    return (" but " if "better" in telling or not telling else " and ").join(clauses)


def what_was_found(readings: Sequence[Reading]) -> str:
    by_baseline: dict[str, list[Reading]] = {}
    for reading in readings:
        by_baseline.setdefault("" if reading.is_against_itself else reading.baseline, []).append(reading)
    if len(by_baseline) > 1:  # of an arm's own conditions, only a loss is worth the room
        by_baseline[""] = _having(by_baseline.get("", []), "worse")
    sentences = []
    for baseline, own in by_baseline.items():
        alike: dict[str, list[str]] = {}
        for arm in _candidates(own):
            alike.setdefault(_description(_of(own, arm)), []).append(arm)
        clauses = [f"{enumerated(arms)} {'are' if arms[1:] else 'is'} {text}" for text, arms in alike.items()]
        if clauses:
            sentences.append(f"Against {baseline or 'requests that are sent alone'}, {'; '.join(clauses)}.")
    return " ".join(sentences)


def favour(readings: Sequence[Reading], sizes: Mapping[str, int]) -> Favour:
    """An arm that has lost is out. Among the rest a gain decides, and without one the size of the weights."""
    between = [reading for reading in readings if not reading.is_against_itself]
    if not between:
        return Favour([], "")
    losses = _having(readings, "worse", "differs")
    losers = _candidates(losses)
    # To lose against an arm that is out itself, such as a fast and broken one, is no reason to be out.
    out = _candidates(one for one in losses if one.baseline not in losers or one.is_against_itself) or losers
    left = {arm: _of(readings, arm) for arm in _candidates(between) if arm not in out}
    if not left:
        return _of_the_baseline(between, out)
    settled = [arm for arm, own in left.items() if not _having(own, "undecided")]
    baselines = {arm: list(dict.fromkeys(one.baseline for one in _of(between, arm))) for arm in left}

    if best := _with_most_gains({arm: left[arm] for arm in settled}):
        return Favour(best, f"The margins favour {enumerated(best)}.")
    if smaller := [arm for arm in settled if 0 < sizes.get(arm, 0) < sizes.get(baselines[arm][0], 0)]:
        smallest = min(smaller, key=sizes.__getitem__)
        return Favour([smallest], f"The margins favour {smallest}, the smallest arm that is within them.")
    if best := _with_most_gains(left):
        still_open = dict.fromkeys(one.measure.label for arm in best for one in _having(left[arm], "undecided"))
        return Favour([], f"The margins lean to {enumerated(best)}, but leave {enumerated(still_open)} undecided.")
    if settled:
        replaced = dict.fromkeys(baseline for arm in settled for baseline in baselines[arm])
        return Favour(
            [], f"The margins favour no arm, and allow {enumerated(settled)} in place of {enumerated(replaced)}."
        )
    return Favour([], "The margins favour no arm yet.")


def _with_most_gains(arms: Mapping[str, Sequence[Reading]]) -> list[str]:
    gains = {arm: len({one.topic for one in _having(own, "better")}) for arm, own in arms.items()}
    return [arm for arm, count in gains.items() if count and count == max(gains.values())]


def _of_the_baseline(between: Sequence[Reading], out: Sequence[str]) -> Favour:
    if _having(between, "differs") and not _having(between, "worse"):
        return Favour([], "With no teacher, nothing says which of them is right.")
    if standing := list(dict.fromkeys(one.baseline for one in between if one.baseline not in out)):
        return Favour(standing, f"The margins favour {enumerated(standing)}.")
    return Favour([], "The margins favour no arm: each has a loss beyond them.")
