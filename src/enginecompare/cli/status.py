from enginecompare.cli import options
from enginecompare.cli.output import emit


def command(
    run: options.RunFolder = None,
    protocol: options.ProtocolName = None,
    as_json: options.AsJson = False,
    cache_dir: options.CacheDir = None,
    data_dir: options.DataDir = None,
) -> None:
    """Show what is done, what is stale and what comes next."""
    from enginecompare.display.table import Table
    from enginecompare.engines.arms import arms_left_out
    from enginecompare.engines.launches import launches
    from enginecompare.workflow.opening import existing_run
    from enginecompare.workflow.status import next_command, run_progress

    planned = existing_run(options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir))
    record, items, upcoming = planned.record, run_progress(planned), next_command(planned)
    servers = [
        {"arm": launch.arm, "url": launch.server.endpoint.url, "failure": launch.server.failure(launch.state.handle)}
        for launch in launches(planned)
    ]
    table = Table("status", f"{planned.folder}: {record.protocol.name}, {record.kind}", ["Step", "State", "Detail"])
    for item in items:
        table.add(item.command.shown(planned.protocol.names_panels), item.state, item.detail)
    left_out = arms_left_out(planned)
    content = {
        "run": str(planned.folder),
        "data": str(planned.data),
        "kind": record.kind,
        "complete": all(item.state == "done" for item in items),
        "steps": items,
        "left_out": left_out,
        "servers": servers,
        "next": upcoming,
    }
    running = [
        f"Server of arm {server['arm']} at {server['url']}: {server['failure'] or 'running'}" for server in servers
    ]
    emit(
        as_json,
        content,
        [*(f"{text}." for text in left_out), *running, f"Bulk data: {planned.data}", f"Next: {upcoming}"],
        [table],
    )
