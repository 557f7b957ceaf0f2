"""What must not be published: the patterns that the door masks and `ec verify` scans for."""

import re
from collections.abc import Sequence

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
