"""Texts and records from the files that people keep them in. Only as much of a text is read as is asked for."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import webencodings

from enginecompare.base.errors import InputError
from enginecompare.base.files import plain_suffix, unpacked
from enginecompare.base.hashing import CHUNK_BYTES
from enginecompare.base.jsonio import Json, parse_json
from enginecompare.base.text import decode_text, not_utf8, require_no_nul, unknown_name
from enginecompare.protocol.tasks import Split
from enginecompare.protocol.toml_file import parse_toml


@dataclass(frozen=True)
class Text:
    length: int
    """In characters."""
    pieces: Callable[[], Iterable[str]]
    """Reads it from its start."""
    is_blank: bool = False

    @classmethod
    def of(cls, text: str) -> "Text":
        return cls(len(text), lambda: [text], not text.strip())

    @classmethod
    def joined(cls, texts: Sequence["Text"], separator: str) -> "Text":
        def pieces() -> Iterator[str]:
            for number, text in enumerate(texts):
                yield separator * bool(number)
                yield from text.pieces()

        return cls(sum(text.length for text in texts) + len(separator) * (len(texts) - 1), pieces)

    def part(self, start: int, stop: int) -> "Text":
        def pieces() -> Iterator[str]:
            passed = 0
            for piece in self.pieces():
                yield piece[max(0, start - passed) : stop - passed]
                if (passed := passed + len(piece)) >= stop:
                    return

        return Text(min(stop, self.length) - start, pieces, self.is_blank)

    def head(self, count: int) -> str:
        return "".join(self.part(0, count).pieces())

    def after(self, start: int) -> "Text":
        rest = self.part(start, self.length)
        return Text.of(rest.head(rest.length)) if start and rest.length < CHUNK_BYTES else rest

    def passages(self, size: int) -> Iterator[str]:
        """All of it, in parts of up to so many characters. Each ends with a line if it can, or else before a space."""
        held = ""
        for piece in self.pieces():
            held, start = held + piece, 0
            while len(held) - start > size:
                reach = start + size // 2 + 1, start + size
                stop = held.rfind("\n", *reach) + 1 or max(0, held.rfind(" ", *reach)) or start + size
                yield held[start:stop]
                start = stop
            held = held[start:]
        yield held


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

    return Text(length, partial(_pieces, path, where, keeps_lone_returns), is_blank)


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
    decoder = webencodings.IncrementalDecoder("utf-8", errors="strict")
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


MAX_RECORD_FILE_BYTES = 1_000_000_000

QUESTION_FIELDS = ("text", "prompt", "content", "question", "instruction", "problem", "input", "body", "query")
CHAT_FIELDS = ("messages", "conversations", "conversation", "dialog", "dialogue", "chat", "contents", "turns")
TEXT_FIELDS = (*QUESTION_FIELDS[:-1], CHAT_FIELDS[0])
"""Those that may hold a document."""
_LIST_FIELDS = ("data", "rows", "records", "items", "examples", "prompts", "questions")
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_MAX_TITLE_LINES = 20


@dataclass(frozen=True)
class TextRecord:
    fields: Json
    """With lower-case names."""
    file: str
    index: int
    """Among the file's records, from 0."""
    place: str
    """File and line, for messages."""

    def get(self, name: str) -> Any:
        if field_key(name) not in self.fields:
            raise InputError(f"{self.place}: {unknown_name('field', name, self.fields)}")
        return self.fields[field_key(name)]

    def text(self, field: str | None) -> str:
        """A plain text file has only its text, whatever field is asked for."""
        names = [field] if field and holds_records(self.file) else [name for name in TEXT_FIELDS if name in self.fields]
        names = names or list(self.fields)
        if not names:
            raise InputError(f"{self.place}: this record is empty. Give it a text, or remove it.")
        if len(names) > 1:
            raise InputError(f"{self.place}: which field holds the text? Name one of {', '.join(names)} with `field`.")
        value = self.get(names[0])
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):  # a chat of one message
            value = value[0].get("content")
        if not isinstance(value, str):
            raise InputError(
                f"{self.place}: the field {names[0]!r} should hold text or one message, not {value!r:.60}."
            )
        return value.replace("\r\n", "\n")


def field_key(name: object) -> str:
    return str(name).strip().lower()


def split_text(record: TextRecord, split: Split) -> list[TextRecord]:
    """A plain text file as a record for each of its lines or paragraphs."""
    parts = re.split(r"\n\s*\n" if split == "paragraphs" else r"\n", record.text(None))
    return [
        TextRecord({"text": part}, record.file, index, f"{record.file}, {split[:-1]} {index + 1}")
        for index, part in enumerate(parts)
        if part.strip()
    ]


def holds_records(name: str) -> bool:
    return plain_suffix(name) in _READERS


def read_records(name: str, data: bytes, field: str | None = None) -> list[TextRecord]:
    """A record for each row or entry; any other file is one record with the field `text`."""
    reader, data = _READERS.get(plain_suffix(name)), unpacked(name, data, MAX_RECORD_FILE_BYTES)
    if reader is None:
        return [TextRecord({"text": decode_text(data, name)}, name, 0, name)]
    records = []
    for index, (place, entry) in enumerate(reader(name, data, field)):
        if isinstance(entry, list) and entry and all(isinstance(message, dict) for message in entry):
            entry = {"messages": entry}
        if not isinstance(entry, dict | str):
            raise InputError(
                f"{name}, {place}: a record is an object, a string or a list of messages, not {entry!r:.60}."
            )
        fields = {field_key(key): value for key, value in entry.items()} if isinstance(entry, dict) else {"text": entry}
        records.append(TextRecord(fields, name, index, f"{name}, {place}"))
    return records


