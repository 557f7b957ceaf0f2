"""What a checker says of a reply. It is published, so it holds no path, no timing and no word of the reply."""

import builtins
import re
from collections.abc import Mapping

from enginecompare.base.stored import Stored
from enginecompare.base.text import printable

_QUOTING = ("extracted", "reasoning_boxed", "gold", "first_error", "first_exception", "path")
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
    """If the reply is unchecked, this says why."""
    words: int | None = None
    required_words: int | None = None
    ratio: float | None = None
    """For prose, this is the number of words over the number that was asked for."""

    @property
    def is_unchecked(self) -> bool:
        return self.status == "unchecked"

    def published(self) -> "ReplyCheck":
        """With `<text>` for whatever quotes the reply or the task's answer."""
        return ReplyCheck.model_validate(_without_quotes(self.as_json()))


def _without_quotes(details: Details) -> Details:
    def shown(name: str, value: object) -> object:
        if isinstance(value, list):
            return list(map(_without_quotes, value))
        is_harmless = (
            not value or _NUMBER.fullmatch(str(value)) or (name == "first_exception" and value in dir(builtins))
        )
        return value if is_harmless or name not in _QUOTING else "<text>"

    return {name: shown(name, value) for name, value in details.items()}


def excerpt(text: str, most: int = 100) -> str:
    return printable(text if len(text) <= most else text[: most - 1] + "…")
