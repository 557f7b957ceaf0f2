from pathlib import Path
from typing import Annotated

import typer

from enginecompare.base.console import note
from enginecompare.base.errors import INCONCLUSIVE_STATUS, CheckFailed
from enginecompare.base.text import ec_command
from enginecompare.cli import options
from enginecompare.cli.output import emit


def command(
    path: Annotated[
        Path | None, typer.Argument(metavar="[PATH]", help="A run's folder, or a checkout of the published study.")
    ] = None,
    expect: Annotated[
        str | None,
        typer.Option("--expect", metavar="DIGEST", help="Fail unless the folder, or its evidence, has this digest."),
    ] = None,
    deep: Annotated[
        bool, typer.Option("--deep", help="Also score the rows and judge the replies again, where they are at hand.")
    ] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit 4 where nothing fails, but the closing line has reservations.")
    ] = False,
    data_dir: options.DataDir = None,
    run: options.RunFolder = None,
    protocol: options.ProtocolName = None,
    as_json: options.AsJson = False,
) -> None:
    """Check every hash and link, and recompute every number."""
    from enginecompare.workflow.verify import verify_run

    folder = options.choose(path or run, protocol).locate()
    result = verify_run(folder, expect=expect, deep=deep, data_dir=data_dir)
    lines = [
        f"{'FAILED' if check.failures else 'ok':6} {check.name}" + (f": {check.detail}" if check.detail else "")
        for check in result.checks
    ]
    lines += ["", "The answer, recomputed from the records:", *result.answer, ""] if result.answer else []
    lines += [f"differs from the stored answer: {text}" for text in result.differences]
    lines += [f"not checked: {text}" for text in result.not_checked]
    lines += [f"FAIL {failure}" for failure in result.failures]
    lines += [f"evidence digest {result.evidence_digest}"] if result.ok and result.evidence_digest else []
    if result.needs_summary:
        note(f"Next: {ec_command('summarize', '--run', folder)}")
    emit(as_json, result.as_json(), [*lines, result.closing_line])
    if not result.ok:
        raise typer.Exit(CheckFailed.exit_status)
    if strict and result.reservations:
        raise typer.Exit(INCONCLUSIVE_STATUS)
