"""What a server says of itself. Only fields that are known, and that stay the same from one start to the next."""

import json
from contextlib import suppress
from typing import Any

from enginecompare.engines.adapter import Endpoint
from enginecompare.engines.http import listed_models, only_model, optional_text
from enginecompare.runs.door import Door, short_hash

_OF_A_MODEL = ("root", "max_model_len", "meta.n_params", "meta.size", "meta.n_vocab", "meta.n_ctx_train", "meta.n_embd")
_PROPERTIES = ("build_info", "model_path", "total_slots", "default_generation_settings.n_ctx")


def _page(endpoint: Endpoint, route: str) -> Any:
    with suppress(ValueError):
        return json.loads(optional_text(endpoint, route) or "")
    return None


def _at(document: Any, dotted: str) -> Any:
    for key in dotted.split("."):
        document = document.get(key) if isinstance(document, dict) else None
    return document


def self_description(endpoint: Endpoint, door: Door) -> dict[str, str | int]:
    entries = listed_models(_page(endpoint, "/v1/models"))
    model = (
        next((one for one in entries if one["id"] == endpoint.model), None) if endpoint.model else only_model(entries)
    )
    properties = _page(endpoint, "/props")
    template = _at(properties, "chat_template")
    found = {
        "version": _at(_page(endpoint, "/version"), "version"),
        **{name.rpartition(".")[2]: _at(model, name) for name in _OF_A_MODEL},
        **{name.rpartition(".")[2]: _at(properties, name) for name in _PROPERTIES},
        "chat_template": template and short_hash(template),
    }
    return {
        name: value if isinstance(value, int) else door.name(value)
        for name, value in found.items()
        if value and isinstance(value, int | str)
    }
