"""What a check of the audit has to say."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from enginecompare.base.stored import Number
from enginecompare.runs.artifacts import Artifact
from enginecompare.stats.verdicts import Verdict


@dataclass(frozen=True)
class Finding:
    id: str
    """The check's name, then after a colon what it was found in. It stays the same when the wording changes."""
    severity: Literal["caveat", "note"]
    """A caveat changes how the answer should be read; a note only informs."""
    text: str
    """A plain sentence with its figures, and what to do."""
    figures: dict[str, Number] = field(default_factory=dict)

    @property
    def check(self) -> str:
        return self.id.partition(":")[0]

    @property
    def subjects(self) -> list[str]:
        """The panels and arms that it was found in."""
        return self.id.replace("-vs-", ":").split(":")[1:]


@dataclass(frozen=True)
class NotRun:
    """A check that the records do not allow."""

    id: str
    reason: str


Findings = Iterator[Finding | NotRun]


class Audit(Artifact):
    """A verdict for each declared comparison, then what every check found."""

    format_name = "findings"

    verdicts: list[Verdict]
    findings: list[Finding]
    """The caveats come first, and then the notes."""
    not_run: list[NotRun]

    @classmethod
    def of(cls, verdicts: Sequence[Verdict], results: Iterable[Finding | NotRun]) -> "Audit":
        distinct = {(type(result), result.id): result for result in results}.values()
        findings = [result for result in distinct if isinstance(result, Finding)]
        findings.sort(key=lambda finding: finding.severity != "caveat")
        not_run = [result for result in distinct if isinstance(result, NotRun)]
        return cls(verdicts=list(verdicts), findings=findings, not_run=not_run)

    def texts(self, severity: str) -> list[str]:
        return [finding.text for finding in self.findings if finding.severity == severity]

    def lists(self) -> dict[str, object]:
        """For a command's JSON output."""
        return {"verdicts": self.verdicts, "findings": self.findings, "not_run": self.not_run}
