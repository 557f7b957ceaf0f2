"""The files of a package, taken from a reply."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

_HEADER = re.compile(r"(?:#{1,6}\s*)?(?:\*\*\s*)?FILE:(?:\*\*)?\s*`?([^\s`*]+)`?(?:\s*\*\*)?")
_OPENING_FENCE = re.compile(r"```\s*[\w+.-]*")
# No dots in folder names, so that no path can be both a file and a folder.
_PLAIN_PATH = re.compile(r"(?:[\w-]{1,100}/){1,8}[\w.-]{1,100}", re.ASCII)
_MAX_FILES = 200


@dataclass
class ReplyFiles:
    kept: dict[str, str] = field(default_factory=dict)
    ignored: list[tuple[str, str]] = field(default_factory=list)
    """Path and reason."""


def extract_files(text: str, package: str, only_file: str | None = None) -> ReplyFiles:
    """With `only_file`, a reply without headers gives that file as its first fenced block."""
    lines = text.replace("\r\n", "\n").split("\n")
    files = ReplyFiles()
    for path, body in _headed_blocks(lines):
        if body is None:
            files.ignored.append((path, "no complete fenced block"))
        elif reason := _refusal(path, package):
            files.ignored.append((path, reason))
        elif len(files.kept) == _MAX_FILES and path not in files.kept:
            files.ignored.append((path, "too many files"))
        else:
            files.kept[path] = body
    if only_file and not files.kept and not files.ignored:
        fence = next((index for index, line in enumerate(lines) if line.lstrip().startswith("```")), len(lines))
        if (body := _block_at(lines, fence)[0]) is not None:
            files.kept[only_file] = body
    return files


def as_reply(files: Mapping[str, str], header: str = "### FILE: {}") -> str:
    """The reply that gives these files."""
    return "\n".join(f"{header.format(path)}\n```python\n{body}```\n" for path, body in files.items())


def _headed_blocks(lines: list[str]) -> Iterator[tuple[str, str | None]]:
    index = 0
    while index < len(lines):
        header = _HEADER.fullmatch(lines[index].strip())
        index += 1
        if header:
            while index < len(lines) and not lines[index].strip():
                index += 1
            body, index = _block_at(lines, index)
            yield header[1], body


def _block_at(lines: list[str], start: int) -> tuple[str | None, int]:
    """The body of the block that opens at `start`, if it does and is closed, and the line to go on from."""
    if start == len(lines) or not _OPENING_FENCE.fullmatch(lines[start].strip()):
        return None, start
    for end in range(start + 1, len(lines)):
        if lines[end].lstrip().startswith("```"):
            return "".join(line + "\n" for line in lines[start + 1 : end]), end + 1
    return None, len(lines)


def _refusal(path: str, package: str) -> str | None:
    if path.startswith("/"):
        return "absolute path"
    if ".." in path.split("/"):
        return "path with .."
    if not path.endswith(".py"):
        return "not a .py file"
    if not path.startswith(f"{package}/"):
        return "outside the package"
    return None if _PLAIN_PATH.fullmatch(path) else "not a plain file name"
