from typing import Annotated

import typer

from enginecompare.base.files import format_bytes
from enginecompare.base.text import resolve_name
from enginecompare.cli import options
from enginecompare.cli.output import emit, name_next
from enginecompare.runs.redo import Redo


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
    from enginecompare.blocks.precision.capture import capture_step
    from enginecompare.blocks.precision.capture_plan import CaptureSize, Pass, announce, passes_of
    from enginecompare.blocks.precision.panel_state import PanelState, chosen_panels
    from enginecompare.engines.adapter import Endpoint
    from enginecompare.engines.arms import require_sources
    from enginecompare.protocol.panels import TEACHER
    from enginecompare.schedule.scheduler import carry_out
    from enginecompare.schedule.step import RunOptions
    from enginecompare.workflow.build_prompts import prompts_state, require_prompts

    choice = options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir, port=port, api_key_file=api_key_file)
    with options.run_for(choice, dry_run) as opened:
        name, panels = resolve_name("arm", arm, opened.protocol.arms), chosen_panels(opened.protocol, panel)
        if dry_run and prompts_state(opened) != "done":
            specs = {one: opened.protocol.panels[one] for one in panels}
            outline = [
                {"panel": one, "label": label}
                for one, spec in specs.items()
                for label in (*[TEACHER] * (name == spec.teacher), *spec.labels(name) * (name in spec.arms))
            ]
            lines = ["{panel}, {label}".format_map(entry) for entry in outline]
            emit(as_json, {"passes": outline}, [*lines, "Their sizes are known after `ec build-prompts`."])
            return
        require_prompts(opened)
        require_sources(opened, name)
        states = [PanelState(opened, one) for one in panels]
        if not dry_run:
            for state in states:
                state.take_over_scores(opened)
        labels = passes_of(states, name, number)
        passes = [Pass.of(state, label, redo, afresh=redo is Redo.ALL) for state, label in labels]
        if dry_run:
            size = CaptureSize.of(opened, passes, discard_rows)
            lines = [
                f"{p.panel}, {p.label}: {p.windows} windows, {format_bytes(p.bytes)}, {p.rows_are}" for p in size.passes
            ]
            emit(as_json, size, [*lines, size.in_words()])
            return
        endpoint = None
        if base_url:
            model = opened.protocol.arms[name].served_model
            endpoint = Endpoint.at(base_url, opened.settings.api_key(name), model)
        size = announce(opened, passes, discard_rows)
        carry_out(capture_step(labels, RunOptions(discard_rows=discard_rows, redo=redo), endpoint), redo)
        emit(as_json, size, [] if size.passes else [f"Arm {name} is already captured."])
        name_next(opened)
