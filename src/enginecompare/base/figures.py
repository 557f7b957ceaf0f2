"""How each kind of figure is written, the same in tables, findings and pages."""

import math
from collections.abc import Callable, Sequence

Spelling = Callable[[float], str]


def nats(value: float) -> str:
    """Three significant digits: divergences range from 1e-11 to 10."""
    if value == 0 or not math.isfinite(value):
        return f"{value:g}".replace("inf", "infinite")
    if abs(value) < 1e-4:
        return f"{value:.1e}".replace("e-0", "e-")
    return f"{value:.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def signed_nats(value: float) -> str:
    return f"+{nats(value)}" if value > 0 else nats(value)


def percent(value: float) -> str:
    return f"{100 * value:.1f}%"


def whole_percent(value: float) -> str:
    return f"{100 * value:.0f}%"


def points(value: float) -> str:
    """A difference of two shares, in percentage points."""
    return f"{100 * value:+.2f}"


def ratio(value: float) -> str:
    return f"{value:.2f}" if 0.095 < value < 100 else f"{value:.3g}"


def fixed(decimals: int) -> Spelling:
    return lambda value: f"{value:.{decimals}f}"


def interval_end(end: float, spell: Spelling) -> str:
    return "open" if math.isinf(end) else spell(end)


def with_interval(value: float, bounds: Sequence[float] | None, spell: Spelling) -> str:
    return spell(value) + (f" [{interval_end(bounds[0], spell)}, {interval_end(bounds[1], spell)}]" if bounds else "")
