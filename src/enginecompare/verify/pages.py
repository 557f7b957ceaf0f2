"""What every published site must keep to: no scripts, nothing remote, no broken link."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from html.parser import HTMLParser
from urllib.parse import unquote

_FORBIDDEN = {
    "a script": r"<script",
    "a linked stylesheet": r"<link\b[^<>]*stylesheet",
    "an @import": r"@import",
    "an @font-face": r"@font-face",
    "a remote resource": r"""(?:\bsrc(?:set)?\s*=|url\()[\s"']*(?:https?:)?//""",
}
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:")


def forbidden_in(text: str) -> Iterator[str]:
    folded = text.lower()
    return (f"holds {what}" for what, pattern in _FORBIDDEN.items() if re.search(pattern, folded))


def active_content(text: str) -> Iterator[str]:
    """Whatever would run or load something in a browser."""
    yield from forbidden_in(text)
    yield from (f"holds active content ({what})" for what in sorted(ParsedPage.parse(text).active))


def has_scheme(link: str) -> bool:
    return bool(_SCHEME.match(link))


def link_target(page: str, link: str) -> tuple[str, str]:
    """The path in the folder and the fragment that a relative link names."""
    address, _, fragment = link.partition("#")
    path = unquote(address.partition("?")[0])
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), path)) if path else page, unquote(fragment)


@dataclass
class ParsedPage:
    ids: set[str] = field(default_factory=set)
    links: list[str] = field(default_factory=list)
    active: set[str] = field(default_factory=set)
    """Elements and attributes that run or load something."""
    tables: list[tuple[str, list[list[str]]]] = field(default_factory=list)
    """Each with its id."""
    texts: list[str] = field(default_factory=list)
    """Every run of text between two tags. Inline code stays in its run, between backticks."""

    @classmethod
    def parse(cls, text: str) -> "ParsedPage":
        parser = _Parser()
        parser.feed(text)
        parser.close()
        parser.page.texts = ["".join(run) for run in parser.runs if run]
        return parser.page


class _Parser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.page = ParsedPage()
        self._in_cell = self._in_style = False
        self.runs: list[list[str]] = [[]]

    def _meet(self, tag: str) -> None:
        if tag == "code":
            self.runs[-1].append("`")
        elif self.runs[-1]:
            self.runs.append([])

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._meet(tag)
        page, values = self.page, {name: value or "" for name, value in attrs}
        page.ids |= {values["id"]} if "id" in values else set()
        page.links += [values[name] for name in ("href", "src") if name in values]
        page.links += [source.split()[0] for source in values.get("srcset", "").split(",") if source.strip()]
        page.active |= {name for name in values if name.startswith("on")} | {tag} & {
            "iframe",
            "object",
            "embed",
            "base",
        }
        # A browser ignores white space and control characters in a scheme.
        if any(
            re.sub(r"[\x00-\x20]", "", value).lower().startswith(("javascript:", "vbscript:"))
            for value in values.values()
        ):
            page.active.add("a link that runs code")
        if values.get("http-equiv", "").lower() == "refresh":
            page.active.add("refresh")
        self._in_style = tag == "style"
        if tag == "table":
            page.tables.append((values.get("id", ""), []))
        elif tag == "tr" and page.tables:
            page.tables[-1][1].append([])
        elif tag in ("td", "th") and page.tables and page.tables[-1][1]:
            page.tables[-1][1][-1].append("")
        if tag in ("table", "tr", "td", "th"):
            self._in_cell = tag in ("td", "th") and bool(page.tables and page.tables[-1][1])

    def handle_endtag(self, tag: str) -> None:
        self._meet(tag)
        self._in_cell &= tag not in ("td", "th", "table")
        self._in_style = False

    def handle_data(self, data: str) -> None:
        if not self._in_style:
            self.runs[-1].append(data)
        if self._in_cell:
            self.page.tables[-1][1][-1][-1] += data
