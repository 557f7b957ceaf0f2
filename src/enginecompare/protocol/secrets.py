"""A protocol is published, so it names a secret as `{secret:NAME}` and never holds one."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import parse_qsl, unquote, urlsplit

from enginecompare.base.urls import SECRET_PARAMETER
from enginecompare.protocol.bundle import Bundle
from enginecompare.protocol.model import Arm
from enginecompare.protocol.toml_file import Key

SECRET_REFERENCE = re.compile(r"\{secret:([A-Za-z_]\w*)\}", re.ASCII)

# Neither `max_tokens` nor `eos_token` nor `api-key-file` is one.
_SECRET_NAME = re.compile(
    r"(?i:(api|access|secret)[-_]?key|(hf|hub|auth|access|api|admin)[-_]token|secret|password)$|^[A-Z\d_]+_(KEY|TOKEN)$"
)
_KEY_IN_A_PATH = re.compile(r"(?=[a-zA-Z]*\d)(?=\d*[a-zA-Z])[a-zA-Z\d]{20,}")
# Also inside one word, as with `sh -c`.
_ASSIGNMENT = re.compile(r"""(?=(?<![\w-])(?:(--[\w-]+)[= ]+|(\w+)=)["']?([^\s"']+))""")
# `EMPTY`, `dummy` and the like only fill the place of a key.
_SHORTEST_SECRET = 6

ValueT = TypeVar("ValueT")


def names_a_secret(name: str) -> bool:
    """Whether a flag, variable or setting of this name takes one."""
    return bool(_SECRET_NAME.search(name))


def named_secrets(bundle: Bundle) -> set[str]:
    return {name for data in bundle.files.values() for name in SECRET_REFERENCE.findall(data.decode(errors="replace"))}


def with_secrets(value: ValueT, secret: Callable[[str], str]) -> ValueT:
    """Texts, alone or in lists and tables, with each reference replaced by the secret that it names."""

    def filled(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: filled(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return type(item)(map(filled, item))
        return SECRET_REFERENCE.sub(lambda match: secret(match[1]), item) if isinstance(item, str) else item

    result: ValueT = filled(value)
    return result


def _is_literal(value: object) -> bool:
    """A reference has braces, and a shell's variable a dollar sign."""
    return isinstance(value, str) and len(value) >= _SHORTEST_SECRET and not value.startswith(("{", "$", "--"))


def _in_table(table: Mapping[str, object]) -> list[str]:
    return [str(value) for name, value in table.items() if names_a_secret(name) and _is_literal(value)]


def secrets_in_command(words: Sequence[str]) -> list[str]:
    assignments = _ASSIGNMENT.findall(" ".join(words))
    return [value for flag, variable, value in assignments if names_a_secret(flag or variable) and _is_literal(value)]


def _in_url(url: str) -> list[str]:
    try:
        parts = urlsplit(url)
    except ValueError:
        return []
    values = [value for name, value in parse_qsl(parts.query) if SECRET_PARAMETER.search(name)]
    return list(filter(_is_literal, [*values, unquote(parts.password or "")]))


def _in_arm(arm: Arm, config: str) -> dict[str, list[str]]:
    url = arm.url or ""
    return {
        "command": secrets_in_command(arm.command),
        "env": _in_table(arm.env),
        "settings": _in_table(arm.settings),
        "capture_settings": _in_table(arm.capture_settings),
        "config": secrets_in_command(config.splitlines()),
        "url": _in_url(url) + _KEY_IN_A_PATH.findall(url.partition("://")[2].partition("/")[2]),
    }


def literal_secrets(bundle: Bundle) -> Iterator[tuple[Key, str]]:
    """What the protocol holds where a key would stand, with the place of each."""
    protocol = bundle.protocol
    for name, arm in protocol.arms.items():
        for field, values in _in_arm(arm, bundle.text(arm.config) if arm.config else "").items():
            yield from ((("arms", name, field), value) for value in values)
    for name, source in protocol.sources.items():
        yield from ((("sources", name, "url"), value) for value in _in_url(getattr(source, "url", "")))
    for name in ("generated", "block_t", "block_l"):
        if part := getattr(protocol, name):
            yield from (((name, "extra_body"), value) for value in _in_table(part.extra_body))
