"""Reading a server's Prometheus metrics."""

import math
import re
from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families


def metric_totals(page: str, wanted: re.Pattern[str]) -> dict[str, float]:
    """Each metric whose whole name fits `wanted`, summed over its labels."""
    totals: dict[str, float] = {}
    # A line at a time: a page has thousands, and one that is malformed must not hide the others.
    for line in page.splitlines():
        name = line.partition(" ")[0].partition("{")[0]
        if wanted.fullmatch(name):
            with suppress(ValueError, IndexError):
                [family] = text_string_to_metric_families(line)
                if math.isfinite(value := family.samples[0].value):
                    totals[name] = totals.get(name, 0.0) + value
    return totals
