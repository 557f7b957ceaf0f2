"""What the records of a protocol share."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, WithJsonSchema

from enginecompare.base.stored import field_meanings
from enginecompare.base.text import MAX_COUNT, parse_count

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
"""Of an arm, a label, a source or anything else whose name goes into a path."""


def _describe(schema: dict[str, Any], kind: type[BaseModel]) -> None:
    for name, text in field_meanings(kind).items():
        schema["properties"].get(name, {})["description"] = text


class Record(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True, json_schema_extra=_describe
    )

    def declared(self, *only: str) -> dict[str, JsonValue]:
        """The values that differ from their defaults: a key added in a later release changes no fingerprint."""
        return self.model_dump(
            mode="json", exclude_defaults=True, include=set(only) or None, exclude={"about", "public"}
        )


def _count(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a whole number, not true or false")
    return parse_count(value) if isinstance(value, str) else value


Count = Annotated[
    int,
    Field(ge=1, le=MAX_COUNT),
    BeforeValidator(_count),
    WithJsonSchema({"title": "count", "type": ["integer", "string"], "minimum": 1, "pattern": "^[0-9_]+ ?[kKmM]?$"}),
]
Seed = Annotated[int, Field(ge=0)]
Name = Annotated[str, Field(pattern=f"^{NAME.pattern}$")]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Scalar = bool | int | float | str


def false_is_none(value: Any) -> Any:
    """For a table that is there by default. TOML has no null."""
    return None if value is False else value
