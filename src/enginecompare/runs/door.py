"""The one door into a run. Whatever is written there passes it, and leaves behind what is private."""

import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from enginecompare.base.hashing import fingerprint
from enginecompare.base.secrets import DISTINCT_CHARACTERS, mask
from enginecompare.runs.private import denied_words, hide_private

_HASH = re.compile(r"[0-9a-f]{64}")
_NAME = re.compile(r"[\w.:/@+=#<>-]{1,200}", re.ASCII)


def short_hash(*parts: object) -> str:
    return fingerprint(*parts)[:12]


def as_name(text: object) -> str:
    """What a server calls its model or its build. A sentence is no name, and only its hash is kept."""
    masked = mask(str(text))
    return masked if _NAME.fullmatch(masked) else f"<text:{short_hash(masked)}>"


class Door:
    """Masks every known secret, puts names such as `<data>` for this machine's folders, and hides the rest."""

    def __init__(self, places: Mapping[str, Path], deny: Sequence[str] = ()) -> None:
        everywhere = {"tmp": Path(tempfile.gettempdir()), "home": Path.home(), "venv": Path(sys.prefix), **places}
        self._names = {
            str(spelling): f"<{name}>"
            for name, path in everywhere.items()
            for spelling in (path.absolute(), path.resolve())
            if len(spelling.parts) > 1
        }
        longest_first = "|".join(map(re.escape, sorted(self._names, key=len, reverse=True)))
        self._folders = re.compile(rf"(?<![\w.>-])(?:{longest_first})(?![\w.-])")
        self._denied = denied_words(deny)
        # Part of a longer word is left alone: that word may be one of those that a record is made of.
        self._denied_alone = self._denied and re.compile(rf"(?i)(?<![a-z])(?:{self._denied.pattern})(?![a-z])")

    def apply(self, value: Any) -> Any:
        passed: dict[str, str] = {}  # a record repeats its names thousands of times

        def through(item: Any) -> Any:
            if isinstance(item, dict):
                return {through(key): through(inner) for key, inner in item.items()}
            if isinstance(item, list | tuple):
                return list(map(through, item))
            if isinstance(item, Path):
                item = str(item.absolute())
            if isinstance(item, str) and item not in passed:
                passed[item] = self._text(item)
            return passed[item] if isinstance(item, str) else item

        return through(value)

    def _text(self, text: str) -> str:
        text = mask(text, DISTINCT_CHARACTERS)
        if _HASH.fullmatch(text):
            return text
        return hide_private(self._with_placeholders(text), None if text.isidentifier() else self._denied_alone)

    def _with_placeholders(self, text: str) -> str:
        return self._folders.sub(lambda match: self._names[match[0]], text) if "/" in text else text

    def foreign(self, text: str) -> str:
        """Text that is none of ours, so that a denied word is hidden wherever it stands."""
        return hide_private(self._text(text), self._denied)

    def name(self, text: object) -> str:
        """As `as_name`. Two names stay apart, whatever has to be hidden of them."""
        placed = self._with_placeholders(str(text))
        passed = self.foreign(placed)
        return as_name(passed if passed == placed else f"{passed}#{short_hash(placed)}")
