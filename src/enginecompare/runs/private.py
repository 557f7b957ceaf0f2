"""What must not be published: patterns that `ec verify` scans for, and the placeholders that replace it."""

import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_OCTET = r"\d{1,3}"

# Each class with the substrings one of which a match must hold: looking for those first is far quicker.
PRIVATE_PATTERNS: dict[str, tuple[tuple[str, ...], re.Pattern[str]]] = {
    "local path": (("/data/", "/home/", "/tmp/"), re.compile(r"(?<![A-Za-z0-9])/(?:data|home|tmp)/[^\s\"'<>]*")),
    "private address": (
        ("192.168.", "172.", "10."),
        re.compile(
            rf"\b(?:192\.168|172\.(?:1[6-9]|2\d|3[01]))\.{_OCTET}\.{_OCTET}\b"
            rf"|(?<![\d.])10\.{_OCTET}\.{_OCTET}\.{_OCTET}(?![\d.])"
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
            r"\bsk-[A-Za-z0-9_-]{12,}|\b(?:hf|gh[pousr])_[A-Za-z0-9]{20,}|github_pat[_]\w*|AKIA[0-9A-Z]{16}"
            r"|-----BEGIN [A-Z ]*PRIVATE KEY-----|Bearer [A-Za-z0-9._-]{20,}"
        ),
    ),
    "GPU identity": (
        ("GPU-", "erial", "ERIAL"),
        re.compile(r"GPU-[0-9a-fA-F]{8}-[0-9a-fA-F]{4}[0-9a-fA-F-]*|(?i:\bserial(?: number)?)\W{1,4}\d{8,}"),
    ),
}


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


class Placeholders:
    """Replaces this machine's folders by names such as `<data>`, and hides whatever else is private."""

    def __init__(self, places: Mapping[str, Path]) -> None:
        everywhere = {"tmp": Path(tempfile.gettempdir()), "home": Path.home(), "venv": Path(sys.prefix), **places}
        self._names = {
            str(spelling): f"<{name}>"
            for name, path in everywhere.items()
            for spelling in (path.absolute(), path.resolve())
            if len(spelling.parts) > 1
        }
        longest_first = "|".join(map(re.escape, sorted(self._names, key=len, reverse=True)))
        self._pattern = re.compile(rf"(?<![\w.>-])(?:{longest_first})(?![\w.-])")

    def apply(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.apply(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.apply(item) for item in value]
        if isinstance(value, Path):
            value = str(value.absolute())
        if isinstance(value, str) and not value.isalnum():
            return hide_private(
                self._pattern.sub(lambda match: self._names[match[0]], value) if "/" in value else value
            )
        return value
