"""File patterns: `*` and `?` stay within a folder, `**` crosses folders."""

import re
from collections.abc import Iterable
from pathlib import Path

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """The names that match: pattern by pattern, and sorted within each."""
    ordered = sorted(names)
    matched: dict[str, None] = {}
    for pattern in patterns:
        parts = re.split(r"(\*\*/|\*\*|\*|\?)", pattern)
        expression = re.compile("".join(_WILDCARDS.get(part, re.escape(part)) for part in parts), re.DOTALL)
        matched |= dict.fromkeys(filter(expression.fullmatch, ordered))
    return list(matched)


def has_wildcard(pattern: str) -> bool:
    return any(wildcard in pattern for wildcard in _WILDCARDS)


def visible_files(folder: Path) -> list[str]:
    """Every file below a folder, less those that systems and editors hide there."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(name.as_posix() for name in names if not any(map(_is_hidden, name.parts)))


def _is_hidden(part: str) -> bool:
    return part.startswith((".", "~$")) or part in ("__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini")
