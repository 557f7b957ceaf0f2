"""The files through which the driver and the plugin talk, in two folders that both can see.

The driver registers a prompt under the hash of its tokens, with the rows it wants and a ticket that is new for every
attempt. All that the plugin writes about it is named by that ticket, so nothing older can be mistaken for it.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

REGISTRY_VARIABLE = "EC_CAPTURE_REGISTRY"
OUT_VARIABLE = "EC_CAPTURE_OUT"
EVENTS_FILE = "events.jsonl"
"""What concerns no ticket: each process that loads the plugin, each hook armed or refused, each stray error."""

Array = NDArray[Any]


def prompt_sha256(tokens: Array) -> str:
    return hashlib.sha256(tokens.astype("<u4").tobytes()).hexdigest()


def entry_path(registry: Path, sha256: str) -> Path:
    return registry / f"{sha256}.json"


@dataclass(frozen=True)
class TicketFiles:
    out: Path
    ticket: str

    @property
    def rows(self) -> Path:
        """The wanted rows in their order, as bare values of the type that the receipt names."""
        return self.out / f"{self.ticket}.rows"

    @property
    def receipt(self) -> Path:
        """Written last."""
        return self.out / f"{self.ticket}.receipt.json"

    @property
    def errors(self) -> Path:
        return self.out / f"{self.ticket}.errors.jsonl"


def make_readable(path: Path) -> None:
    """A container writes as root, with any umask."""
    with suppress(OSError):
        path.chmod(0o644)


def append_line(path: Path, content: dict[str, Any]) -> None:
    with path.open("a") as file:
        file.write(json.dumps(content) + "\n")
    make_readable(path)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A last line that has no end yet is left out."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.is_file() else []
