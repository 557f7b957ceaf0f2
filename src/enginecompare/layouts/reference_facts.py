"""What is known of the rows that a panel's arms are scored against."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import JsonValue

from enginecompare.base.jsonio import Json
from enginecompare.base.stored import Stored
from enginecompare.base.windows import Window


class ReferenceFacts(Stored):
    """What a panel is scored against. A published teacher or reference sets more of these."""

    set_sha256: str | None = None
    model_revision: JsonValue = None
    manifest_sha256: str | None = None
    masks: dict[str, str] = {}
    teacher: str | None = None
    """The arm that gave the rows."""
    top_k: int | None = None
    """Entries in a row of a reference."""
    expect: Json = {}
    """The limits that a published reference brings, as it spells them."""
    paired_bar: Json = {}
    qualified: bool = False
    source: str | None = None
    vocab: int | None = None


@dataclass(frozen=True)
class RowSet:
    """A teacher's or a reference's folder, read."""

    windows: list[Window]
    files: dict[str, Path]
    """Each window's rows."""
    vocab: int | None
    facts: ReferenceFacts
    errors: list[str]
