"""What a checker says of a reply. It is published, so it holds no path, no timing and no word of the reply."""

import re
from collections.abc import Mapping

from enginecompare.base.stored import Stored
from enginecompare.base.text import printable

_QUOTING = ("extracted", "reasoning_boxed", "gold", "first_error", "first_exception", "ignored")
_NUMBER = re.compile(r"-?[\d.,/]{1,12}")

Details = Mapping[str, object]
"""`status`, and whatever else one kind of checker tells."""


class ReplyCheck(Stored):
    """A checker's result. Each kind adds fields of its own, which the page on checkers lists."""

    kind: str
    status: str
    passed: bool | None
    """Null where the task has no pass mark, or the reply is unchecked."""
    content_had_think_close: bool = False
    reason: str = ""
    """Why it is unchecked."""
    words: int | None = None
    required_words: int | None = None
    ratio: float | None = None
    """Of prose: its words over those asked for."""

    @property
    def is_unchecked(self) -> bool:
        return self.status == "unchecked"

    def published(self, also: "ReplyCheck | None" = None) -> "ReplyCheck":
        """Without what quotes the reply or the task's answer, unless that is a number or `also` has it."""
        kept = also.model_fields_set if also else set()
        return ReplyCheck.model_validate(
            {
                name: value
                for name, value in self.as_json().items()
                if name not in _QUOTING or name in kept or not value or _NUMBER.fullmatch(str(value))
            }
        )


def excerpt(text: str, most: int = 100) -> str:
    return printable(text if len(text) <= most else text[: most - 1] + "…")
