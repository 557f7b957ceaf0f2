"""A protocol and its settings, written line by line so that they keep their comments."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path


def toml_value(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {toml_value(item)}" for key, item in value.items() if item is not None) + " }"
    return json.dumps(value, ensure_ascii=False)


@dataclass
class Draft:
    """The two files that are being written."""

    folder: Path
    few_documents: bool = False
    lines: list[str] = field(default_factory=list)
    places: dict[str, dict[str, str]] = field(default_factory=lambda: {"paths": {}, "urls": {}})

    def section(self, comment: str) -> None:
        self.lines += ["", *(f"# {line}" for line in comment.split("\n"))]

    def table(self, name: str, **values: object) -> None:
        gap = [""] * (not self.lines[-1].startswith("# "))
        self.lines += [
            *gap,
            f"[{name}]",
            *(f"{key} = {toml_value(value)}" for key, value in values.items() if value is not None),
        ]

    def local_source(self, key: str, path: Path, include: list[str] | None = None) -> None:
        """Its place goes to ec.toml: relative if it is nearby, so that a repository can be moved whole."""
        path = path.expanduser().resolve()
        nearby = path.is_relative_to(Path.cwd().resolve())
        self.places["paths"][key] = os.path.relpath(path, self.folder.resolve()) if nearby else str(path)
        self.table(f"sources.{key}", kind="local", include=include)

    def portable_command(self, name: str, words: Sequence[str]) -> list[str]:
        """Each word that is a path of this machine goes to ec.toml, and leaves a placeholder."""
        portable = list(words)
        for index, word in enumerate(words):
            found = re.fullmatch(r"([\w-]+=)?(~?/.+)", word)
            if found and Path(found[2]).expanduser().exists():
                self.places["paths"][f"{name}-{index}"] = found[2]
                portable[index] = f"{found[1] or ''}{{path:{name}-{index}}}"
        return portable

    def settings(self) -> str:
        tables = (
            f"[{name}]\n" + "".join(f"{toml_value(k)} = {toml_value(v)}\n" for k, v in own.items())
            for name, own in self.places.items()
            if own
        )
        return (
            "# Where things are on this machine. Unlike the protocol, this file is never hashed or published.\n\n"
            + "\n".join(tables)
        )