Entries = Iterator[tuple[str, Any]]


def _numbered(entries: list[Any]) -> Entries:
    return ((f"record {number}", entry) for number, entry in enumerate(entries, 1))


def _json_entries(name: str, data: bytes, field: str | None) -> Entries:
    """A value on each line, or one for the whole file, whichever the file's ending claims."""
    text = decode_text(data, name)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    # Where one value is spread over the lines, the first only opens it.
    if len(lines) != 1 and not (lines and lines[0][1].rstrip().endswith(("[", "{", ",", ":"))) and not _is_array(text):
        yield from ((f"line {number}", parse_json(line, f"{name}, line {number}")) for number, line in lines)
        return
    whole = parse_json(text, name)
    listed = _list_in(name, whole, field) if isinstance(whole, dict) else whole
    yield from _numbered(listed) if isinstance(listed, list) else [(f"line {lines[0][0]}", whole)]


def _is_array(text: str) -> bool:
    """Whether it is one array, and not one on each line."""
    first, _, rest = text.strip().partition("\n")
    return first.startswith("[") and not (first.rstrip().endswith("]") and rest.lstrip().startswith("["))


def _list_in(name: str, whole: Json, field: str | None) -> list[Any] | None:
    """The records of an object that only wraps them. One that has a text or messages is a record itself."""
    lists = {field_key(key): value for key, value in whole.items() if isinstance(value, list)}
    if set(map(field_key, whole)) & {*QUESTION_FIELDS, *CHAT_FIELDS, field_key(field)}:
        return None
    names = [key for key in lists if key in _LIST_FIELDS] or list(lists if len(lists) == len(whole) else ())
    if not names:
        return None
    if len(names) > 1:
        raise InputError(f"{name} holds several lists ({', '.join(names)}). Save the one with the records by itself.")
    shared = {key: value for key, value in whole.items() if not isinstance(value, list | dict)}
    entries = ({"text": entry} if isinstance(entry, str) else entry for entry in lists[names[0]])
    return [shared | entry if isinstance(entry, dict) else entry for entry in entries]


def _toml_entries(name: str, data: bytes, field: str | None) -> Entries:
    shared = parse_toml(data, name)
    records = shared.pop("record", None)
    if not isinstance(records, list):
        raise InputError(f"{name} has no [[record]] tables.")
    return _numbered([shared | record for record in records])


def _parquet_entries(name: str, data: bytes, field: str | None) -> Entries:
    import pyarrow
    import pyarrow.parquet

    try:
        return _numbered(pyarrow.parquet.read_table(io.BytesIO(data)).to_pylist())
    except pyarrow.ArrowException as error:
        raise InputError(f"{name} is not a Parquet file: {error}") from error


def _find_header(name: str, lines: list[str], field: str | None) -> tuple[int, str]:
    """The header's index and the separator: the first line that names a text column, below any titles."""
    wanted = {field_key(field)} if field else {*QUESTION_FIELDS, *CHAT_FIELDS}
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        cells = {
            separator: next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            for separator in _SEPARATORS
        }
        named = [separator for separator in _SEPARATORS if wanted & set(map(field_key, cells[separator]))]
        if named:
            separator = max(named, key=lambda separator: len(cells[separator]))
            # With one column, nothing separates: a comma in a line is part of its text.
            return index, separator if len(cells[separator]) > 1 else _NO_SEPARATOR
    first = next((line for line in lines if line.strip()), "")
    raise InputError(
        f"{name} has no header line with a column named {field or 'text, prompt, question, messages or the like'};"
        f" it begins {first[:60]!r}. "
        "Add a header, or name the column with `field`."
    )


def _csv_entries(name: str, data: bytes, field: str | None) -> Entries:
    lines = decode_text(data, name).split("\n")
    csv.field_size_limit(MAX_RECORD_FILE_BYTES)
    start, separator = _find_header(name, lines, field)
    rows = csv.reader((line + "\n" for line in lines[start:]), delimiter=separator, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        header = [field_key(cell) for cell in next(rows)]
        if doubled := [cell for cell in header if cell and header.count(cell) > 1]:
            raise InputError(f"{name}, line {line}: two columns are named {doubled[0]!r}.")
        line = start + rows.line_num + 1
        for row in rows:
            cells = [cell.strip() for cell in row]
            if any(cells[len(header) :]):
                raise InputError(
                    f"{name}, line {line}: {len(cells)} cells under {len(header)} columns. Put text that holds "
                    f"{separator!r} in double quotes."
                )
            if any(cells) and list(map(field_key, cells)) != header:
                padded = cells + [""] * len(header)
                yield f"line {line}", {column: cell for column, cell in zip(header, padded, strict=False) if column}
            line = start + rows.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: a quote is not closed, or text follows it ({error}).") from error


_READERS = {
    ".csv": _csv_entries,
    ".tsv": _csv_entries,
    ".json": _json_entries,
    ".jsonl": _json_entries,
    ".ndjson": _json_entries,
    ".parquet": _parquet_entries,
    ".toml": _toml_entries,
}
