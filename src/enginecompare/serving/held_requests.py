"""A connection that holds a finished request back, and then writes it in one piece."""

from collections.abc import Callable
from typing import Any


def hold_requests(pool: Any, before_write: Callable[[], None]) -> None:
    """Have a urllib3 pool call `before_write` when nothing is left to do for a request but to write its bytes.

    The libraries' own work then falls before the clock starts, however many threads compete for the interpreter.
    """

    class HeldConnection(pool.ConnectionCls):  # type: ignore[misc]
        def request(self, *arguments: Any, **options: Any) -> None:
            parts: list[bytes] = []
            self.send: Any = parts.append
            try:
                super().request(*arguments, **options)
            finally:
                del self.send
            whole = b"".join(parts)
            before_write()
            self.send(whole)

    pool.ConnectionCls = HeldConnection
