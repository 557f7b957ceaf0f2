from pathlib import Path
from typing import Annotated

import typer

from enginecompare.base.text import counted
from enginecompare.cli import options
from enginecompare.cli.output import emit


def command(
    path: Annotated[Path | None, typer.Argument(metavar="[PATH]", help="A run's folder.")] = None,
    run: options.RunFolder = None,
    protocol: options.ProtocolName = None,
    as_json: options.AsJson = False,
) -> None:
    """Check every hash and every link of provenance."""
    from enginecompare.steps.verify import verify

    result = verify(options.choose(path or run, protocol).locate())
    lines = [
        f"{'FAILED' if check.failures else 'ok':6} {check.name}{': ' * bool(check.detail)}{check.detail}"
        for check in result.checks
    ]
    lines += [f"not checked: {text}" for text in result.not_checked] + [
        f"FAIL {failure}" for failure in result.failures
    ]
    ending = f"OK, digest {result.digest}" if result.ok else counted(len(result.failures), "failure")
    emit(as_json, result.as_json(), [*lines, ending])
    raise typer.Exit(0 if result.ok else 1)
