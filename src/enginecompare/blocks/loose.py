"""What the blocks make of files that lie outside a run, or in another one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from enginecompare.base.jsonio import Json, expecting_layout, read_json
from enginecompare.client.receipt import ReceiptT, receipts_in
from enginecompare.display.table import Table
from enginecompare.stats.finding import Finding

LooseFiles = Mapping[Path, Json | None]
"""Each with its content, if it is JSON."""


@dataclass
class FileSummary:
    read: set[Path] = field(default_factory=set)
    """The files that some block has understood."""
    content: dict[str, object] = field(default_factory=dict)
    """For `--json`."""
    tables: list[Table] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    sentences: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    disagreements: list[str] = field(default_factory=list)

    def receipts(self, files: LooseFiles, block: str, kind: type[ReceiptT]) -> list[ReceiptT]:
        """A block's receipts among the files, with recomputed values in place of the stored ones."""
        receipts = []
        for path, content in files.items():
            for receipt in receipts_in(content or {}, path, block, kind):
                with expecting_layout(path, "a receipt"):
                    self.disagreements += [f"{receipt.label}, {text}" for text in receipt.recompute()]
                self.read.add(path)
                receipts.append(receipt)
        return receipts


@dataclass
class Beside:
    """A run's results beside earlier ones."""

    earlier: Path = Path()
    content: dict[str, object] = field(default_factory=dict)
    """For `--json`."""
    tables: list[Table] = field(default_factory=list)
    held: list[str] = field(default_factory=list)
    """What the earlier results consist of."""
    passed_over: list[str] = field(default_factory=list)
    """The run's results that have no earlier ones."""
    reproduces: bool | None = None
    comparable: int = 0
    """How many of the run's results have their like among the earlier ones."""


def json_files(path: Path, *patterns: str) -> dict[Path, Json]:
    """One file; or in a folder those at its top, and those that the patterns find."""
    paths = (
        [path]
        if path.is_file()
        else sorted({*path.glob("*.json"), *(file for pattern in patterns for file in path.glob(pattern))})
    )
    return {file: content for file in paths if isinstance(content := read_json(file), dict)}
