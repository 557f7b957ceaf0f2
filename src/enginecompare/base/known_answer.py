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
            computed = self.compute()
        except Exception as error:  # a broken library fails this check, and the others still run
            return f"{type(error).__name__}: {error}"
        return None if self._agrees(computed, self.expected) else f"found {computed!r}, expected {self.expected!r}"

    def _agrees(self, computed: object, expected: object) -> bool:
        if isinstance(computed, list) and isinstance(expected, list):
            return len(computed) == len(expected) and all(map(self._agrees, computed, expected))
        if isinstance(computed, float) and isinstance(expected, float):
            return math.isclose(computed, expected, rel_tol=0, abs_tol=self.tolerance)
        return computed == expected
