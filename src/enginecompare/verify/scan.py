"""What a published folder may not hold: anything private, a binary, a script or a remote resource."""

import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from html.parser import HTMLParser
from urllib.parse import unquote

from enginecompare.base.errors import InputError
from enginecompare.base.text import counted, decode_text, require_no_nul
from enginecompare.inspection.inspection import Check, Folder
from enginecompare.runs.redaction import PRIVATE_PATTERNS, Patterns, denied_words, hide_private

_SHOWN_CHARACTERS = 160
_DENIED = "denied word"

# Split at `|`, so that this file itself passes a scan.
_MUST_MATCH = {
    "local path": ("/|home/ann/x", "DIR=${X:-/|data/x}", '"/|tmp/x"'),
    "private address": ("192.|168.0.1", "at 172.|16.4.2:80", "10.|0.0.7"),
    "e-mail address": ("ann.b+c|@mail.example.org",),
    "credential": (
        "sk|-abcdefghijkl", "hf|_" + "a" * 20, "ghp|_" + "a" * 20, "github|_pat_a", "AK|IA" + "A" * 16,
        "-----BEGIN RSA PRIVATE| KEY-----", "Bearer| " + "a" * 20,
    ),
    "GPU identity": ("GPU|-0123abcd-ef01", "Serial| Number: 12345678"),
}  # fmt: skip
_MUST_PASS = (
    "pkg/data/x", "<data>/x", "127.0.0.1", "172.32.0.1", "1.10.2.3.4", "name@sha256:0a", "k4@tpurtell+v0.9.2",
    "1+ann@users.noreply.github.com", "task-abcdefghijkl", "Bearer <key>", "trt-10.3.0.26", "sk-learn-user-guide.txt",
)  # fmt: skip


def _lines_holding(text: str, hint: str) -> Iterator[tuple[int, int]]:
    end = 0
    while (at := text.find(hint, end)) >= 0:
        end = text.find("\n", at)
        end = len(text) if end < 0 else end
        yield text.rfind("\n", 0, at) + 1, end


def _matches(text: str, denied: re.Pattern[str] | None, patterns: Patterns = PRIVATE_PATTERNS) -> list[tuple[int, str]]:
    """The start of each line that has a match, with the match's class."""
    hits = set()
    for name, (hints, pattern) in patterns.items():
        lines = {line for hint in hints for line in _lines_holding(text, hint)}
        hits |= {(start, name) for start, end in lines if pattern.search(text, start, end)}
    position = 0
    while denied and (match := denied.search(text, position)):
        hits.add((text.rfind("\n", 0, match.start()) + 1, _DENIED))
        position = text.find("\n", match.end()) + 1 or len(text)
    return sorted(hits)


def _self_test() -> Iterator[str]:
    for name, samples in _MUST_MATCH.items():
        for number, sample in enumerate(samples, 1):
            if (0, name) not in _matches(sample.replace("|", ""), None):
                yield f"the pattern for a {name} misses its sample {number}"
    yield from (f"a pattern matches the harmless {sample}" for sample in _MUST_PASS if _matches(sample, None))


def _hits(text: str, denied: re.Pattern[str] | None, patterns: Patterns) -> Iterator[str]:
    number, counted_to = 1, 0
    for start, name in _matches(text, denied, patterns):
        number, counted_to = number + text.count("\n", counted_to, start), start
        end = text.find("\n", start)
        masked = hide_private(text[start : end if end >= 0 else None], denied)
        yield f"line {number}: {name}: {masked.strip()[:_SHOWN_CHARACTERS]}"


def private_in(
    name: str, data: bytes, deny: Sequence[str], patterns: Patterns = PRIVATE_PATTERNS, *, is_typed: bool
) -> Iterator[str]:
    """What may not be published in one file. Only a typed file may be UTF-16: a binary can pass for that."""
    denied = denied_words(deny)
    yield from (f"its name holds a {kind}" for _, kind in _matches(name, denied))
    try:
        text = decode_text(data, name) if is_typed else data.decode()
        require_no_nul(text, name)
    except (InputError, UnicodeDecodeError):
        yield "not UTF-8 text, and such a file is never published"
    else:
        yield from _hits(text, denied, patterns)


def check_content(
    check: Check,
    folder: Folder,
    deny: Sequence[str],
    binaries: Collection[str] = (),
    patterns: Patterns = PRIVATE_PATTERNS,
    typed_folder: str | None = None,
) -> None:
    check.fail_each("The scan's self-test", _self_test())
    for name in folder.sizes:
        with check.on(name):
            data = b"" if name in binaries else folder.bytes(name)
            check.fail_each(name, private_in(name, data, deny, patterns, is_typed=name.split("/")[0] == typed_folder))
    check.detail = f"{counted(len(folder.sizes) - len(binaries), 'file')}, {counted(len(deny), 'denied word')}"


_FORBIDDEN = {
    "a script": r"<script",
    "a linked stylesheet": r"<link\b[^<>]*stylesheet",
    "an @import": r"@import",
    "an @font-face": r"@font-face",
    "a remote resource": r"""(?:\bsrc(?:set)?\s*=|url\()[\s"']*(?:https?:)?//""",
}
_EMBEDDING_TAGS = {"iframe", "object", "embed", "base"}
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:")


def forbidden_in(text: str) -> Iterator[str]:
    folded = text.lower()
    return (f"holds {what}" for what, pattern in _FORBIDDEN.items() if re.search(pattern, folded))


def active_content(text: str) -> Iterator[str]:
    """Whatever would run or load something in a browser."""
    yield from forbidden_in(text)
    yield from (f"holds active content ({what})" for what in sorted(ParsedPage(text).active))


def has_scheme(link: str) -> bool:
    return bool(_SCHEME.match(link))


def link_target(page: str, link: str) -> tuple[str, str]:
    """The path in the folder and the fragment that a relative link names."""
    address, _, fragment = link.partition("#")
    path = unquote(address.partition("?")[0])
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), path)) if path else page, unquote(fragment)


class ParsedPage(HTMLParser):
    def __init__(self, text: str) -> None:
        super().__init__()
        self.active: set[str] = set()
        """Elements and attributes that run or load something."""
        self._in_style = False
        self._runs: list[list[str]] = [[]]
        self.feed(text)
        self.close()
        self.texts = ["".join(run) for run in self._runs if run]
        """Every run of text between two tags. Inline code stays in its run, between backticks."""

    def _meet(self, tag: str) -> None:
        if tag == "code":
            self._runs[-1].append("`")
        elif self._runs[-1]:
            self._runs.append([])

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._meet(tag)
        values = {name: value or "" for name, value in attrs}
        self.active |= {name for name in values if name.startswith("on")} | {tag} & _EMBEDDING_TAGS
        # A browser ignores white space and control characters in a scheme.
        if any(
            re.sub(r"[\x00-\x20]", "", value).lower().startswith(("javascript:", "vbscript:"))
            for value in values.values()
        ):
            self.active.add("a link that runs code")
        if values.get("http-equiv", "").lower() == "refresh":
            self.active.add("refresh")
        self._in_style = tag == "style"

    def handle_endtag(self, tag: str) -> None:
        self._meet(tag)
        self._in_style = False

    def handle_data(self, data: str) -> None:
        if not self._in_style:
            self._runs[-1].append(data)
