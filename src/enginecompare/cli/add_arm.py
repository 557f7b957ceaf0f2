from typing import Annotated

import typer

from enginecompare.base.console import note
from enginecompare.cli import options
from enginecompare.cli import run as run_command


def command(
    arms: Annotated[list[str], typer.Argument(metavar="[NAME=]FORM...", help="As for `ec init --arm`.")],
    run: options.RunFolder = None,
    protocol: options.ProtocolName = None,
    discard_rows: options.DiscardRows = False,
    as_json: options.AsJson = False,
    cache_dir: options.CacheDir = None,
    data_dir: options.DataDir = None,
    port: options.Port = None,
    api_key_file: options.ApiKeyFile = None,
) -> None:
    """Add arms to a study that has been run, and measure them."""
    from enginecompare.workflow.amending import add_arms

    choice = options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir, port=port, api_key_file=api_key_file)
    names = add_arms(choice, arms)
    note(f"Amended the protocol with {', '.join(names)}. If this is interrupted, `ec run` goes on with it.")
    run_command.command(run, protocol, discard_rows=discard_rows, as_json=as_json, **choice.settings)
