from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from enginecompare.base.console import note, warn
from enginecompare.base.errors import CheckFailed, InputError
from enginecompare.base.jsonio import Json
from enginecompare.base.text import ec_command
from enginecompare.cli import options
from enginecompare.cli.output import emit

if TYPE_CHECKING:
    from enginecompare.report.summary import Summary
    from enginecompare.runs.run import Run


def emit_summary(as_json: bool, run: "Run", summary: "Summary", more: Json, everything: bool = False) -> None:
    from enginecompare.report.terminal import print_summary, terminal
    from enginecompare.runs import layout

    if as_json:
        head = {"run": str(run.folder), "exploratory": summary.exploratory, **summary.audit.as_json()}
        emit(
            True, head | {"outcomes": summary.outcomes, "tables": [table.as_json() for table in summary.tables], **more}
        )
        return
    print_summary(summary, terminal(), everything=everything)
    emit(False, {}, [f"\nIn full: {run.folder / layout.SUMMARY} and {run.folder / layout.SITE / 'index.html'}"])


def emit_receipts(as_json: bool, files: Sequence[Path], everything: bool = False) -> None:
    from enginecompare.steps.summarize_files import summarize_files

    found = summarize_files(files)
    content = found.content | {
        "tables": [t.as_json() for t in found.tables],
        "warnings": found.warnings,
        "disagreements": found.disagreements,
    }
    emit(as_json, content, found.sentences, [table for table in found.tables if everything or not table.detail])
    for warning in found.warnings:
        warn(warning)
    if found.disagreements:
        head = "Stored values do not follow from the raw ones, which the tables use:"
        raise CheckFailed("\n  ".join([head, *found.disagreements[:20]]))


def command(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help="Receipts, score files or a per-position CSV, in place of a run."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Print every table, not only the main ones.")] = False,
    against: Annotated[
        Path | None, options.path_option("--against", "RUN", "Lay the run beside an earlier one, or the study's files.")
    ] = None,
    readme: Annotated[
        Path | None, options.path_option("--readme", "FILE", "Also refresh this file's marked results section.")
    ] = None,
    run: options.RunFolder = None,
    protocol: options.ProtocolName = None,
    as_json: options.AsJson = False,
    cache_dir: options.CacheDir = None,
    data_dir: options.DataDir = None,
) -> None:
    """Audit a run, and write its summary, tables and site."""
    if files and (against or readme):
        raise InputError("--against and --readme are for a run, not for loose files.")
    if files:
        emit_receipts(as_json, [file.expanduser() for file in files], everything=True)
        return
    from enginecompare.runs.opening import open_run
    from enginecompare.steps.against import lay_beside
    from enginecompare.steps.summarize import refresh_readme, summarize

    with open_run(options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir), stored=True) as opened:
        beside, tables = lay_beside(opened.folder, against) if against else ({}, [])
        summary = summarize(opened)
    if readme:
        refresh_readme(readme, opened, summary)
    emit_summary(as_json, opened, summary, {"against": beside} if against else {}, everything)
    if against and not as_json:
        answers = {True: "reproduces", False: "does not show that it reproduces", None: "has no panel to set beside"}
        lines = [f"This run {answers[beside['reproduces']]} the precision results in {against}."]
        emit(False, {}, lines, [table for table in tables if everything or not table.detail])
    note(f"Next: {ec_command('verify', opened.folder)}")
