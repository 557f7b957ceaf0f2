"""How often a server has been sent each item, so that a later attempt has nonces which it has never seen."""

from collections import Counter
from pathlib import Path

from enginecompare.base.files import append_durably
from enginecompare.base.hashing import fingerprint
from enginecompare.base.jsonio import MAX_JSON_BYTES, read_object
from enginecompare.base.text import read_text


class Attempts:
    def __init__(self, data: Path, audience: str) -> None:
        """`audience` names whoever may still have earlier prompts in a cache."""
        self.audience = audience
        totals = data / "attempts" / f"{fingerprint(audience)[:16]}.json"
        self._log = totals.with_suffix(".log")
        # Release 1.0.0 kept the totals in a file of their own.
        self._counts = Counter[str](read_object(totals) if totals.is_file() else {})
        if self._log.is_file():
            self._counts.update(read_text(self._log, MAX_JSON_BYTES).split("\n"))

    def next(self, item: str) -> int:
        """The number of this attempt, from 1. It is on disk before anything is sent."""
        append_durably(self._log, f"\n{item}".encode())
        self._counts[item] += 1
        return self._counts[item]
