"""A protocol and its settings, written a table at a time so that comments can stand between them."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import tomlkit

from enginecompare.base.console import note
from enginecompare.base.files import write_atomic
from enginecompare.protocol.secrets import secrets_in_command
from enginecompare.sources.gguf_header import is_gguf

_LONGEST_LINE = 200


def _inline(value: object) -> object:
    if isinstance(value, list) and len(str(value)) > _LONGEST_LINE:
        return tomlkit.array(tomlkit.item(value).as_string()).multiline(True)
    if not isinstance(value, dict):
        return value
    table = tomlkit.inline_table()
    table.update({key: _inline(item) for key, item in value.items()})
    return table


def _keys(values: Mapping[str, object]) -> str:
    return tomlkit.dumps({key: _inline(value) for key, value in values.items() if value is not None})


@dataclass
class Draft:
    """The two files that are being written."""

    folder: Path
    text: str = ""

    places: dict[str, dict[str, str]] = field(default_factory=lambda: {"paths": {}, "urls": {}, "secret_files": {}})
    secrets: dict[str, str] = field(default_factory=dict)
    """By name: the keys that were taken out of commands."""
    _path_names: dict[str, str] = field(default_factory=dict)

    def open_with(self, comment: str, **values: object) -> None:
        """The keys before the first table, which are known only at the end."""
        self.text = comment + _keys(values) + self.text

    def section(self, comment: str) -> None:
        if self._follows_comment:  # the last section has stayed empty
            self.text = self.text.rpartition("\n#")[0]
        self.text += "\n" + "".join(f"# {line}\n" for line in comment.split("\n"))

    def table(self, *path: str, **values: object) -> None:
        self._add(f"[{tomlkit.key(path).as_string()}]", values)

    def list_entry(self, name: str, **values: object) -> None:
        self._add(f"[[{name}]]", values)

    @property
    def _follows_comment(self) -> bool:
        return self.text.rstrip().rpartition("\n")[2].startswith("# ")

    def _add(self, header: str, values: Mapping[str, object]) -> None:
        self.text += ("" if self._follows_comment else "\n") + f"{header}\n{_keys(values)}"

    def local_source(self, key: str, path: Path, include: list[str] | None = None) -> None:
        self.places["paths"][key] = self._place_of(path.expanduser())
        self.table("sources", key, kind="local", include=include)

    def _place_of(self, path: Path) -> str:
        """For ec.toml: relative if it is nearby, so that a repository can be moved whole."""
        # In the Hub's cache a GGUF is a link to a file without its name, and without its other parts beside it.
        path = path.parent.resolve() / path.name if is_gguf(path) else path.resolve()
        return os.path.relpath(path, self.folder.resolve()) if path.is_relative_to(Path.cwd().resolve()) else str(path)

    def portable_command(self, name: str, words: Sequence[str]) -> list[str]:
        """Each word that is a path of this machine goes to ec.toml, and leaves a placeholder."""
        portable = list(words)
        for index, word in enumerate(words):
            # A bare word is taken for a file only if it is a GGUF or a template, which no other value looks like.
            match = re.fullmatch(r"([\w-]+=)?(~?/.+?|.+\.(?:gguf|jinja))(:[\d.]+)?", word)
            if match and (path := Path(match[2]).expanduser()).exists():
                place = match[2] if match[2][0] in "~/" else self._place_of(path)
                # One path has one name, or arms that share it would seem to differ. Links are not followed: those of
                # two virtual environments lead to one Python.
                key = self._path_names.setdefault(place, f"{name}-{index}")
                self.places["paths"][key] = place
                portable[index] = f"{match[1] or ''}{{path:{key}}}{match[3] or ''}"
        return portable

    def without_secrets(self, arm: str, words: Sequence[str]) -> list[str]:
        """Each key goes to a file of its own, and leaves its name."""
        for number, key in enumerate(dict.fromkeys(secrets_in_command(words)), 1):
            name = re.sub(r"\W", "_", f"KEY_{number}_OF_{arm}")
            self.secrets[name], self.places["secret_files"][name] = key, f".secrets/{name}"
            words = [word.replace(key, f"{{secret:{name}}}") for word in words]
        return list(words)

    def write_secrets(self) -> None:
        for name, key in self.secrets.items():
            path = self.folder / self.places["secret_files"][name]
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomic(path.with_name(".gitignore"), b"*\n")
            write_atomic(path, key.encode())
            path.chmod(0o600)
            note(f"A protocol is published, so the key in that command went to {path}.")

    def settings(self) -> str:
        comment = "# Where things are on this machine. Unlike the protocol, this file is never hashed or published."
        return f"{comment}\n\n{tomlkit.dumps({name: table for name, table in self.places.items() if table})}"
