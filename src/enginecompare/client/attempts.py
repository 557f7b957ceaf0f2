"""How often a server has been sent each item, so that a later attempt has nonces which it has never seen."""

from pathlib import Path

from enginecompare.base.earlier import earlier_attempts
from enginecompare.base.files import append_durably
from enginecompare.base.hashing import fingerprint
from enginecompare.base.jsonio import MAX_JSON_BYTES
from enginecompare.base.text import read_text


class Attempts:
    def __init__(self, data: Path, audience: str) -> None:
        """`audience` names whoever may still have earlier prompts in a cache."""
        self.audience = audience
        self._log = data / "attempts" / f"{fingerprint(audience)[:16]}.log"
        self._counts = earlier_attempts(self._log)
        if self._log.is_file():
            self._counts.update(read_text(self._log, MAX_JSON_BYTES).split("\n"))

    def next(self, item: str) -> int:
        """The number of this attempt, from 1. It is on disk before anything is sent."""
        append_durably(self._log, f"\n{item}".encode())
        self._counts[item] += 1
        return self._counts[item]
