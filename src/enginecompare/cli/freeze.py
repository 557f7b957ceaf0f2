from typing import Annotated

import typer

from enginecompare.base.console import note
from enginecompare.base.errors import InputError
from enginecompare.base.text import ec_command
from enginecompare.cli import options
from enginecompare.cli.output import emit


def command(
    folder: Annotated[
        str | None, typer.Argument(metavar="[DIR]", help="The protocol's folder. Default: this one.")
    ] = None,
    amend: Annotated[
        str | None, typer.Option(metavar="REASON", help="Record what has changed as a dated amendment.")
    ] = None,
    anew: Annotated[
        bool, typer.Option("--anew", help="Forget the earlier freeze. Runs made under it cannot go on with it.")
    ] = False,
    protocol: Annotated[str | None, typer.Option(metavar="NAME|DIR", help="The same as DIR.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Freeze a protocol, or amend its freeze."""
    from enginecompare.protocol.bundle import find_protocol
    from enginecompare.workflow.freeze import freeze_protocol

    if folder and protocol:
        raise InputError("Name the protocol once.")
    done = freeze_protocol(find_protocol(folder or protocol or "./"), amend, anew)
    emit(
        as_json,
        done,
        [*done.changed, f"{done.protocol}: {done.action}, {done.files} files, sha256 {done.sha256}"],
    )
    note(f"Next: {ec_command('run', '--protocol', folder or protocol or '.')}")
