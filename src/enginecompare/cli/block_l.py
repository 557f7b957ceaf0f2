from typing import TYPE_CHECKING, Annotated

import typer

from enginecompare.base.errors import CheckFailed
from enginecompare.base.text import counted
from enginecompare.cli import options
from enginecompare.cli.output import emit, name_next, require_no_failed_requests
from enginecompare.runs.redo import Redo

if TYPE_CHECKING:
    from enginecompare.blocks.long_output.steps import StagesJob


def _print_plan(as_json: bool, job: "StagesJob") -> None:
    lines, total = [], sum(len(stage.requests) for stage in job.chosen)
    for stage in job.chosen:
        gates = ", ".join(stage.gates) or "none"
        lines.append(f"{stage.stage}: cap {stage.cap:,}, {counted(stage.workers, 'worker')}, gates: {gates}")
        lines += [
            f"    {r.content:10} prompt {r.prompt_index} replicate {r.rep}  seed {r.seed}" for r in stage.requests
        ]
    lines.append(f"{counted(total, 'request')} in {counted(len(job.chosen), 'stage')}.")
    emit(as_json, {"label": job.target.label, "requests": total, "stages": job.chosen}, lines)


def command(
    arm: options.ServedArm = None,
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
    from enginecompare.blocks.long_output.plan import declared_stages
    from enginecompare.blocks.long_output.steps import StagesJob, StagesStep
    from enginecompare.cli.summarize import emit_receipts
    from enginecompare.client.targets import Target
    from enginecompare.schedule.scheduler import carry_out
    from enginecompare.workflow.build_prompts import require_prompts

    choice = options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir, port=port, api_key_file=api_key_file)
    if analyse and (arm or label):  # no server is needed, so a label will do without its URL
        arm, label, base_url = None, arm or label, base_url or "localhost"
    name = "" if dry_run and not (arm or label) else options.target_label(arm, base_url, label)
    with options.run_for(choice, dry_run) as opened:
        target = Target(
            label=name or declared_stages(opened.protocol).arms[0],
            base_url=base_url,
            model=model,
            out=out,
            max_tokens=max_tokens,
            idle_timeout_s=idle_timeout,
            probe=not no_probe,
        )
        job = StagesJob(opened, target, options.names(stages), ignore_gates)
        if dry_run:
            _print_plan(as_json, job)
            return
        if analyse:
            job.analyse_again()
        else:
            require_prompts(opened)
            carry_out(StagesStep(job), redo)
        emit_receipts(as_json, [opened.folder / job.name])
        name_next(opened)
    if analyse:
        return
    if reason := job.why_stopped(job.chosen[-1]):
        raise CheckFailed(
            f"Later stages do not run: {reason}.\nMend the cause and pass --redo failed, or go on with --ignore-gates."
        )
    require_no_failed_requests(opened, job.failed())
