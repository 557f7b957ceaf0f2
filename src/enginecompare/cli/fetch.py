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
    from enginecompare.workflow.doctor import require_sources_can_be_made
    from enginecompare.workflow.fetch import FetchPlan, fetch
    from enginecompare.workflow.opening import open_run, planned_run

    choice = options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir)
    planned = planned_run(choice)
    plan = FetchPlan.of(planned, options.names(only))
    if dry_run:
        lines = [plan.in_words()]
        for source in plan.sources:
            size = f", about {format_bytes(source.size_bytes)}" if source.size_bytes else ""
            lines.append(f"{source.key} ({source.kind}{size}{', present' if source.present else ''})")
            lines += [f"    {name} = {value}" for name, value in source.pins.items()]
        emit(as_json, plan, lines)
        return
    require_sources_can_be_made(planned, [source.key for source in plan.sources])
    with open_run(choice) as opened:
        fetched = {
            one.key: {"files": len(one.files), "bytes": one.size_bytes, "identity": one.identity, **one.facts.as_json()}
            for one in fetch(opened, options.names(only))
        }
        emit(as_json, {"sources": fetched})
        name_next(opened)
