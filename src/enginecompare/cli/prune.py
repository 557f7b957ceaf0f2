from typing import Annotated

import typer

from enginecompare.base.console import note
from enginecompare.base.files import format_bytes
from enginecompare.cli import options
from enginecompare.cli.output import emit


def command(
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="KIND", help="Only some of the kinds that it lists, such as rows, replies or sketches."),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Delete. Without it, nothing is touched.")] = False,
    run: options.RunFolder = None,
    protocol: options.ProtocolName = None,
    as_json: options.AsJson = False,
    data_dir: options.DataDir = None,
    cache_dir: options.CacheDir = None,
) -> None:
    """Delete a run's bulk data, after saying what could no longer be checked."""
    from enginecompare.workflow.opening import open_run
    from enginecompare.workflow.prune import prune

    with open_run(options.choose(run, protocol, data_dir=data_dir, cache_dir=cache_dir), stored=True) as opened:
        done = prune(opened, options.names(only), delete=yes)
    lines = [
        f"{'Deleted' if yes else 'Would delete'} {e.kind}, {format_bytes(e.bytes)}. Lost with them: {e.loses}."
        for e in done
    ]
    emit(as_json, {"deleted": yes, "data": done}, lines or ["This run has no bulk data here."])
    if lines and not yes:
        note("Next: the same command with --yes")
