"""What belongs to a machine and is never hashed: from a flag, an EC_* variable, ec.toml or the platform."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import platformdirs
from pydantic import Field, ValidationError

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json
from enginecompare.base.secrets import keep_secret, read_key
from enginecompare.protocol.bundle import protocol_folders
from enginecompare.protocol.fields import Record
from enginecompare.protocol.toml_file import TomlFile, validate

SETTINGS_FILE = "ec.toml"
_APP = "enginecompare"
_PLACES = ("cache_dir", "data_dir", "api_key_file")
_VARIABLES = (*_PLACES, "port")


class Settings(Record):
    """The settings of one machine, as in ec.toml."""

    format: Literal[1] = 1
    """The version of this file's format."""
    cache_dir: Path = Field(default_factory=lambda: platformdirs.user_cache_path(_APP))
    """Sources, checkouts and derived checkpoints. Hub downloads stay in the Hugging Face cache (HF_HOME)."""
    data_dir: Path = Field(default_factory=lambda: platformdirs.user_data_path(_APP))
    """For each run: rows of logits, prompts, reply text and engine logs."""
    port: int = Field(8001, ge=1, le=65_535)
    """Where a launched server listens, on 127.0.0.1."""
    api_key_file: Path | None = None
    """The key for servers that are given by URL. Without it, EC_API_KEY holds the key itself."""
    api_key_files: dict[str, Path] = {}
    """Key files by arm, for servers with different keys."""
    paths: dict[str, Path] = {}
    """By source: a folder or file to use in place of a download. Pinned hashes are still checked."""
    urls: dict[str, str] = {}
    """By arm: the URL of its running server."""
    programs: dict[str, Path] = {}
    """By name: a program that is not on PATH, such as `llama-server`."""
    deny: tuple[str, ...] = ()
    """Words that `ec verify` must not find in a run, such as names of people and machines."""

    def api_key(self, arm: str | None = None) -> str | None:
        if path := self.api_key_files.get(arm or "", self.api_key_file):
            return read_key(path)
        key = os.environ.get("EC_API_KEY", "")
        return keep_secret(key, "EC_API_KEY") if key.strip() else None


def load_settings(flags: Mapping[str, object] | None = None, protocol_folder: Path | None = None) -> Settings:
    """Settings from ec.toml in the user's configuration, beside the protocols in use, and here; later ones win."""
    values: Json = {}
    beside_protocols = protocol_folders(protocol_folder) if protocol_folder else []
    for folder in (platformdirs.user_config_path(_APP), *beside_protocols, Path.cwd()):
        if (folder / SETTINGS_FILE).is_file():
            file = TomlFile.read(folder / SETTINGS_FILE)
            for name, value in validate(Settings, file.values, [file]).model_dump(exclude_unset=True).items():
                value = _anchored(value, folder)
                values[name] = values.get(name, {}) | value if isinstance(value, dict) else value
    for name in _VARIABLES:
        given = (flags or {}).get(name)
        given = os.environ.get(f"EC_{name.upper()}") or None if given is None else given
        if given is not None:
            values[name] = _anchored(Path(str(given)), Path.cwd()) if name in _PLACES else given
    try:
        return Settings.model_validate(values)
    except ValidationError:
        raise InputError(
            f"The port (--port or EC_PORT) must be a number from 1 to 65535, not {values['port']!r}."
        ) from None


def _anchored(value: Any, folder: Path) -> Any:
    if isinstance(value, dict):
        return {key: _anchored(item, folder) for key, item in value.items()}
    return Path(os.path.normpath(folder / value.expanduser())) if isinstance(value, Path) else value


def hub_cache() -> Path:
    """The Hugging Face cache, found as huggingface_hub finds it."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)
