"""What a check of the audit has to say."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Finding:
    id: str
    """The check's name, then after a colon what it was found in. It stays the same when the wording changes."""
    severity: Literal["caveat", "note"]
    """A caveat changes how the answer should be read; a note only informs."""
    text: str
    """A plain sentence with its figures, and what to do."""
    figures: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class NotRun:
    """A check that the records do not allow."""

    id: str
    reason: str
