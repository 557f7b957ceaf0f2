"""What a checkpoint's folder says about its tokenizer."""

from pathlib import Path

from enginecompare.base.jsonio import MAX_JSON_BYTES, Json, read_object
from enginecompare.base.text import read_text

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def _config(folder: Path, name: str = "tokenizer_config.json") -> Json:
    path = folder / name
    return read_object(path) if path.is_file() else {}


def special_tokens(folder: Path) -> dict[str, str]:
    config = _config(folder)
    tokens = {role: config.get(role) for role in _ROLES}
    return {role: token["content"] if isinstance(token, dict) else token for role, token in tokens.items() if token}


def end_ids(folder: Path) -> list[int]:
    """As the checkpoint names them for generating."""
    named = _config(folder, "generation_config.json").get("eos_token_id") or _config(folder, "config.json").get(
        "eos_token_id"
    )
    return [one for one in (named if isinstance(named, list) else [named]) if isinstance(one, int)]


def chat_template(folder: Path) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return read_text(path, MAX_JSON_BYTES)
    template = _config(folder).get("chat_template") or _config(folder, "chat_template.json").get("chat_template")
    if isinstance(template, list):
        return next((str(entry["template"]) for entry in template if entry["name"] == "default"), None)
    return None if template is None else str(template)
