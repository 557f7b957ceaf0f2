"""Keys that must reach a server and nothing else."""

import json
from pathlib import Path
from urllib.parse import quote

from enginecompare.base.errors import InputError
from enginecompare.base.text import read_text

MASK = "<secret>"
_MAX_KEY_BYTES = 16_384
_spellings: set[str] = set()


def keep_secret(key: str, where: object) -> str:
    """Check a key and have `mask` hide it from now on."""
    key = key.strip()
    if not (key and key.isascii() and key.isprintable()):
        raise InputError(f"The API key in {where} must be one line of printable ASCII.")
    escaped = json.dumps(key)[1:-1]
    _spellings.update((key, escaped, escaped.replace("/", "\\/"), quote(key, safe="")))
    return key


def read_key(path: Path) -> str:
    return keep_secret(read_text(path, _MAX_KEY_BYTES), path)


def mask(text: str) -> str:
    for spelling in sorted(_spellings, key=len, reverse=True):
        text = text.replace(spelling, MASK)
    return text


def authorization(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}
