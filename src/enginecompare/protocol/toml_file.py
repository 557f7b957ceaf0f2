"""TOML files whose mistakes are reported with the file, the line and the nearest valid name."""

import re
import sys
import typing
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json
from enginecompare.base.text import decode_text, read_bytes, unknown_name

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_TOML_BYTES = 4_000_000

Key = tuple[str | int, ...]
Problem = tuple[Key, str]
ModelT = TypeVar("ModelT", bound=BaseModel)

_TABLE = re.compile(r"\s*(\[\[?)([^\[\]=,]+)\]\]?\s*(#.*)?$")
_ASSIGNMENT = re.compile(r"""\s*((?:"[^"]*"|[\w.\s-])+)=""")


def parse_toml(data: bytes, where: object) -> Json:
    text = decode_text(data, where)
    try:
        return dict(tomllib.loads(text))
    except RecursionError:
        raise InputError(f"{where} is nested too deeply.") from None
    except ValueError as error:
        line = re.search(r"at line (\d+)", str(error))
        culprit = text.split("\n")[int(line[1]) - 1].strip() if line else ""
        hint = ""
        if re.search("[\u2018\u2019\u201c\u201d\xa0]", culprit):
            hint = " It holds typographic quotes or a no-break space: use plain ones."
        elif re.search(r'(?<![\w"])\d+[kKmM]\b', culprit):
            hint = ' A size with a suffix needs quotes, as in "8k".'
        raise InputError(
            f"{where} is not valid TOML: {error}.{hint}" + (f"\n    {culprit[:200]}" if culprit else "")
        ) from None


@dataclass(frozen=True)
class TomlFile:
    path: Path
    data: bytes
    values: Json

    @classmethod
    def read(cls, path: Path) -> "TomlFile":
        data = read_bytes(path, MAX_TOML_BYTES)
        return cls(path, data, parse_toml(data, path))

    def keys_by_line(self) -> Iterator[tuple[int, Key]]:
        table: Key = ()
        entries: dict[Key, int] = {}
        for number, line in enumerate(decode_text(self.data, self.path).split("\n"), 1):
            if header := _TABLE.match(line):
                table = _split_key(header[2])
                if header[1] == "[[":
                    entries[table] = entries.get(table, -1) + 1
                    table = (*table, entries[table])
                yield number, table
            elif assignment := _ASSIGNMENT.match(line):
                yield number, (*table, *_split_key(assignment[1]))


def _split_key(text: str) -> Key:
    return tuple(part.strip('"') for part in re.findall(r'"[^"]*"|[\w-]+', text))


def problems_error(files: Sequence[TomlFile], problems: Iterable[Problem]) -> InputError:
    """One error for all problems, each placed in the first of the files that spells the most of its key."""
    places = [(file.path, number, key) for file in files for number, key in file.keys_by_line()]
    lines = []
    for key, message in dict.fromkeys(problems):
        spelt = [place for place in places if place[2] == key[: len(place[2])]]
        spelt = spelt or [place for place in places if key and place[2][: len(key)] == key][:1]
        path, number, _ = max(spelt, key=lambda place: len(place[2])) if spelt else (files[0].path, 0, ())
        dotted = ".".join(map(str, key))
        lines.append(f"{path}{f', line {number}' if number else ''}: {dotted + ': ' if dotted else ''}{message}")
    return InputError("\n".join(lines[:20]))


def validate(model: type[ModelT], values: Json, files: Sequence[TomlFile]) -> ModelT:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        # A misspelt key also makes the right one missing: say the useful thing first.
        details = sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        raise problems_error(files, (_problem(model, values, dict(detail)) for detail in details)) from None


def _problem(model: type[BaseModel], values: Any, detail: Json) -> Problem:
    key: list[str | int] = []
    owners = [model]
    for position, part in enumerate(detail["loc"]):
        last = position == len(detail["loc"]) - 1
        present = (isinstance(values, list) and isinstance(part, int)) or (isinstance(values, dict) and part in values)
        if present or (last and detail["type"] == "missing"):
            key.append(part)
        if last:
            break
        if not present:  # pydantic's name for a member of a union
            owners = [owner for owner in owners if part in _kinds(owner)] or owners
            continue
        values = values[part]
        if len(owners) == 1 and part in owners[0].model_fields:
            owners = list(_models_in(owners[0].model_fields[part].annotation))
    return tuple(key), _message(detail, owners)


def _kinds(model: type[BaseModel]) -> tuple[str, ...]:
    return typing.get_args(model.model_fields["kind"].annotation) if "kind" in model.model_fields else ()


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    arguments = typing.get_args(annotation)
    if not arguments and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in arguments:
        yield from _models_in(argument)


def _message(detail: Json, owners: list[type[BaseModel]]) -> str:
    context = detail.get("ctx", {})
    match detail["type"]:
        case "extra_forbidden":
            return unknown_name(
                "key", str(detail["loc"][-1]), [name for owner in owners for name in owner.model_fields]
            )
        case "missing":
            return "This key is required."
        case "union_tag_not_found":
            return "The key `kind` is required."
        case "union_tag_invalid":
            return unknown_name("kind", context["tag"], re.findall("'([^']+)'", context["expected_tags"]))
        case "literal_error" if detail["loc"] == ("format",) and not isinstance(detail["input"], int):
            return f"The format is a whole number without quotes, not {detail['input']!r:.80}."
        case "literal_error" if detail["loc"] == ("format",):
            return f"This ec reads formats 1 and 2, not {detail['input']!r}. A later format needs a later ec."
        case "literal_error":
            return unknown_name("value", str(detail["input"]), re.findall("'([^']+)'", context["expected"]))
        case "value_error":
            return f"{context['error']}."
        case "tuple_type":
            return f"Expected a list in square brackets, not {detail['input']!r:.80}."
    return f"{detail['msg']}; found {detail['input']!r:.80}."
