"""`ec selfcheck`: known answers that show whether this installation computes what it should."""

from collections.abc import Iterator, Sequence

from enginecompare.base.jsonio import Json
from enginecompare.steps.selfcheck import checkers, generators, scorers
from enginecompare.steps.selfcheck.known_answer import KnownAnswer

GROUPS: dict[str, Sequence[KnownAnswer]] = {
    "scorers": scorers.CHECKS,
    "generators": generators.CHECKS,
}


def run_checks() -> Iterator[Json]:
    for group, checks in (*GROUPS.items(), ("checkers", checkers.checks())):
        for check in checks:
            failure = check.failure()
            yield {"group": group, "name": check.name, "ok": failure is None, "failure": failure}
