from typing import Annotated

import typer

from enginecompare.cli import options
from enginecompare.cli import run as run_command


def command(
    windows: Annotated[
        str | None, typer.Option(metavar="N|all", help="How many to have, at least. Default: twice as many as now.")
    ] = None,
    run: options.RunFolder = None,
    protocol: options.ProtocolName = None,
    as_json: options.AsJson = False,
    cache_dir: options.CacheDir = None,
    data_dir: options.DataDir = None,
    port: options.Port = None,
    api_key_file: options.ApiKeyFile = None,
) -> None:
    """Score more of a study's text, for tighter figures. What has been measured is kept."""
    from enginecompare.workflow.amending import enlarge

    choice = options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir, port=port, api_key_file=api_key_file)
    size = enlarge(choice, options.windows(windows))
    run_command.command(run, protocol, windows=size, as_json=as_json, **choice.settings)
