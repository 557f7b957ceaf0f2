from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from enginecompare.base.console import note, warn
from enginecompare.base.errors import CheckFailed
from enginecompare.base.jsonio import Json
from enginecompare.cli import options
from enginecompare.cli.output import emit

if TYPE_CHECKING:
    from enginecompare.report.summary import Summary
    from enginecompare.runs.run import Run


def emit_summary(as_json: bool, run: "Run", summary: "Summary", more: Json, everything: bool = False) -> None:
    content = {
        "run": str(run.folder),
        "exploratory": summary.exploratory,
        "tables": [t.as_json() for t in summary.tables],
        **more,
    }
    lines = ["EXPLORATORY: this run deviates from its frozen protocol."] * summary.exploratory
    shown = [table for table in summary.tables if everything or not table.detail]
    emit(as_json, content, [*lines, f"All tables: {run.folder / 'SUMMARY.md'}"], shown)


def emit_receipts(as_json: bool, files: Sequence[Path], everything: bool = False) -> None:
    from enginecompare.steps.summarize_files import summarize_files

    found = summarize_files(files)
    content = found.content | {
        "tables": [t.as_json() for t in found.tables],
        "warnings": found.warnings,
        "disagreements": found.disagreements,
    }
    emit(as_json, content, tables=[table for table in found.tables if everything or not table.detail])
    for warning in found.warnings:
        warn(warning)
    if found.disagreements:
        head = "Stored values do not follow from the raw ones, which the tables use:"
        raise CheckFailed("\n  ".join([head, *found.disagreements[:20]]))


def command(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help="Block T or L receipts, or a per-position CSV, in place of a run."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Print every table, not only the main ones.")] = False,
    run: options.RunFolder = None,
    protocol: options.ProtocolName = None,
    as_json: options.AsJson = False,
    cache_dir: options.CacheDir = None,
    data_dir: options.DataDir = None,
) -> None:
    """Print the comparison, and write SUMMARY.md."""
    if files:
        emit_receipts(as_json, files, everything=True)
        return
    from enginecompare.runs.opening import open_run
    from enginecompare.steps.summarize import summarize

    with open_run(options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir), stored=True) as opened:
        emit_summary(as_json, opened, summarize(opened), {}, everything)
    note(f"Next: ec verify {opened.folder}")
