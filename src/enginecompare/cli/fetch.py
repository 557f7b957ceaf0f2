from typing import Annotated

import typer

from enginecompare.base.files import format_bytes
from enginecompare.cli import options
from enginecompare.cli.output import emit, name_next


def command(
    only: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Only these sources, and what they are made from.")
    ] = None,
    run: options.RunFolder = None,
    protocol: options.ProtocolName = None,
    dry_run: options.DryRun = False,
    as_json: options.AsJson = False,
    cache_dir: options.CacheDir = None,
    data_dir: options.DataDir = None,
) -> None:
    """Download and check the pinned sources, and make derived checkpoints."""
    from enginecompare.runs.opening import open_run, planned_run
    from enginecompare.steps.fetch import describe_size, fetch, plan_fetch

    choice = options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir)
    plan = plan_fetch(planned_run(choice), options.names(only))
    if dry_run:
        lines = [describe_size(plan)]
        for source in plan["sources"]:
            size = f", about {format_bytes(source['size_bytes'])}" if source["size_bytes"] else ""
            lines.append(f"{source['key']} ({source['kind']}{size}{', present' * source['present']})")
            lines += [f"    {name} = {value}" for name, value in source["pins"].items()]
        emit(as_json, plan, lines)
        return
    with open_run(choice) as opened:
        emit(as_json, fetch(opened, options.names(only)))
        name_next(opened)
