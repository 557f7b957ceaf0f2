from pathlib import Path
from typing import Annotated

import typer

from enginecompare.base.text import counted
from enginecompare.cli import options
from enginecompare.cli.output import emit


def command(
    path: Annotated[
        Path | None, typer.Argument(metavar="[PATH]", help="A run's folder, or a checkout of the published study.")
    ] = None,
    expect: Annotated[
        str | None, typer.Option("--expect", metavar="DIGEST", help="Fail unless the folder has this digest.")
    ] = None,
    deep: Annotated[
        bool, typer.Option("--deep", help="Also score the rows and judge the replies again, where they are at hand.")
    ] = False,
    data_dir: options.DataDir = None,
    run: options.RunFolder = None,
    protocol: options.ProtocolName = None,
    as_json: options.AsJson = False,
) -> None:
    """Check every hash and link, and recompute every number."""
    from enginecompare.workflow.verify import verify_run

    result = verify_run(options.choose(path or run, protocol).locate(), expect=expect, deep=deep, data_dir=data_dir)
    lines = [
        f"{'FAILED' if check.failures else 'ok':6} {check.name}" + (f": {check.detail}" if check.detail else "")
        for check in result.checks
    ]
    lines += [f"not checked: {text}" for text in result.not_checked]
    lines += [f"FAIL {failure}" for failure in result.failures]
    ending = f"OK, digest {result.digest}" if result.ok else counted(len(result.failures), "failure")
    emit(as_json, result.as_json(), [*lines, ending])
    raise typer.Exit(0 if result.ok else 1)
