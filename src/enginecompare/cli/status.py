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
    from enginecompare.report.table import Table
    from enginecompare.runs.opening import planned_run, read_record
    from enginecompare.steps.serve import launches
    from enginecompare.steps.status import DONE, next_command, run_items

    choice = options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir)
    record = read_record(choice.locate())
    found = planned_run(choice)
    items, upcoming = list(run_items(found)), next_command(found)
    servers = [
        {"arm": launch.arm, "url": launch.server.endpoint.url, "failure": launch.server.failure(launch.handle)}
        for launch in launches(found)
    ]
    table = Table(
        "status", f"{found.folder}: {record['protocol']['name']}, {record['kind']}", ["Step", "State", "Detail"]
    )
    for item in items:
        table.add(item.command, item.state, item.detail)
    content = {
        "run": str(found.folder),
        "data": str(found.data),
        "kind": record["kind"],
        "complete": all(item.state == DONE for item in items),
        "steps": [vars(item) for item in items],
        "servers": servers,
        "next": upcoming,
    }
    running = [
        f"Server of arm {server['arm']} at {server['url']}: {server['failure'] or 'running'}" for server in servers
    ]
    emit(as_json, content, [*running, f"Bulk data: {found.data}", f"Next: {upcoming}"], [table])
