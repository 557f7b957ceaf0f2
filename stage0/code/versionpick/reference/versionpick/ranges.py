import re
from collections.abc import Callable
from dataclasses import dataclass
from operator import eq, ge, gt, le, lt, ne

from .errors import RangeError, VersionError
from .version import NUMBER, Version

Bounds = list[tuple[Callable[[Version, Version], bool], Version]]
_OPERATORS = {"": eq, "=": eq, "!=": ne, ">": gt, ">=": ge, "<": lt, "<=": le}


def _bounds(term: str) -> Bounds:
    if term == "*":
        return []
    if wildcard := re.fullmatch(rf"{NUMBER}\.(?:{NUMBER}\.)?\*", term):
        low = Version(int(wildcard[1]), int(wildcard[2] or 0), 0)
        return [(ge, low), (lt, low.bump("minor" if wildcard[2] else "major"))]
    sign = re.match(r"[<>!]=|[<>=~^]|", term)[0]
    try:
        version = Version.parse(term.removeprefix(sign))
    except VersionError:
        raise RangeError(f"not a term: {term!r}") from None
    if sign in _OPERATORS:
        return [(_OPERATORS[sign], version)]
    part = "minor" if sign == "~" else "major" if version.major else "minor" if version.minor else "patch"
    return [(ge, version), (lt, Version(*version.numbers).bump(part))]


def _holds(bounds: Bounds, version: Version) -> bool:
    named = any(bound.prerelease and bound.numbers == version.numbers for _, bound in bounds)
    return (named or not version.prerelease) and all(compare(version, bound) for compare, bound in bounds)


@dataclass
class Range:
    alternatives: list[Bounds]

    @classmethod
    def parse(cls, text: str) -> "Range":
        alternatives = [part.split() for part in text.split("||")]
        if not all(alternatives):
            raise RangeError(f"empty alternative in {text!r}")
        return cls([[bound for term in terms for bound in _bounds(term)] for terms in alternatives])

    def allows(self, version: Version | str) -> bool:
        parsed = Version.parse(version) if isinstance(version, str) else version
        return any(_holds(bounds, parsed) for bounds in self.alternatives)
