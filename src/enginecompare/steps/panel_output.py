"""Writing a scored panel's files, into a run or a folder of their own."""

import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from enginecompare.base.console import note
from enginecompare.base.errors import CheckFailed
from enginecompare.base.files import write_atomic
from enginecompare.base.hashing import sha256_bytes, sha256_file
from enginecompare.base.jsonio import Json
from enginecompare.base.text import counted
from enginecompare.precision.columns import columns_bytes
from enginecompare.precision.result_files import ResultFiles, result_files
from enginecompare.precision.scored_panel import ScoredPanel, index_file
from enginecompare.runs.artifacts import Inputs
from enginecompare.runs.private import Placeholders


class Destination(typing.Protocol):
    folder: Path

    @property
    def placeholders(self) -> Placeholders: ...

    def write(self, name: str, schema: str, body: Json, inputs: Inputs) -> None: ...


@dataclass(frozen=True)
class Scored:
    panel: ScoredPanel
    results: ResultFiles
    files: list[str]
    errors: list[str]
    """Faults that make the results doubtful, though they were written."""


def require_sound(scored: Sequence[Scored]) -> None:
    errors = [f"  {one.panel.name}: {error}" for one in scored for error in one.errors]
    if errors:
        more = [f"  and {len(errors) - 10} more, under `errors` in the result files"] * (len(errors) > 10)
        raise CheckFailed(
            "\n".join([f"The results are written, with {counted(len(errors), 'fault')}:", *errors[:10], *more])
        )


def write_panel(
    panel: ScoredPanel, to: Destination, place: Callable[[str], str], inputs: Inputs, validations: Sequence[Json]
) -> Scored:
    panel.sources = to.placeholders.apply(panel.sources)
    results = result_files(panel)
    tables = {place(panel.rows_file(series)): columns_bytes(table) for series, table in panel.tables.items()}
    for name, data in (tables | {place(results.csv_name): results.csv}).items():
        write_atomic(to.folder / name, data)
    index = place(index_file(panel.name))
    to.write(
        index, "panel-scores", panel.index(), {**inputs, **{name: sha256_bytes(data) for name, data in tables.items()}}
    )

    origin = {index: sha256_file(to.folder / index)}
    documents = results.documents + [
        (f"{panel.name}-{one['arm']}.validation.json", "pb-validation", one) for one in validations
    ]
    for name, schema, content in documents:
        from_csv = {place(results.csv_name): sha256_bytes(results.csv)} if schema == "tails" else {}
        to.write(place(name), schema, content, origin | from_csv)
    for message in results.messages("notes"):
        note(f"Note: {message}")
    failures = [
        f"{one['arm']} disagrees with the engine's own records: {text}."
        for one in validations
        for text in one["failures"]
    ]
    written = [index, *tables, place(results.csv_name), *(place(name) for name, _, _ in documents)]
    return Scored(panel, results, written, results.messages("errors") + failures)
