"""Holding stored figures against recomputed ones, within what another machine may change."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from enginecompare.base.jsonio import Json
from enginecompare.base.text import printable

RELATIVE_TOLERANCE = 1e-9
ABSOLUTE_TOLERANCE = 1e-12

_NUMBER = re.compile(r"(?:(?<![\w)\]%])[-+])?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d{1,3}(?!\w))?", re.ASCII)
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


def _says_the_same(stored: str, computed: str, figures: Sequence[float]) -> bool:
    pairs = zip(_numbers(stored), _numbers(computed), strict=False)
    return wording(stored) == wording(computed) and all(_is_same_spelling(old, new, figures) for old, new in pairs)


@dataclass
class Comparer:
    respelt: bool = False
    """Whether a figure that lies half way between two roundings is spelt as the other."""
    unknown: list[str] | None = None
    """If given, only the fields that both sides have are compared, and this collects the other stored ones."""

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
                if self.unknown is None:
                    yield f"{place} is missing"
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
        elif not _says_the_same(stored, computed, figures):
            yield _sentence(where, stored, computed)
        else:
            self.respelt |= stored != computed


def csv_differences(stored: bytes, computed: bytes) -> Iterator[str]:
    """The cells are spelt from stored values, so they are equal on every machine."""
    if stored != computed:
        old, new = (printable(data.decode()).split("\n") for data in (stored, computed))
        if len(old) != len(new):
            yield f"has {len(old) - 1} lines, but {len(new) - 1} follow"
            return
        lines = enumerate(zip(old, new, strict=True), 1)
        yield from (_sentence(f"line {number}", *both) for number, both in lines if both[0] != both[1])


def _sentence(where: str, stored: object, computed: object) -> str:
    return f"{where} is stored as {repr(stored)[:300]}, but follows as {repr(computed)[:300]}"
