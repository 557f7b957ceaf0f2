"""Where a candidate stands against its baseline, in the few words of a run's answer."""

import math
from typing import Literal

from enginecompare.stats.difference import Difference
from enginecompare.stats.gate import status_of
from enginecompare.stats.measure import Measure
from enginecompare.stats.verdicts import is_told_from_zero

Mark = Literal["worse", "differs", "better", "undecided", "within margin"]
SIGNS: dict[Mark, str] = {"worse": "✗", "differs": "≠", "better": "✓", "undecided": "?", "within margin": "="}
"""The mark that matters most to a choice comes first."""


def mark_of(measure: Measure, difference: Difference | None) -> Mark:
    """A loss counts once it is beyond the margin, as in the gate. A gain counts once it is real and may exceed it."""
    status = status_of(measure, difference)
    if status == "regression":
        return "worse" if measure.says_which_is_right else "differs"
    if difference and difference.estimate * measure.harm < 0:
        if math.isinf(difference.estimate):
            return "better"
        if difference.is_claimable and is_told_from_zero(difference) and difference.bound > measure.margin:
            return "better"
    return "within margin" if status == "pass" else "undecided"
