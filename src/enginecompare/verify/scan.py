"""The content scan: nothing private, and no binary but those that are allowed."""

import re
from collections.abc import Collection, Iterator, Sequence

from enginecompare.base.errors import InputError
from enginecompare.base.text import counted, decode_text, require_no_nul
from enginecompare.inspection.folder import Folder
from enginecompare.inspection.outcome import Check
from enginecompare.runs.private import PRIVATE_PATTERNS, Patterns, denied_words, hide_private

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
