"""What a verification checked, what it could not, and all that failed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import islice

from enginecompare.base.errors import EcError
from enginecompare.base.text import counted

_LISTED_FOR_A_FILE = 20


@dataclass
class Check:
    name: str
    detail: str = ""
    """What was covered, with counts."""
    failures: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._counts: dict[str, int] = {}

    def count(self, more: int, noun: str) -> None:
        """Add to what was covered, in a check that several blocks take part in."""
        self._counts[noun] = self._counts.get(noun, 0) + more
        self.detail = ", ".join(counted(count, noun) for noun, count in self._counts.items())

    def fail(self, message: str) -> None:
        self.failures.append(message)

    def fail_each(self, name: str, problems: Iterable[str]) -> None:
        """One changed record can move thousands of figures of a file: past the first few they are counted."""
        remaining = iter(problems)
        self.failures += [f"{name}: {problem}" for problem in islice(remaining, _LISTED_FOR_A_FILE)]
        if more := sum(1 for _ in remaining):
            self.fail(f"{name}: and {more:,} more")

    @contextmanager
    def on(self, subject: str) -> Iterator[None]:
        """A file that cannot be read or worked through is a failure of that file, and the other checks go on."""
        try:
            yield
        except EcError as error:
            self.fail(str(error) if subject in str(error) else f"{subject}: {error}")
        except Exception as error:  # the folder is a stranger's, so no shape of it may crash us
            self.fail(f"{subject}: malformed ({type(error).__name__}: {str(error)[:300]})")


@dataclass
class Verification:
    """The result of `verify`."""

    layout: str
    """`ec` for a run, `study` for a checkout in the published study's layout."""
    digest: str | None = None
    """One hash for the whole folder, to quote."""
    checks: list[Check] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    reservations: list[str] = field(default_factory=list)
    """Why a folder in which nothing failed still cannot be taken as it stands, such as that a part of it is missing."""
    answer: list[str] = field(default_factory=list)
    """The run's headline and verdicts, as lines of text that were worked out from its records."""
    needs_summary: bool = False
    """Whether its summary is missing or out of date."""
    evidence_digest: str | None = None
    """One hash for a run's protocol, plan and records. Summarising it again does not change this one."""
    differences: list[str] = field(default_factory=list)
    """Where the answer that another release stored is not today's."""

    @property
    def failures(self) -> list[str]:
        return [failure for check in self.checks for failure in check.failures]

    @property
    def ok(self) -> bool:
        return not self.failures

    @property
    def closing_line(self) -> str:
        if not self.ok:
            return counted(len(self.failures), "failure")
        if self.reservations:
            return f"OK with reservations, digest {self.digest}: {'; '.join(self.reservations)}"
        return f"OK, digest {self.digest}"

    @contextmanager
    def check(self, name: str) -> Iterator[Check]:
        """The check of this name, which is begun if it is new."""
        check = next((check for check in self.checks if check.name == name), None)
        if check is None:
            self.checks.append(check := Check(name))
        with check.on(name):
            yield check

    def as_json(self) -> dict[str, object]:
        checks = [asdict(check) for check in self.checks]
        return {
            "ok": self.ok,
            "layout": self.layout,
            "digest": self.digest,
            "evidence_digest": self.evidence_digest,
            "checks": checks,
            "not_checked": self.not_checked,
            "reservations": self.reservations,
            "answer": self.answer,
            "differences": self.differences,
            "failures": self.failures,
        }
