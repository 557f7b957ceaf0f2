"""Waiting for a rate limit, and giving up where that cannot help."""

import time
from collections.abc import Sequence

from enginecompare.base.console import format_duration, note
from enginecompare.base.errors import MachineError
from enginecompare.base.text import counted
from enginecompare.client.reply import Reply
from enginecompare.client.server_fields import NO_QUOTA
from enginecompare.engines.http import LONGEST_WAIT_S

_FIRST_WAIT_S = 1.0
# Most limits count by the minute.
_LONGEST_BACKOFF_S = 64.0
_MOST_WAITS = 7
_TRIES_WITHOUT_GAIN = 4
_CLOCK_SLACK_S = 0.05


class RateLimit:
    """That of one server."""

    def __init__(self, label: str) -> None:
        self._label, self._resumed = label, 0.0
        self._admitted: list[int] = []
        """How many requests got through in each try since a whole group last did."""

    def wait_out(self, replies: Sequence[Reply]) -> float | None:
        limited = [reply for reply in replies if reply.is_rate_limited]
        if not limited:
            self._admitted = []
            return None
        if all(reply.t_end < self._resumed for reply in limited):  # the last wait was for these too
            return 0.0
        self._admitted.append(len(replies) - len(limited))
        asked = max(reply.retry_after_s or 0.0 for reply in limited)
        if reason := self._why_hopeless(limited, asked, len(replies)):
            raise MachineError(
                f"The rate limit of {self._label} refuses its requests (HTTP 429): {reason}\nWhat was finished is"
                " saved, and the same command goes on from there."
            )
        # Retry-After says when there is room for one more request, which may not be room for a group.
        backoff = max(_FIRST_WAIT_S, asked if len(replies) > 1 else 0.0) * 2 ** (len(self._admitted) - 1)
        seconds: float = max(asked, min(backoff, _LONGEST_BACKOFF_S)) + _CLOCK_SLACK_S
        note(f"  {self._label} has reached its rate limit (HTTP 429). Waiting {format_duration(seconds)}.")
        time.sleep(seconds)
        self._resumed = time.monotonic()
        return seconds

    def _why_hopeless(self, limited: Sequence[Reply], asked_s: float, group: int) -> str | None:
        if any(str(reply.error).endswith(NO_QUOTA) for reply in limited):
            return f"{NO_QUOTA}, and waiting does not help. Add credit, or use another key."
        if asked_s > LONGEST_WAIT_S:
            return f"it asks for a wait of {format_duration(asked_s)}. Come back then, or have the limit raised."
        waits, latest = len(self._admitted) - 1, self._admitted[-_TRIES_WITHOUT_GAIN:]
        is_stuck = asked_s and latest[0] and latest == [latest[0]] * _TRIES_WITHOUT_GAIN
        if waits < _MOST_WAITS and not is_stuck:
            return None
        if most := max(self._admitted):
            return (
                f"after {counted(waits, 'wait')}, at most {most} of a group of {group} got through. Declare fewer"
                " requests at once, or have the limit raised."
            )
        return (
            f"none got through after {counted(waits, 'wait')}. The quota may be used up, or one request may hold more"
            " tokens than the limit allows."
        )
