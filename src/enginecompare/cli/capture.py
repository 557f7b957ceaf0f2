from typing import Annotated

import typer

from enginecompare.base.files import format_bytes
from enginecompare.base.text import resolve_name
from enginecompare.base.urls import normalise_base_url
from enginecompare.cli import options
from enginecompare.cli.output import emit, name_next
from enginecompare.steps.redo import Redo


def command(
    arm: Annotated[str, typer.Argument(metavar="ARM", help="An arm; a panel's teacher is one too.")],
    panel: Annotated[str | None, typer.Option(metavar="ID", help="Only this panel.")] = None,
    number: Annotated[int | None, options.count_option("--pass", "Only this pass, counting from 1.")] = None,
    base_url: options.BaseUrl = None,
    discard_rows: options.DiscardRows = False,
    redo: options.RedoChoice = Redo.NONE,
    run: options.RunFolder = None,
    protocol: options.ProtocolName = None,
    dry_run: options.DryRun = False,
    as_json: options.AsJson = False,
    cache_dir: options.CacheDir = None,
    data_dir: options.DataDir = None,
    port: options.Port = None,
    api_key_file: options.ApiKeyFile = None,
) -> None:
    """Capture an arm's teacher-forced rows of logits (Block Q)."""
    from contextlib import nullcontext

    from enginecompare.engines.adapter import Endpoint
    from enginecompare.runs.opening import open_run, planned_run
    from enginecompare.steps.capture import CaptureOptions, announce, capture
    from enginecompare.steps.capture_plan import describe_passes, describe_size, labels_of, panel_states, plan_pass

    choice = options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir, port=port, api_key_file=api_key_file)
    with nullcontext(planned_run(choice)) if dry_run else open_run(choice) as opened:
        name = resolve_name("arm", arm, opened.protocol.arms)
        states = panel_states(opened, panel)
        for state in [] if dry_run else states:
            state.take_over_scores(opened)
        labels = labels_of(states, name, number)
        passes = [plan_pass(state, label, redo) for state, label in labels]
        if dry_run:
            plan = describe_passes(opened, passes, discard_rows)
            lines = [
                f"{p['panel']}, {p['label']}: {p['windows']} windows, {format_bytes(p['bytes'])}, {p['rows_are']}"
                for p in plan["passes"]
            ]
            emit(as_json, plan, [*lines, describe_size(plan)])
            return
        served_model = opened.protocol.arms[name].served_model
        endpoint = (
            Endpoint(url=normalise_base_url(base_url), key=opened.settings.api_key(name), model=served_model)
            if base_url
            else None
        )
        plan = announce(opened, passes, discard_rows)
        capture(opened, labels, CaptureOptions(discard_rows, redo, endpoint))
        emit(as_json, plan, [] if plan["passes"] else [f"Arm {name} is already captured."])
        name_next(opened)
