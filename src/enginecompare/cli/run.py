from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from enginecompare.base.console import note
from enginecompare.base.errors import CheckFailed, InputError
from enginecompare.cli import options
from enginecompare.cli.output import emit, name_explain
from enginecompare.runs.redo import Redo

if TYPE_CHECKING:
    from enginecompare.display.table import Table


def _show(tables: list["Table"]) -> None:
    from enginecompare.display.terminal import print_tables, terminal

    print_tables(tables, terminal(stderr=True))
    note("")


def command(
    run: options.RunFolder = None,
    protocol: options.ProtocolName = None,
    discard_rows: options.DiscardRows = False,
    reuse: Annotated[
        Path | None, options.path_option("--reuse", "RUN", "Take over what fits of this earlier run's Block Q.")
    ] = None,
    reuse_teacher: Annotated[
        Path | None, options.path_option("--reuse-teacher", "RUN", "Take over only its teacher's rows.")
    ] = None,
    windows: Annotated[
        int | None, options.count_option("--windows", "Take a random sample to at least this size, within its plan.")
    ] = None,
    time_limit: options.TimeLimit = None,
    jobs: options.Jobs = None,
    redo: options.RedoChoice = Redo.NONE,
    everything: options.Everything = False,
    dry_run: options.DryRun = False,
    as_json: options.AsJson = False,
    cache_dir: options.CacheDir = None,
    data_dir: options.DataDir = None,
    port: options.Port = None,
    api_key_file: options.ApiKeyFile = None,
) -> None:
    """Run every step in order. Run it again to resume."""
    from enginecompare.cli.summarize import emit_summary
    from enginecompare.schedule.scheduler import require_sound_arms
    from enginecompare.schedule.step import RunOptions
    from enginecompare.workflow.doctor import require_locks
    from enginecompare.workflow.opening import open_run, planned_run, unchanged_run
    from enginecompare.workflow.run_all import RunPlan, check_before_running, run_all
    from enginecompare.workflow.verify import verify_written

    choice = options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir, port=port, api_key_file=api_key_file)
    planned = planned_run(choice)
    plan = RunPlan.of(planned)  # also finds a wrong setting before anything is frozen or written
    if reuse and reuse_teacher:
        raise InputError("Give --reuse or --reuse-teacher, not both.")
    folder = reuse or reuse_teacher
    earlier = unchanged_run(options.choose(folder, None, data_dir=planned.settings.data_dir)) if folder else None
    if dry_run:
        require_locks(planned)
        commands = [f"fetch  ({plan.fetch.in_words()})", "build-prompts", *plan.commands, "summarize", "verify"]
        emit(as_json, {"fetch": plan.fetch, **plan.details}, [f"ec {command}" for command in commands])
        return

    flags = RunOptions(
        redo=redo,
        discard_rows=discard_rows,
        jobs=options.default_jobs(jobs),
        earlier=earlier,
        only_teacher=reuse is None,
        windows=windows or 0,
        deadline=options.deadline(time_limit),
    )
    check_before_running(planned, redo)
    with open_run(choice) as opened:
        finished = run_all(opened, flags, None if everything else _show)
        verification = verify_written(opened, finished.pages)
    if not verification.ok:
        note(f"{opened.folder} does not verify.")
    elif verification.reservations:
        note(f"{opened.folder}: {verification.closing_line}")
    else:
        note(f"Verified {opened.folder}: digest {verification.digest}")
    failures = finished.failures + verification.failures
    emit_summary(
        as_json,
        opened,
        finished.summary,
        {"digest": verification.digest, "evidence_digest": verification.evidence_digest, "failures": failures},
        everything,
    )
    name_explain(opened, finished.summary.records.decisions)
    require_sound_arms(finished.arm_errors, "The rest of the run has ended. The same command tries again.")
    if failures:
        coverages = finished.summary.records.coverages
        can_retry = any(coverage.failed or coverage.obstacle for coverage in coverages)
        advice = [f"To measure again what failed: {opened.command('run', '--redo', 'failed')}"] if can_retry else []
        raise CheckFailed("\n  ".join(["The run has ended, with failures:", *failures[:20], *advice]))
