"""Every file that follows from a scored panel, written into a run or a folder of their own."""

import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from enginecompare.base.console import note
from enginecompare.base.errors import CheckFailed, InputError
from enginecompare.base.files import write_atomic
from enginecompare.base.hashing import sha256_bytes, sha256_file
from enginecompare.base.text import counted
from enginecompare.blocks.precision.arm_results import reference_results, teacher_results
from enginecompare.blocks.precision.columns import columns_bytes
from enginecompare.blocks.precision.pair_results import pair_results
from enginecompare.blocks.precision.panel_figures import PanelFigures
from enginecompare.blocks.precision.records import SCORES_INDEX, TAILS, VALIDATION, positions_file
from enginecompare.blocks.precision.scored_panel import ScoredPanel
from enginecompare.layouts.fidelity_records import Validation
from enginecompare.layouts.tails import Tails
from enginecompare.runs.artifacts import Artifact, Inputs
from enginecompare.runs.door import Door

_RESULTS = {"teacher": teacher_results, "reference": reference_results, "pair": pair_results}


def result_files(derived: PanelFigures) -> dict[str, Artifact]:
    """By their path in a run."""
    files: dict[str, Artifact] = {}
    for name, record in _RESULTS[derived.panel.kind](derived):
        if files.setdefault(name, record) is not record:
            raise InputError(f"Two results would both be written to {PurePosixPath(name).name}. Rename an arm.")
    _, tails = derived.positions
    return files | {TAILS.path(derived.panel.name): tails} if tails else files


class Destination(typing.Protocol):
    folder: Path

    @property
    def door(self) -> Door: ...

    def write(self, name: str, record: Artifact, inputs: Inputs) -> None: ...


@dataclass(frozen=True)
class Scored:
    derived: PanelFigures
    files: list[str]
    errors: list[str]
    """Faults that make the results doubtful, though they were written."""

    @property
    def failures(self) -> list[str]:
        return [f"{self.derived.panel.name}: {error}" for error in self.errors]


def require_sound(scored: Sequence[Scored]) -> None:
    if failures := [failure for one in scored for failure in one.failures]:
        lines = [f"The results are written, with {counted(len(failures), 'fault')}:", *failures[:10]]
        if len(failures) > 10:
            lines.append(f"and {len(failures) - 10} more, under `errors` in the result files")
        raise CheckFailed("\n  ".join(lines))


def write_panel(
    panel: ScoredPanel, to: Destination, place: Callable[[str], str], inputs: Inputs, validations: Sequence[Validation]
) -> Scored:
    """`place` gives the name in the destination for a path in a run."""
    for sources in panel.sources.values():
        for source in sources.values():
            source.path = to.door.apply(source.path)
    derived = PanelFigures(panel)
    documents = result_files(derived) | {VALIDATION.path(panel.name, one.arm): one for one in validations}
    tables = {place(panel.rows_file(series)): columns_bytes(table) for series, table in panel.tables.items()}
    csv_name, (positions, _) = place(positions_file(panel.name)), derived.positions
    for name, data in (tables | {csv_name: positions}).items():
        write_atomic(to.folder / name, data)
    index = place(SCORES_INDEX.path(panel.name))
    to.write(index, panel.index(), {**inputs, **{name: sha256_bytes(data) for name, data in tables.items()}})
    origin = {index: sha256_file(to.folder / index)}
    for name, record in documents.items():
        to.write(place(name), record, origin | {csv_name: record.input_sha256} if isinstance(record, Tails) else origin)
    for message in derived.notes:
        note(f"Note: {message}")
    failures = [
        f"{one.arm} disagrees with the engine's own records: {text}." for one in validations for text in one.failures
    ]
    return Scored(derived, [index, *tables, csv_name, *map(place, documents)], derived.errors + failures)
