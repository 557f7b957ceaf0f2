"""Keys that must reach a server and nothing else."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from enginecompare.base.errors import InputError
from enginecompare.base.text import printable, read_text

MASK = "<secret>"
# A shorter key, such as `none` or `1`, would be found in replies, figures and the names that a record is made of.
DISTINCT_CHARACTERS = 8
_MAX_KEY_BYTES = 16_384
_GIVEN_AS_A_KEY = re.compile(r"(?i)(bearer |(?:key|token|secret|password)[ =:]+|:(?=[^\s/:]+@))([^\s@&'\"]*[\w=])")

_stand_ins: dict[str, str] = {}
_names: set[str] = set()


def hide(text: str, shown_as: str = MASK) -> None:
    """Have `mask` replace a text from now on, also where it is spelt for JSON or a URL."""
    escaped = json.dumps(text)[1:-1]
    _stand_ins.update(dict.fromkeys((text, escaped, escaped.replace("/", "\\/"), quote(text, safe="")), shown_as))


def keep_secret(key: str, where: object) -> str:
    """Check a key, and hide it from now on."""
    key = key.strip()
    if not (key and key.isascii() and key.isprintable()):
        raise InputError(f"The API key in {where} must be one line of printable ASCII.")
    hide(key)
    return key


def never_mask(names: Iterable[str]) -> None:
    """A key that is also an arm's name, as `lm-studio` may be, only fills a field that some clients insist on."""
    _names.update(names)


def read_key(path: Path) -> str:
    return keep_secret(read_text(path, _MAX_KEY_BYTES), path)


def known_secrets(shortest: int = DISTINCT_CHARACTERS) -> list[str]:
    """Every spelling of each, longest first."""
    return sorted((text for text in _stand_ins if len(text) >= shortest and text not in _names), key=len, reverse=True)


def holds_secret(text: str) -> bool:
    return any(secret in text for secret in known_secrets() if _stand_ins[secret] == MASK)


def mask(text: str, shortest: int = DISTINCT_CHARACTERS) -> str:
    """With a `shortest` of 1, it is fit only for a server's errors and logs, which no figure rests on."""
    for spelling in known_secrets(shortest):
        text = text.replace(spelling, _stand_ins[spelling])
    return text


def for_terminal(message: str) -> str:
    """A short key is masked only where the message gives it as one."""
    return printable(_GIVEN_AS_A_KEY.sub(lambda found: found[1] + _stand_ins.get(found[2], found[2]), mask(message)))
