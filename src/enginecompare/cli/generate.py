from typing import Annotated

import typer

from enginecompare.base.errors import InputError
from enginecompare.base.text import resolve_name
from enginecompare.cli import options
from enginecompare.cli.output import emit, name_next, require_no_failed_requests
from enginecompare.runs.redo import Redo


def command(
    arm: Annotated[
        str | None, typer.Argument(metavar="[ARM]", help="Only collect this arm's replies. Default: the whole panel.")
    ] = None,
    score: Annotated[bool, typer.Option("--score", help="Only have the teacher score the saved replies.")] = False,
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
    """Collect greedy replies, and have a teacher score them (Block Q)."""
    from enginecompare.blocks.generated.plan import GeneratedPlan, declared_panel
    from enginecompare.blocks.generated.records import ALONE
    from enginecompare.blocks.generated.sample import PromptSample
    from enginecompare.blocks.generated.steps import PanelStep
    from enginecompare.blocks.generated.tables import regret_table
    from enginecompare.schedule.scheduler import carry_out, require_sound_arms
    from enginecompare.workflow.build_prompts import require_prompts

    if arm and score:
        raise InputError("The teacher scores the replies of all arms together. Leave out the arm, or --score.")
    choice = options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir, port=port, api_key_file=api_key_file)
    with options.run_for(choice, dry_run) as opened:
        panel = declared_panel(opened.protocol)
        if dry_run:
            arms = [resolve_name("arm of this panel", arm, panel.arms)] if arm else [] if score else panel.arms
            ways, teacher = [ALONE, *panel.conditions], None if arm else panel.teacher
            lines = [f"{name} answers in up to {panel.max_tokens:,} tokens: {', '.join(ways)}" for name in arms]
            lines += [f"{teacher} scores the replies"] if teacher else []
            emit(as_json, {"arms": arms, "conditions": ways, "teacher": teacher}, lines)
            return
        require_prompts(opened)
        plan = GeneratedPlan(opened)
        name = resolve_name("arm of this panel", arm, plan.arms) if arm else None
        step = PanelStep.part(plan, name) if arm or score else PanelStep.whole(plan)
        errors = carry_out(step, redo)
        table = regret_table(PromptSample.on_disk(plan))
        emit(as_json, {"tables": [table]}, [], [table] if table.rows else [])
        name_next(opened)
    require_sound_arms(errors)
    require_no_failed_requests(opened, step.failed())
