"""What is recorded of a file of rows, when it is written and when it is read."""

from enginecompare.base.stored import Stored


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
