"""The words of analysis 1, where later ones differ. With them, the pages of release 1.0.0 can be rendered again."""

import re
from dataclasses import replace

from enginecompare.stats.finding import Finding, NotRun

_THEN = {
    r"the n-gram loop detector": "the study's loop detector",
    r"the published study's formula": "the study's formula",
    r"Measure one, as `block_t.drift` declares it": "Measure one with `ec block-t ARM --drift`",
    r"`ec block-t \S+( --drift)? --redo failed`": "`ec block-t --redo failed`",
    r"A cache probe \(`block_t.cache_probe`\)": "`ec block-t --cache-probe`",
    r"`ec block-l \S+ --analyse`": "`ec block-l ARM --analyse`",
}


def in_first_wording(result: Finding | NotRun) -> Finding | NotRun:
    if isinstance(result, Finding):
        for now, then in _THEN.items():
            result = replace(result, text=re.sub(now, then, result.text))
    return result
