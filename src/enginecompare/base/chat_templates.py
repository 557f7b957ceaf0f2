"""Chat templates, rendered as transformers renders them."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json

# A template that prints the date must not make the prompt set depend on the day of its build.
_DATE = datetime(2026, 1, 15)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


@cache
def _compiled(template: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": _DATE.strftime}
    return environment.from_string(template)


def render_chat(template: str, owner: str, messages: Sequence[Json], variables: Mapping[str, object]) -> str:
    """The prompt for the next reply. `owner` names the template in an error."""
    given = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": True}
    try:
        return _compiled(template).render(given | dict(variables))
    except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise InputError(f"The chat template of {owner} cannot be rendered: {error}") from error


def template_variables(special_tokens: Mapping[str, str], thinking: bool | None) -> dict[str, object]:
    return {**special_tokens, **({} if thinking is None else {"enable_thinking": thinking})}


def chat_joints(
    template: str, owner: str, special_tokens: Mapping[str, str], thinking: bool | None, roles: Sequence[str]
) -> list[str]:
    """What the template puts before, between and after messages of those roles."""
    markers = [f"MESSAGE{number}MARKER" for number in range(len(roles))]
    messages = [{"role": role, "content": marker} for role, marker in zip(roles, markers, strict=True)]
    text = render_chat(template, owner, messages, template_variables(special_tokens, thinking))
    any_marker = "|".join(markers)
    if re.findall(any_marker, text) != markers:
        raise InputError(f"The chat template of {owner} does not hold each message exactly once.")
    return re.split(any_marker, text)
