"""What must not be published, and the redactor that everything passes on its way into a run."""

import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from enginecompare.base.hashing import fingerprint
from enginecompare.base.secrets import mask

Patterns = dict[str, tuple[tuple[str, ...], re.Pattern[str]]]

_OCTET = r"\d{1,3}"
# As in `trt-10.3.0.26`.
_NOT_A_VERSION = r"(?<![A-Za-z][-_])(?<![vV])"
# As in `sk-learn-user-guide`.
_NOT_WORDS = r"(?![a-z]{1,11}(?:[-_](?:[a-z]{1,11}|\d{1,4}))+(?![A-Za-z0-9_-]))"

# Each class with the substrings one of which a match must hold: looking for those first is far quicker.
PRIVATE_PATTERNS: Patterns = {
    "local path": (("/data/", "/home/", "/tmp/"), re.compile(r"(?<![A-Za-z0-9])/(?:data|home|tmp)/[^\s\"'<>]*")),
    "private address": (
        ("192.168.", "172.", "10."),
        re.compile(
            rf"\b(?:192\.168|172\.(?:1[6-9]|2\d|3[01]))\.{_OCTET}\.{_OCTET}\b"
            rf"|(?<![\d.]){_NOT_A_VERSION}10\.{_OCTET}\.{_OCTET}\.{_OCTET}(?![\d.])"
        ),
    ),
    "e-mail address": (
        ("@",),
        re.compile(
            r"(?<![A-Za-z0-9._%+-])[A-Za-z0-9._%+-]+@(?!users\.noreply\.github\.com\b)(?:[A-Za-z0-9-]+\.)+[A-Za-z]{2,}\b"
        ),
    ),
    "credential": (
        ("sk-", "hf_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat", "AKIA", "PRIVATE KEY", "Bearer "),
        re.compile(
            rf"\bsk-{_NOT_WORDS}[A-Za-z0-9_-]{{12,}}"
            r"|\b(?:hf|gh[pousr])_[A-Za-z0-9]{20,}|github_pat[_]\w*|AKIA[0-9A-Z]{16}"
            r"|-----BEGIN [A-Z ]*PRIVATE KEY-----|Bearer [A-Za-z0-9._-]{20,}"
        ),
    ),
    "GPU identity": (
        ("GPU-", "erial", "ERIAL"),
        re.compile(r"GPU-[0-9a-fA-F]{8}-[0-9a-fA-F]{4}[0-9a-fA-F-]*|(?i:\bserial(?: number)?)\W{1,4}\d{8,}"),
    ),
}


STUDY_PATTERNS: Patterns = {
    name: (hints, re.compile(pattern.pattern.replace(_NOT_A_VERSION, "").replace(_NOT_WORDS, "")))
    for name, (hints, pattern) in PRIVATE_PATTERNS.items()
}
"""The study's own check makes no exception for versions or words."""


def denied_words(words: Sequence[str]) -> re.Pattern[str] | None:
    """The `deny` setting as a pattern: each word anywhere, in any letter case."""
    longest_first = sorted(filter(str.strip, words), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)), re.IGNORECASE) if longest_first else None


def hide_private(text: str, denied: re.Pattern[str] | None = None) -> str:
    """`text` with each private match replaced by the name of its class."""
    for name, (hints, pattern) in PRIVATE_PATTERNS.items():
        if any(hint in text for hint in hints):
            text = pattern.sub(f"<{name.replace(' ', '-')}>", text)
    return denied.sub("<denied-word>", text) if denied else text


_HASH = re.compile(r"[0-9a-f]{64}")
_NAME = re.compile(r"[\w.:/@+=#<>-]{1,200}", re.ASCII)


def short_hash(*parts: object) -> str:
    return fingerprint(*parts)[:12]


def as_name(text: object) -> str:
    """What a server calls its model or its build. A sentence is no name, and only its hash is kept."""
    masked = mask(str(text))
    return masked if _NAME.fullmatch(masked) else f"<text:{short_hash(masked)}>"


class Redactor:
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
        text = mask(text)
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
