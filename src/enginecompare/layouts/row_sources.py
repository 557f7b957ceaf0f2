"""What is recorded of a file of rows, and of the rows that a panel is scored against."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import JsonValue

from enginecompare.base.jsonio import Json
from enginecompare.base.stored import Stored
from enginecompare.base.windows import Window


class RowFile(Stored):
    """A window's rows as they were written."""

    sha256: str
    bytes: int
    dtype: str
    width: int
    """Values in a row."""


class RowSource(Stored):
    """A window's rows as they were read for scoring."""

    path: str = ""
    sha256: str
    layout: str
    dtype: str | None = None
    values_tensor: str | None = None
    rows_source: str | None = None
    """What said which rows the file holds."""
    token_meta_checked: bool = False
    """Whether the file names the tokens that it was made from."""
    score_path: str | None = None
    dropped_columns: int = 0
    """This many columns were padding beyond the vocabulary, and were cut."""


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
