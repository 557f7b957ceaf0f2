"""Records from the files that people keep text and prompts in."""

import csv
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json, parse_json
from enginecompare.base.text import decode_text, unknown_name
from enginecompare.protocol.toml_file import parse_toml

MAX_RECORD_FILE_BYTES = 1_000_000_000

TEXT_FIELDS = ("text", "prompt", "content", "question", "instruction", "problem", "input", "body", "messages")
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
        if _key(name) not in self.fields:
            raise InputError(f"{self.place}: {unknown_name('field', name, self.fields)}")
        return self.fields[_key(name)]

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


def _key(name: object) -> str:
    return str(name).strip().lower()


def holds_records(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in _READERS


def read_records(name: str, data: bytes, field: str | None = None) -> list[TextRecord]:
    """A record for each row or entry; any other file is one record with the field `text`."""
    reader = _READERS.get(PurePosixPath(name).suffix.lower())
    if reader is None:
        return [TextRecord({"text": decode_text(data, name)}, name, 0, name)]
    records = []
    for index, (place, entry) in enumerate(reader(name, data, field)):
        if not isinstance(entry, dict | str):
            raise InputError(f"{name}, {place}: a record is an object or a string, not {entry!r:.60}.")
        fields = {_key(key): value for key, value in entry.items()} if isinstance(entry, dict) else {"text": entry}
        records.append(TextRecord(fields, name, index, f"{name}, {place}"))
    return records


Entries = Iterator[tuple[str, Any]]


def _numbered(entries: list[Any]) -> Entries:
    return ((f"record {number}", entry) for number, entry in enumerate(entries, 1))


def _json_entries(name: str, data: bytes, field: str | None) -> Entries:
    """One array, or a value on each line, whichever the file's ending claims."""
    text = decode_text(data, name)
    if text.lstrip().startswith("["):
        yield from _numbered(parse_json(text, name))
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"line {number}", parse_json(line, f"{name}, line {number}")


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
    wanted = {_key(field)} if field else set(TEXT_FIELDS)
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        cells = {
            separator: next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            for separator in _SEPARATORS
        }
        named = [separator for separator in _SEPARATORS if wanted & set(map(_key, cells[separator]))]
        if named:
            separator = max(named, key=lambda separator: len(cells[separator]))
            # With one column, nothing separates: a comma in a line is part of its text.
            return index, separator if len(cells[separator]) > 1 else _NO_SEPARATOR
    first = next((line for line in lines if line.strip()), "")
    raise InputError(
        f"{name} has no header line with a column named {' or '.join(sorted(wanted))}; it begins {first[:60]!r}. "
        "Add a header, or name the column with `field`."
    )


def _csv_entries(name: str, data: bytes, field: str | None) -> Entries:
    lines = decode_text(data, name).split("\n")
    csv.field_size_limit(MAX_RECORD_FILE_BYTES)
    start, separator = _find_header(name, lines, field)
    rows = csv.reader((line + "\n" for line in lines[start:]), delimiter=separator, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        header = [_key(cell) for cell in next(rows)]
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
            if any(cells) and list(map(_key, cells)) != header:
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
