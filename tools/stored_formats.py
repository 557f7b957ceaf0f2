"""Every stored format, and the tables of their fields for docs/formats.md."""

import dataclasses
import inspect
import json
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Annotated, Literal, get_args, get_origin

from pydantic import BaseModel

from enginecompare import workflow
from enginecompare.base.stored import Format, field_meanings
from enginecompare.blocks.registry import BUILT_IN_BLOCKS
from enginecompare.client.request import Request

PLAIN_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def subclasses(kind):
    for subclass in kind.__subclasses__():
        yield subclass
        yield from subclasses(subclass)


@cache
def stored_formats():
    """By the value of `schema`."""
    for module in iter_modules(workflow.__path__, f"{workflow.__name__}."):
        import_module(module.name)
    ours = (kind for kind in subclasses(Format) if kind.__module__.startswith("enginecompare."))
    return dict(sorted({kind.schema_label(): kind for kind in ours if hasattr(kind, "format_name")}.items()))


def type_of(annotation, records):
    """In words. Each record that it mentions is added to `records`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return type_of(arguments[0], records)
    if origin is Literal:
        return ", ".join(f"`{json.dumps(value)}`" for value in arguments)
    if origin in (list, tuple):
        return f"list of {type_of(arguments[0], records)}"
    if origin is dict:
        return f"table of {type_of(arguments[1], records)}"
    if arguments:
        options = " or ".join(dict.fromkeys(type_of(argument, records) for argument in arguments))
        return options.replace("integer or number", "number")
    if dataclasses.is_dataclass(annotation):
        return "object with " + ", ".join(f"`{field.name}`" for field in dataclasses.fields(annotation))
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        records.append(annotation)
        return f"[{annotation.__name__}](#{annotation.__name__.lower()})"
    return PLAIN_TYPES.get(annotation, "anything")


def one_line(text):
    return " ".join(text.split()).replace("|", "\\|")


def section(kind, records):
    kind.model_rebuild()
    about, fields = one_line(inspect.cleandoc(kind.__doc__)), dict(kind.model_fields)
    if issubclass(kind, Format):
        places = [place for block in BUILT_IN_BLOCKS for place in (*block.records, *block.derived)]
        paths = [f"in `{place.template}`" for place in places if place.kind is kind]
        about += " " + ", ".join([f"Schema `{kind.schema_label()}`", *paths]) + "."
    if issubclass(kind, Request) and kind is not Request:
        about += f" It has the fields of {type_of(Request, records)}, and these."
        fields = {name: field for name, field in fields.items() if name not in Request.model_fields}
    texts = field_meanings(kind)
    rows = ["| Field | Type | Meaning |", "|---|---|---|"]
    for name, field in fields.items():
        key = f"`{field.alias or name}`" if field.is_required() else f"`{field.alias or name}`?"
        rows.append(f"| {key} | {type_of(field.annotation, records)} | {one_line(texts.get(name, ''))} |")
    return "\n\n".join([f"### {kind.__name__}", about, "\n".join(rows)])


def field_tables():
    """Each format, followed by the records in it that have not been shown yet."""
    sections = {}

    def add(kind):
        if kind not in sections:
            sections[kind] = section(kind, inner := [])
            for record in inner:
                add(record)

    for kind in stored_formats().values():
        add(kind)
    return "\n\n".join(sections.values())
