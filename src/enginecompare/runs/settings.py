"""What belongs to a machine and is never hashed: from a flag, an EC_* variable, ec.toml or the platform."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import platformdirs
from pydantic import Field, ValidationError

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json
from enginecompare.base.secrets import DISTINCT_CHARACTERS, hide, keep_secret, read_key
from enginecompare.protocol.bundle import protocol_folders
from enginecompare.protocol.fields import Record
from enginecompare.protocol.toml_file import TomlFile, validate

SETTINGS_FILE = "ec.toml"
_APP = "enginecompare"
_PLACES = ("cache_dir", "data_dir", "api_key_file")
_VARIABLES = (*_PLACES, "port")
_KEY_VARIABLE = re.compile(r"(API_KEY|HF_TOKEN|HUB_TOKEN)$")


class Settings(Record):
    """The settings of one machine, as in ec.toml."""

    format: Literal[1] = 1
    """The version of this file's format."""
    cache_dir: Path = Field(default_factory=lambda: platformdirs.user_cache_path(_APP))
    """Sources, checkouts and derived checkpoints are kept here. Hub downloads stay in the Hugging Face cache
    (HF_HOME)."""
    data_dir: Path = Field(default_factory=lambda: platformdirs.user_data_path(_APP))
    """Each run's rows of logits, prompts, reply text and engine logs are kept here."""
    port: int = Field(8001, ge=1, le=65_535)
    """Where a launched server listens, on 127.0.0.1. Unless it is set, another is taken when this one is in use."""
    api_key_file: Path | None = None
    """This file holds the key for servers that are given by URL. Without it, EC_API_KEY holds the key itself."""
    api_key_files: dict[str, Path] = {}
    """An arm that is named here takes its key from this file."""
    secret_files: dict[str, Path] = {}
    """`{secret:NAME}` is read from the file that is given here for NAME, or else from the environment variable NAME."""
    paths: dict[str, Path] = {}
    """A source that is named here is taken from this folder or file, and not downloaded. Pinned hashes are still
    checked."""
    urls: dict[str, str] = {}
    """An arm that is named here is the server that is running at this URL."""
    programs: dict[str, Path] = {}
    """A program that is named here, such as `llama-server`, is taken from this path and not from PATH."""
    deny: tuple[str, ...] = ()
    """`ec verify` fails if a run holds any of these words, such as the names of people and machines."""

    def api_key(self, arm: str | None = None) -> str | None:
        if path := self.api_key_files.get(arm or "", self.api_key_file):
            return read_key(path)
        key = os.environ.get("EC_API_KEY", "")
        return keep_secret(key, "EC_API_KEY") if key.strip() else None

    def secret(self, name: str, arm: str | None = None) -> str:
        """What `{secret:NAME}` stands for. EC_API_KEY is the key that is sent to the arm, however it was given."""
        if path := self.secret_files.get(name):
            return read_key(path)
        value = self.api_key(arm) if name == "EC_API_KEY" else os.environ.get(name, "").strip()
        if not value:
            raise InputError(
                f"The secret {name} is not known: set the environment variable {name}, or put"
                f' `{name} = "FILE"` under [secret_files] in {SETTINGS_FILE}.'
            )
        return keep_secret(value, name)

    def learn_secrets(self, names: Iterable[str] = ()) -> None:
        """Have every key within reach masked, also one that this command does not send."""
        for path in filter(None, (self.api_key_file, *self.api_key_files.values())):
            with suppress(InputError):  # it is reported where it is needed
                read_key(path)
        for name in {*names, *self.secret_files}:
            with suppress(InputError):
                self.secret(name)
        for name, value in os.environ.items():
            if _KEY_VARIABLE.search(name) and len(value.strip()) >= DISTINCT_CHARACTERS:
                hide(value.strip())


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
