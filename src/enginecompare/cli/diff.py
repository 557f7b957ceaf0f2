from typing import Annotated

import typer

from enginecompare.base.errors import CheckFailed
from enginecompare.cli import options
from enginecompare.cli.output import emit


def command(
    first: Annotated[str, typer.Argument(metavar="FIRST", help="A .gguf file, a checkpoint's folder, or a Hub id.")],
    second: Annotated[str, typer.Argument(metavar="SECOND", help="The one to hold against it.")],
    as_json: options.AsJson = False,
) -> None:
    """List what differs between two checkpoints. Exits with 1 if that is more than the types of their weights."""
    from enginecompare.runs.settings import load_settings
    from enginecompare.workflow.diff import diff

    found = diff(first, second, load_settings({}))
    emit(as_json, found.as_json(), found.lines())
    if not found.behave_alike:
        raise CheckFailed(f"{second} would not behave as {first} does.")
