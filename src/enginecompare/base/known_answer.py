"""One computation, and the answer that it must give."""

import math
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class KnownAnswer:
    name: str
    compute: Callable[[], object]
    expected: object
    tolerance: float = 0.0
    """Absolute, for floats, also inside lists."""

    def failure(self) -> str | None:
        try:
            found = self.compute()
        except Exception as error:  # a broken library fails this check, and the others still run
            return f"{type(error).__name__}: {error}"
        return None if self._agrees(found, self.expected) else f"found {found!r}, expected {self.expected!r}"

    def _agrees(self, found: object, expected: object) -> bool:
        if isinstance(found, list) and isinstance(expected, list):
            return len(found) == len(expected) and all(map(self._agrees, found, expected))
        if isinstance(found, float) and isinstance(expected, float):
            return math.isclose(found, expected, rel_tol=0, abs_tol=self.tolerance)
        return found == expected
