"""What a server says of itself. Only fields that are known, and that stay the same from one start to the next."""

from typing import Any

from enginecompare.engines.adapter import Endpoint
from enginecompare.engines.http import listed_models, only_model, optional_json
from enginecompare.engines.ollama.api import model_hash, ollama_version, show
from enginecompare.engines.sglang.info import server_info
from enginecompare.runs.door import Door, short_hash

OLLAMA_VERSION = "ollama"
"""Only an Ollama has this among its fields."""
_OF_A_MODEL = ("root", "max_model_len", "meta.n_params", "meta.size", "meta.n_vocab", "meta.n_ctx_train", "meta.n_embd")
_PROPERTIES = ("build_info", "model_path", "total_slots", "default_generation_settings.n_ctx")


def _at(document: Any, dotted: str) -> Any:
    for key in dotted.split("."):
        document = document.get(key) if isinstance(document, dict) else None
    return document


def self_description(endpoint: Endpoint, door: Door) -> dict[str, str | int]:
    entries = listed_models(optional_json(endpoint, "/v1/models"))
    model = (
        next((one for one in entries if one["id"] == endpoint.model), None) if endpoint.model else only_model(entries)
    )
    properties = optional_json(endpoint, "/props")
    template = _at(properties, "chat_template")
    found = {
        "version": _at(optional_json(endpoint, "/version"), "version"),
        **{name.rpartition(".")[2]: _at(model, name) for name in _OF_A_MODEL},
        **{name.rpartition(".")[2]: _at(properties, name) for name in _PROPERTIES},
        "chat_template": template and short_hash(template),
    }
    if _at(model, "owned_by") == "sglang":
        found["version"] = server_info(endpoint).get("version")
    elif not any(found.values()) and (version := ollama_version(endpoint)):
        name = endpoint.model or _at(model, "id")
        found = {"version": version, OLLAMA_VERSION: version, "model_hash": name and model_hash(show(endpoint, name))}
    return {
        name: value if isinstance(value, int) else door.name(value)
        for name, value in found.items()
        if value and isinstance(value, int | str)
    }
