from typing import Annotated

import typer

from enginecompare.base.errors import CheckFailed, InputError
from enginecompare.base.jsonio import Json
from enginecompare.base.text import counted
from enginecompare.cli import options
from enginecompare.cli.output import emit, name_next
from enginecompare.steps.redo import Redo


def _plan_lines(plan: Json) -> list[str]:
    lines = [
        f"{b['kind']:8} replicate {b['rep']:2}  {b['length']:>7,} {b['content']:10} x {b['level']:<3} seeds"
        f" {b['seeds'][0]}-{b['seeds'][-1]}"
        for b in plan["plan"]
    ]
    lines += [f"skipped  {s['length']:,} {s['content']} x {s['level']}: {s['reason']}" for s in plan["skipped"]]
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in plan["plan_requests"].items())
    sizes = f"{plan['prompt_tokens']:,} prompt tokens, up to {plan['max_tokens']:,} a reply"
    return [
        *lines,
        f"{counted(plan['requests'], 'request')} in {counted(plan['batches'], 'batch', 'batches')} ({kinds}); {sizes}.",
    ]


def command(
    arm: Annotated[
        str | None, typer.Argument(metavar="ARM", help="Its server is used if it runs, and else started and stopped.")
    ] = None,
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
    """Measure throughput and latency (Block T)."""
    from contextlib import nullcontext

    from enginecompare.cli.summarize import emit_receipts
    from enginecompare.report.throughput_tables import cache_probe_table
    from enginecompare.runs.opening import open_run, planned_run
    from enginecompare.steps.block_t import BlockTStep, Subset
    from enginecompare.steps.cache_probe import CacheProbeStep
    from enginecompare.steps.targets import Target

    choice = options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir, port=port, api_key_file=api_key_file)
    # A plan is the same for any arm that declares no skips of its own, so a dry run needs none.
    name = "" if dry_run and not (arm or label) else options.target_label(arm, base_url, label)
    subset = Subset(
        lengths=options.counts("--lengths", lengths),
        contents=options.names(contents),
        levels=options.counts("--levels", levels),
        replicates=replicates,
        warmup=not no_warmup,
        cached=not no_cached,
    )
    if cache_probe and (drift or max_tokens or subset != Subset()):
        raise InputError("--cache-probe goes with none of the flags that shape the grid.")
    with nullcontext(planned_run(choice)) if dry_run else open_run(choice) as opened:
        name = name or (opened.protocol.block_t.arms if opened.protocol.block_t else list(opened.protocol.arms))[0]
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
        if cache_probe:
            probe = CacheProbeStep(opened, target)
            if dry_run:
                emit(
                    as_json,
                    probe.plan(),
                    [f"{probe.plan()['requests']} requests, at lengths {list(probe.spec.lengths)}."],
                )
                return
            found = probe.measure()
            emit(as_json, found, tables=[cache_probe_table({probe.target.label: found})])
            errors = sum(bool(send["error"]) for entry in found["lengths"] for send in entry["sends"])
        else:
            step = BlockTStep(opened, target, subset, "drift" if drift else "main")
            if dry_run:
                emit(as_json, step.plan(), _plan_lines(step.plan()))
                return
            errors = step.measure()["errors_total"]
            emit_receipts(as_json, [opened.folder / step.name])
        name_next(opened)
    if errors:
        raise CheckFailed(
            f"{counted(errors, 'request')} failed; each reason is in the receipt. To send them again: --redo failed."
        )
