"""Strictly valid JSON out; JSON of bounded size and depth in."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from enginecompare.base.errors import InputError
from enginecompare.base.files import write_atomic
from enginecompare.base.text import read_text

Json = dict[str, Any]
"""For what comes from outside alone: a server's reply, an adapter's facts, a foreign file."""

MAX_JSON_BYTES = 256_000_000
MAX_JSON_DEPTH = 64

_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)
_BRACKET = re.compile(r"[\[\]{}]")


def strict(value: Any) -> Any:
    """`value` as JSON can hold it: records as objects, infinities as strings that `float` reads, NaN as null."""
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    if hasattr(value, "as_json"):
        return strict(value.as_json())
    return strict(vars(value)) if is_dataclass(value) else value


def json_bytes(value: Any, indent: int | None = 1) -> bytes:
    text = json.dumps(strict(value), indent=indent, ensure_ascii=False, allow_nan=False)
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
    from pydantic import ValidationError

    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        problem = f"it lacks {place!r}" if first["type"] == "missing" else f"{place}: {first['msg']}"
        raise InputError(f"{where} is not {layout}: {problem}.") from error
    except KeyError as error:
        raise InputError(f"{where} is not {layout}: it lacks {error}.") from error
    except (TypeError, ValueError, IndexError, AttributeError, OverflowError) as error:
        raise InputError(f"{where} is not {layout}: {error}.") from error


def timestamp() -> str:
    return datetime.now().astimezone().strftime("%Y-%m-%dT%H:%M:%S%z")
