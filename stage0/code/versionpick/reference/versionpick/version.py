import re
from dataclasses import dataclass
from functools import total_ordering

from .errors import VersionError

NUMBER = "(0|[1-9][0-9]*)"
_IDENTIFIERS = r"([0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*)"
_VERSION = re.compile(rf"{NUMBER}\.{NUMBER}\.{NUMBER}(?:-{_IDENTIFIERS})?(?:\+{_IDENTIFIERS})?")


@total_ordering
@dataclass(frozen=True, eq=False)
class Version:
    major: int
    minor: int
    patch: int
    prerelease: tuple[int | str, ...] = ()
    build: str = ""

    @classmethod
    def parse(cls, text: str) -> "Version":
        match = _VERSION.fullmatch(text)
        parts = match[4].split(".") if match and match[4] else []
        if not match or any(re.fullmatch("0[0-9]+", part) for part in parts):
            raise VersionError(f"not a version: {text!r}")
        prerelease = tuple(int(part) if part.isdigit() else part for part in parts)
        return cls(int(match[1]), int(match[2]), int(match[3]), prerelease, match[5] or "")

    @property
    def numbers(self) -> tuple[int, int, int]:
        return self.major, self.minor, self.patch

    def bump(self, part: str) -> "Version":
        if part == "major":
            return Version(self.major + 1, 0, 0)
        if part == "minor":
            return Version(self.major, self.minor + 1, 0)
        if part == "patch":
            return Version(self.major, self.minor, self.patch + (0 if self.prerelease else 1))
        raise VersionError(f"unknown part: {part!r}")

    def _key(self) -> tuple:
        return self.numbers, not self.prerelease, tuple((isinstance(part, str), part) for part in self.prerelease)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Version) and self._key() == other._key()

    def __lt__(self, other: "Version") -> bool:
        return self._key() < other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __str__(self) -> str:
        prerelease = "-" + ".".join(map(str, self.prerelease)) if self.prerelease else ""
        return ".".join(map(str, self.numbers)) + prerelease + (f"+{self.build}" if self.build else "")
