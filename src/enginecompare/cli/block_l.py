from typing import Annotated

import typer

from enginecompare.base.errors import CheckFailed
from enginecompare.base.jsonio import Json
from enginecompare.base.text import counted
from enginecompare.cli import options
from enginecompare.cli.output import emit, name_next
from enginecompare.steps.redo import Redo


def _plan_lines(plan: Json) -> list[str]:
    lines = []
    for stage in plan["stages"]:
        lines.append(
            f"{stage['stage']}: cap {stage['cap']:,}, {counted(stage['workers'], 'worker')}, gates:"
            f" {', '.join(stage['gates']) or 'none'}"
        )
        lines += [
            f"    {r['content']:10} prompt {r['prompt_index']} replicate {r['rep']}  seed {r['seed']}"
            for r in stage["requests"]
        ]
    return [*lines, f"{counted(plan['requests'], 'request')} in {counted(len(plan['stages']), 'stage')}."]


def command(
    arm: Annotated[
        str | None, typer.Argument(metavar="ARM", help="Its server is used if it runs, and else started and stopped.")
    ] = None,
    base_url: options.BaseUrl = None,
    label: options.Label = None,
    model: options.Model = None,
    out: options.Out = None,
    stages: Annotated[list[str] | None, typer.Option(metavar="L1,L2", help="Only these stages.")] = None,
    max_tokens: options.MaxTokens = None,
    ignore_gates: Annotated[
        bool, typer.Option("--ignore-gates", help="Go on past a closed gate. The run becomes exploratory.")
    ] = False,
    analyse: Annotated[
        bool, typer.Option("--analyse", help="Send nothing: analyse and judge the saved replies again.")
    ] = False,
    idle_timeout: options.IdleTimeout = None,
    no_probe: options.NoProbe = False,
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
    """Collect long replies in stages, and judge them (Block L)."""
    from contextlib import nullcontext

    from enginecompare.cli.summarize import emit_receipts
    from enginecompare.runs.opening import open_run, planned_run
    from enginecompare.steps.block_l import BlockLStep
    from enginecompare.steps.targets import Target

    choice = options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir, port=port, api_key_file=api_key_file)
    if analyse and (arm or label):  # no server is needed, so a label will do without its URL
        arm, label, base_url = None, arm or label, base_url or "localhost"
    name = "" if dry_run and not (arm or label) else options.target_label(arm, base_url, label)
    with nullcontext(planned_run(choice)) if dry_run else open_run(choice) as opened:
        name = name or (opened.protocol.block_l.arms if opened.protocol.block_l else list(opened.protocol.arms))[0]
        target = Target(
            label=name,
            base_url=base_url,
            model=model,
            out=out,
            max_tokens=max_tokens,
            idle_timeout_s=idle_timeout,
            probe=not no_probe,
            redo=redo,
        )
        step = BlockLStep(opened, target, options.names(stages), ignore_gates)
        if dry_run:
            emit(as_json, step.plan(), _plan_lines(step.plan()))
            return
        receipt = step.analyse_again() if analyse else step.measure()
        emit_receipts(as_json, [opened.folder / step.name])
        name_next(opened)
    if analyse:
        return
    if gate := step.closed_gate(step.stages[-1]):
        raise CheckFailed(
            f"Later stages do not run: {gate}.\nMend the cause and pass --redo failed, or go on with --ignore-gates."
        )
    if errors := sum(stage["errors"] for stage in receipt["stages"] if stage["stage"] in step.stages):
        raise CheckFailed(
            f"{counted(errors, 'request')} failed; each reason is in the receipt. To send them again: --redo failed."
        )
