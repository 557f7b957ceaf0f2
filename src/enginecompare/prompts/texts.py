"""A text of any size, of which only as much is read as is asked for."""

import codecs
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.hashing import CHUNK_BYTES
from enginecompare.base.text import not_utf8, require_no_nul


@dataclass(frozen=True)
class Text:
    length: int
    """In characters."""
    head: Callable[[int], str]
    """Its first so many characters."""
    is_blank: bool = False

    @classmethod
    def of(cls, text: str) -> "Text":
        return cls(len(text), lambda count: text[:count], not text.strip())

    @classmethod
    def joined(cls, texts: Sequence["Text"], separator: str) -> "Text":
        def head(count: int) -> str:
            parts, length = [], 0
            for text in texts:
                if length <= count:
                    parts.append(text.head(count - length))
                    length += text.length + len(separator)
            return (separator.join(parts) + separator * (len(parts) < len(texts)))[:count]

        return cls(sum(text.length for text in texts) + len(separator) * (len(texts) - 1), head)

    def after(self, start: int) -> "Text":
        rest = Text(self.length - start, lambda count: self.head(start + count)[start:], self.is_blank)
        return Text.of(rest.head(rest.length)) if start and rest.length < CHUNK_BYTES else rest


def text_file(path: Path, where: object) -> Text:
    """With LF line ends. All of it is checked now, a piece at a time."""
    try:
        # Among CRLF line ends, a lone CR is part of the text.
        keeps_lone_returns = _holds_crlf(path)
        length, is_blank = 0, True
        for piece in _pieces(path, where, keeps_lone_returns):
            length, is_blank = length + len(piece), is_blank and not piece.strip()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error

    def head(count: int) -> str:
        pieces, held = [], 0
        for piece in _pieces(path, where, keeps_lone_returns):
            pieces.append(piece)
            if (held := held + len(piece)) >= count:
                break
        return "".join(pieces)[:count]

    return Text(length, head, is_blank)


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def _holds_crlf(path: Path) -> bool:
    last = b""
    for chunk in _chunks(path):
        if b"\r\n" in last + chunk:
            return True
        last = chunk[-1:]
    return False


def _pieces(path: Path, where: object, keeps_lone_returns: bool) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(json.detect_encoding(next(_chunks(path), b"")))()
    line, held_back = 1, ""
    for chunk in chain(_chunks(path), [b""]):
        try:
            text = held_back + decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            raise not_utf8(where, line + error.object.count(b"\n", 0, error.start)) from None
        require_no_nul(text, where)
        line += chunk.count(b"\n")
        # The LF that belongs to a last CR may come with the next chunk.
        text, held_back = (text[:-1], "\r") if chunk and text.endswith("\r") else (text, "")
        text = text.replace("\r\n", "\n")
        yield text if keeps_lone_returns else text.replace("\r", "\n")
