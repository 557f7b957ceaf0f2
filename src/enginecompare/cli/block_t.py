from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from enginecompare.base.errors import InputError
from enginecompare.base.text import counted
from enginecompare.cli import options
from enginecompare.cli.output import emit, name_next, require_no_failed_requests
from enginecompare.runs.redo import Redo

if TYPE_CHECKING:
    from enginecompare.blocks.throughput.steps import GridJob
    from enginecompare.client.request import Request
    from enginecompare.client.targets import Target
    from enginecompare.runs.run import Run


def _plan_lines(job: "GridJob") -> list[str]:
    plan = job.outline()
    lines = [
        f"{slot.kind:8} replicate {slot.rep:2}  {slot.length:>7,} {slot.content:10} x {slot.level:<3} seeds"
        f" {seeds[0]}-{seeds[-1]}"
        for slot, seeds in ((batch.slot, batch.seeds) for batch in job.plan.chosen)
    ]
    lines += ["skipped  {length:,} {content} x {level}: {reason}".format_map(skip) for skip in plan.skipped]
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in plan.plan_requests.items())
    sizes = f"{plan.prompt_tokens:,} prompt tokens, up to {plan.max_tokens:,} a reply"
    return [
        *lines,
        f"{counted(plan.requests, 'request')} in {counted(plan.batches, 'batch', 'batches')} ({kinds}); {sizes}.",
    ]


def _rounds(run: "Run", flags: "Target", redo: Redo, dry_run: bool, as_json: bool) -> None:
    from enginecompare.blocks.throughput.records import GRID_RECEIPT
    from enginecompare.blocks.throughput.steps import GridRounds
    from enginecompare.cli.summarize import emit_receipts
    from enginecompare.schedule.scheduler import carry_out, require_sound_arms
    from enginecompare.workflow.build_prompts import require_prompts

    if dry_run:
        outline = GridRounds(run, flags).outline()
        emit(as_json, outline, outline.lines())
        return
    require_prompts(run)
    step = GridRounds(run, flags)
    errors = carry_out(step, redo)
    if measured := step.participants():
        emit_receipts(as_json, [run.folder / GRID_RECEIPT.path(arm) for arm in measured])
    require_sound_arms(errors)
    name_next(run)
    require_no_failed_requests(run, step.failed())


def command(
    arm: options.ServedArm = None,
    base_url: options.BaseUrl = None,
    label: options.Label = None,
    model: options.Model = None,
    out: options.Out = None,
    lengths: Annotated[list[str] | None, typer.Option(metavar="N,N", help="Only these prompt lengths.")] = None,
    contents: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Only these contents.")] = None,
    levels: Annotated[
        list[str] | None, typer.Option(metavar="N,N", help="These numbers of streams, in the grid or not.")
    ] = None,
    replicates: Annotated[int | None, options.count_option("--replicates", "This many replicates.")] = None,
    max_tokens: options.MaxTokens = None,
    no_warmup: Annotated[bool, typer.Option("--no-warmup", help="Leave the warm-up out.")] = False,
    no_cached: Annotated[bool, typer.Option("--no-cached", help="Leave the cached cell out.")] = False,
    drift: Annotated[bool, typer.Option("--drift", help="Measure the drift repeat instead of the grid.")] = False,
    drift_at_once: Annotated[
        bool, typer.Option("--drift-at-once", help="Measure the drift repeat that follows the grid in its launch.")
    ] = False,
    cache_probe: Annotated[
        bool, typer.Option("--cache-probe", help="Send the prefix-cache probe instead of the grid.")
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
    """Measure throughput and latency (Block T). In rounds, it measures all arms."""
    from enginecompare.blocks.throughput.grid import Subset, declared_grid
    from enginecompare.blocks.throughput.steps import CacheProbeJob, GridJob
    from enginecompare.blocks.throughput.tables import cache_probe_table
    from enginecompare.cli.summarize import emit_receipts
    from enginecompare.client.targets import Target
    from enginecompare.schedule.scheduler import carry_out
    from enginecompare.workflow.build_prompts import require_prompts
    from enginecompare.workflow.opening import planned_run

    choice = options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir, port=port, api_key_file=api_key_file)
    # Rounds are of all arms, and a plan is the same for any arm that declares no skips of its own.
    needs_no_arm = dry_run or (not cache_probe and declared_grid(planned_run(choice).protocol).rounds)
    name = "" if needs_no_arm and not (arm or label or base_url) else options.target_label(arm, base_url, label)
    subset = Subset(
        lengths=options.counts("--lengths", lengths),
        contents=options.names(contents),
        levels=options.counts("--levels", levels),
        replicates=replicates,
        warmup=not no_warmup,
        cached=not no_cached,
    )
    if drift and drift_at_once:
        raise InputError("Give --drift or --drift-at-once, not both.")
    phase = "drift" if drift else "drift-at-once" if drift_at_once else "main"
    if cache_probe and (phase != "main" or max_tokens or subset != Subset()):
        raise InputError("--cache-probe goes with none of the flags that shape the grid.")
    with options.run_for(choice, dry_run) as opened:
        target = Target(
            label=name or declared_grid(opened.protocol).arms[0],
            base_url=base_url,
            model=model,
            out=out,
            max_tokens=max_tokens,
            idle_timeout_s=idle_timeout,
            probe=not no_probe,
        )
        is_alone = cache_probe or base_url or model or out or max_tokens or subset != Subset()
        if declared_grid(opened.protocol).rounds and phase != "main":
            emit(as_json, {}, ["Rounds need no drift repeat, so there is nothing to measure."])
            return
        if declared_grid(opened.protocol).rounds and not is_alone:
            _rounds(opened, target.checked(opened) if name else target, redo, dry_run, as_json)
            return
        if not (name or dry_run):
            raise InputError("These flags measure one arm alone, outside the rounds. Name that arm.")
        if cache_probe:
            probe = CacheProbeJob(opened, target)
            if dry_run:
                probed, total = list(probe.spec.lengths), len(probe.spec.lengths) * probe.spec.sends
                plan = {"label": probe.arm, "lengths": probed, "requests": total}
                emit(as_json, plan, [f"{total} requests, at lengths {probed}."])
                return
            require_prompts(opened)
            carry_out(probe.as_step(), redo)
            emit(as_json, probe.record, tables=[cache_probe_table([probe.record])])
            failed: Sequence[Request] = probe.failed()
        else:
            job = GridJob(opened, target, subset, phase=phase)
            if dry_run:
                emit(as_json, job.outline(), _plan_lines(job))
                return
            require_prompts(opened)
            carry_out(job.as_step(), redo)
            emit_receipts(as_json, [opened.folder / job.name])
            failed = job.failed()
        name_next(opened)
    require_no_failed_requests(opened, failed)
