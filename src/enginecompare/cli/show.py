from pathlib import Path
from typing import Annotated

import typer

from enginecompare.base.console import warn
from enginecompare.cli import options
from enginecompare.cli.output import emit


def command(
    only: Annotated[
        list[str] | None, typer.Option(metavar="KIND,KIND", help="Of flipped, looped, failed, wrong and tokens.")
    ] = None,
    arm: Annotated[list[str] | None, typer.Option("--arm", metavar="ARM,ARM", help="Only what concerns these.")] = None,
    limit: Annotated[int | None, options.count_option("--limit", "How many of each kind to print. Default: 5.")] = None,
    out: Annotated[
        Path | None, options.path_option("--out", "FILE", "Where the page goes. Default: the run's data folder.")
    ] = None,
    run: options.RunFolder = None,
    protocol: options.ProtocolName = None,
    as_json: options.AsJson = False,
    cache_dir: options.CacheDir = None,
    data_dir: options.DataDir = None,
) -> None:
    """Read the replies that flipped, looped or failed, and the worst tokens in their context."""
    from enginecompare.display.terminal import terminal
    from enginecompare.report.show import print_exhibits
    from enginecompare.workflow.opening import existing_run
    from enginecompare.workflow.show import show

    choice = options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir)
    exhibits, page = show(existing_run(choice), options.names(only), options.names(arm), limit or 5, out)
    for text in exhibits.notes:
        warn(text)
    if not as_json:
        print_exhibits(exhibits, terminal())
    has_any = exhibits.totals or exhibits.passages
    line = f"\nIn full: {page}" if has_any else "There is nothing of these kinds to show."
    emit(as_json, {"page": page, **vars(exhibits)}, [line])
