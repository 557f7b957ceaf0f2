import shlex
from collections.abc import Iterator, Mapping
from typing import Annotated

import typer

from enginecompare.base.console import note
from enginecompare.base.errors import InputError
from enginecompare.base.text import resolve_name
from enginecompare.cli import options
from enginecompare.cli.output import emit, name_next


def _outline(content: Mapping[str, object], indent: str = "") -> Iterator[str]:
    for key, value in content.items():
        if isinstance(value, dict) and value:
            yield f"{indent}{key}:"
            yield from _outline(value, indent + "    ")
        elif value not in ({}, [], None):
            yield f"{indent}{key} = {shlex.join(map(str, value)) if isinstance(value, list) else value}"


def command(
    arm: Annotated[
        str | None, typer.Argument(metavar="ARM", help="With --stop it may be left out: all are stopped.")
    ] = None,
    capture: Annotated[
        bool, typer.Option("--capture", help="Launch it for `ec capture`. It cannot then be timed.")
    ] = False,
    stop: Annotated[bool, typer.Option("--stop", help="Stop the server.")] = False,
    run: options.RunFolder = None,
    protocol: options.ProtocolName = None,
    dry_run: options.DryRun = False,
    as_json: options.AsJson = False,
    cache_dir: options.CacheDir = None,
    data_dir: options.DataDir = None,
    port: options.Port = None,
    api_key_file: options.ApiKeyFile = None,
) -> None:
    """Start an arm's server and leave it running once it is ready, or stop it."""
    from enginecompare.engines.launch_record import plan_serve
    from enginecompare.engines.launches import launches, start
    from enginecompare.engines.launches import stop as stop_server
    from enginecompare.workflow.opening import open_run, planned_run, stored_run

    choice = options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir, port=port, api_key_file=api_key_file)
    planned = stored_run(choice) if stop else planned_run(choice)
    name = arm and resolve_name("arm", arm, planned.protocol.arms)
    if stop and dry_run:
        raise InputError("--stop has no dry run; `ec status` shows what is running.")
    if stop:
        with open_run(choice, stored=True) as opened:
            chosen = [launch for launch in launches(opened) if name in (None, launch.arm)]
            for launch in chosen:
                stop_server(opened, launch)
        stopped = [launch.arm for launch in chosen]
        emit(as_json, {"stopped": stopped}, [f"Stopped {', '.join(stopped)}." if stopped else "No server was running."])
        name_next(opened)
        return
    if not name:
        raise InputError(f"Name an arm: {', '.join(planned.protocol.arms)}.")
    plan = plan_serve(planned, name, capture)
    if dry_run:
        emit(as_json, plan, _outline(plan.as_json()))
        return
    with open_run(choice) as opened, opened.step("serve"):
        launch = start(opened, name, capture, kept=True)
    url = launch.server.endpoint.url
    emit(as_json, {"arm": name, "mode": plan.mode, "url": url, "record": launch.state.record}, [url])
    step = "capture" if capture else "block-t"
    note(f"Next: {opened.command(step, name)}\nThen: {opened.command('serve', name, '--stop')}")
