"""Strictly valid JSON out; JSON of bounded size and depth in."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from enginecompare.base.errors import InputError
from enginecompare.base.files import write_atomic
from enginecompare.base.text import read_text

Json = dict[str, Any]

MAX_JSON_BYTES = 256_000_000
MAX_JSON_DEPTH = 64

_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)
_BRACKET = re.compile(r"[\[\]{}]")


def strict(value: Any) -> Any:
    """`value` with what JSON cannot hold spelt out: infinities as strings that `float` reads, NaN as null."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value


def json_bytes(value: Any) -> bytes:
    text = json.dumps(strict(value), indent=1, ensure_ascii=False, allow_nan=False)
    # A server may send half a surrogate pair; backslashreplace writes it as the JSON escape it came from.
    return (text + "\n").encode(errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_atomic(path, json_bytes(value))


def parse_json(text: str, where: object) -> Any:
    depth = 0
    for bracket in _BRACKET.finditer(_STRING.sub("", text)):
        depth += 1 if bracket[0] in "[{" else -1
        if depth > MAX_JSON_DEPTH:
            raise InputError(f"{where} is nested more than {MAX_JSON_DEPTH} levels deep.")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = f", line {error.lineno}" if "\n" in text else ""
        raise InputError(f"{where}{line}: not valid JSON ({error.msg}).") from None
    except ValueError as error:
        raise InputError(f"{where}: not valid JSON ({error}).") from None


def read_json(path: Path) -> Any:
    return parse_json(read_text(path, MAX_JSON_BYTES), path)


def read_object(path: Path) -> Json:
    value = read_json(path)
    if not isinstance(value, dict):
        raise InputError(f"{path} should hold a JSON object, not {type(value).__name__}.")
    return value


@contextmanager
def expecting_layout(where: object, layout: str) -> Iterator[None]:
    """Turn a missing or mistyped field of a file that is being read into an error that names the file."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{where} is not {layout}: it lacks {error}.") from error
    except (TypeError, ValueError, IndexError, AttributeError, OverflowError) as error:
        raise InputError(f"{where} is not {layout}: {error}.") from error


def schema_label(name: str) -> str:
    """The `schema` of one of our formats. Every format is at its first version."""
    return f"engine-compare.{name}/1"


def require_schema(document: Json, name: str, where: object) -> None:
    found, wanted = str(document.get("schema")), schema_label(name)
    if found != wanted:
        later = found.partition("/")[0] == wanted.partition("/")[0]
        advice = " It was written by a later ec: upgrade to read it." if later else ""
        raise InputError(f"{where} has schema {found}, not {wanted}.{advice}")


def timestamp() -> str:
    return datetime.now().astimezone().strftime("%Y-%m-%dT%H:%M:%S%z")
