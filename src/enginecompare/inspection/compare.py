"""Holding stored figures against recomputed ones, within what another machine may change."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from enginecompare.base.jsonio import Json
from enginecompare.base.text import printable
from enginecompare.base.version import __version__

RELATIVE_TOLERANCE = 1e-9
ABSOLUTE_TOLERANCE = 1e-12

_NUMBER = re.compile(r"(?:(?<![\w)\]%])[-+])?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d{1,3}(?!\w))?", re.ASCII)
_VERDICT_WORD = re.compile(r"\b(?:better|worse|differs|no difference|inconclusive)\b")
_PROSE_FIELDS = frozenset(
    {"text", "title", "columns", "note", "notes", "reason", "reasons", "errors", "estimator", "not_a_result"}
)
_PER_CENT = 100


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_close(stored: float, computed: float) -> bool:
    return math.isclose(stored, computed, rel_tol=RELATIVE_TOLERANCE, abs_tol=ABSOLUTE_TOLERANCE)


def wording(text: str) -> str:
    """A text without its numbers."""
    return _NUMBER.sub("#", text)


def has_number(text: str) -> bool:
    return bool(_NUMBER.search(text))


def _numbers(text: str) -> list[Decimal]:
    return [Decimal(number.replace(",", "")) for number in _NUMBER.findall(text)]


def _half_a_digit(number: Decimal) -> float:
    return float(Decimal(5).scaleb(int(number.as_tuple().exponent) - 1))


def _is_same_spelling(stored: Decimal, computed: Decimal, figures: Sequence[float]) -> bool:
    """Equal, or the two roundings of a figure that lies half way between them."""
    neighbours = float(abs(stored - computed)) < 3 * _half_a_digit(computed)
    halfway = float(stored + computed) / 2
    return is_close(float(stored), float(computed)) or (neighbours and any(is_close(halfway, f) for f in figures))


def _figures_beside(holder: Json) -> list[float]:
    """What a cell's or a finding's text may spell, also as percentages."""
    values = filter(is_number, (*holder.values(), *holder.get("figures", {}).values()))
    return [value * scale for value in values for scale in (1, _PER_CENT)]


@dataclass
class Comparer:
    complete: bool
    """Whether the stored side must hold all that is recomputed, in the same words. Another release's need not."""
    excused: list[str] = field(default_factory=list)
    """Where it does not."""
    respelt: bool = False
    """Whether a figure that lies half way between two roundings is spelt as the other."""
    unknown: list[str] | None = None
    """If given, collects the stored fields that are not recomputed. Otherwise they are differences."""

    @classmethod
    def for_artifact(cls, stored: Json) -> "Comparer":
        return cls(complete=stored["provenance"]["ec_version"] == __version__)

    def differences(self, stored: Any, computed: Any, where: str = "") -> Iterator[str]:
        if isinstance(stored, dict) and isinstance(computed, dict):
            yield from self._of_objects(stored, computed, where)
        elif isinstance(stored, list) and isinstance(computed, list):
            if len(stored) != len(computed):
                yield f"{where} has {len(stored)} entries, but {len(computed)} follow"
                return
            for index, pair in enumerate(zip(stored, computed, strict=True)):
                yield from self.differences(*pair, f"{where}[{index}]")
        elif is_number(stored) and is_number(computed):
            if not is_close(stored, computed):
                yield _sentence(where, stored, computed)
        elif type(stored) is not type(computed) or stored != computed:
            yield _sentence(where, stored, computed)

    def _of_objects(self, stored: Json, computed: Json, where: str) -> Iterator[str]:
        for key in stored | computed:
            place = f"{where}.{key}" if where else key
            if key not in stored:
                if self.complete:
                    yield f"{place} is missing"
                else:
                    self.excused.append(place)
            elif key not in computed and self.unknown is not None:
                self.unknown.append(place)
            elif key not in computed:
                yield f"{place} does not follow from the records"
            elif key in _PROSE_FIELDS and stored[key] != computed[key]:
                yield from self._of_prose(stored[key], computed[key], place, _figures_beside(computed))
            else:
                yield from self.differences(stored[key], computed[key], place)

    def _of_prose(self, stored: Any, computed: Any, where: str, figures: Sequence[float]) -> Iterator[str]:
        if isinstance(stored, list) and isinstance(computed, list) and len(stored) == len(computed):
            for index, (one, other) in enumerate(zip(stored, computed, strict=True)):
                yield from self._of_prose(one, other, f"{where}[{index}]", figures)
        elif not (isinstance(stored, str) and isinstance(computed, str)):
            yield from self.differences(stored, computed, where)
        elif not self._says_the_same(stored, computed, figures):
            yield _sentence(where, stored, computed)
        elif wording(stored) != wording(computed):
            self.excused.append(where)
        else:
            self.respelt |= stored != computed

    def _says_the_same(self, stored: str, computed: str, figures: Sequence[float]) -> bool:
        old, new = _numbers(stored), _numbers(computed)
        if wording(stored) == wording(computed):
            return all(_is_same_spelling(a, b, figures) for a, b in zip(old, new, strict=True))
        said, due = (set(_VERDICT_WORD.findall(text)) for text in (stored, computed))
        is_label = " " not in stored + computed  # such as an arm's name
        if self.complete or is_label or (said and due and not said <= due):
            return False
        # Another release may order, round or choose its numbers otherwise.
        known = [*map(float, new), *figures]
        return all(
            any(abs(float(number) - value) <= _half_a_digit(number) * 1.000001 for value in known) for number in old
        )

    def of_csv(self, stored: bytes, computed: bytes) -> Iterator[str]:
        """The cells are spelt from stored values, so they are equal on every machine."""
        if stored == computed:
            return
        # Release 1.0.0 left control characters in.
        old, new = (list(csv.reader(io.StringIO(printable(data.decode())))) for data in (stored, computed))
        if len(old) != len(new):
            yield f"has {len(old)} lines, but {len(new)} follow"
            return
        if old[0] != new[0] and (self.complete or not set(old[0]) <= set(new[0])):
            yield _sentence("the header", old[0], new[0])
            return
        self.excused += [f"the column {name}" for name in new[0] if name not in old[0]]
        places = range(len(new[0])) if old[0] == new[0] else [new[0].index(name) for name in old[0]]
        for number, (row, full) in enumerate(zip(old, new, strict=True), 1):
            if row != (expected := [full[place] for place in places]):
                yield _sentence(f"line {number}", ",".join(row), ",".join(expected))


def _sentence(where: str, stored: object, computed: object) -> str:
    return f"{where} is stored as {repr(stored)[:300]}, but follows as {repr(computed)[:300]}"
