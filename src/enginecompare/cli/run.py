from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from enginecompare.base.console import note
from enginecompare.base.errors import CheckFailed, InputError
from enginecompare.cli import options
from enginecompare.cli.output import emit
from enginecompare.steps.redo import Redo

if TYPE_CHECKING:
    from enginecompare.steps.panel_output import Scored


def _show_first_panel(scored: "Scored") -> None:
    from enginecompare.report.precision_tables import panel_tables
    from enginecompare.report.terminal import print_tables, terminal

    print_tables(panel_tables(scored.panel, scored.results, {})[:1], terminal(stderr=True))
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
    jobs: options.Jobs = None,
    redo: options.RedoChoice = Redo.NONE,
    dry_run: options.DryRun = False,
    as_json: options.AsJson = False,
    cache_dir: options.CacheDir = None,
    data_dir: options.DataDir = None,
    port: options.Port = None,
    api_key_file: options.ApiKeyFile = None,
) -> None:
    """Run every step in order. Run it again to resume."""
    from enginecompare.cli.summarize import emit_summary
    from enginecompare.runs.opening import open_run, planned_run, read_record
    from enginecompare.steps.capture import CaptureOptions
    from enginecompare.steps.fetch import describe_size
    from enginecompare.steps.reuse import Earlier
    from enginecompare.steps.run_all import plan_run, run_all
    from enginecompare.steps.verify import verify_run

    choice = options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir, port=port, api_key_file=api_key_file)
    plan = plan_run(planned_run(choice))  # also finds a wrong setting before anything is frozen or written
    if reuse and reuse_teacher:
        raise InputError("Give --reuse or --reuse-teacher, not both.")
    earlier = Earlier(folder, only_teacher=reuse is None) if (folder := reuse or reuse_teacher) else None
    if earlier:
        read_record(earlier.folder)
    if dry_run:
        captures = [
            f"capture {c['arm']} --panel {c['panel']}" + (f"  (cannot: {c['cannot']})" if c["cannot"] else "")
            for c in plan["captures"]
        ]
        steps = [
            f"fetch  ({describe_size(plan['fetch'])})",
            "build-prompts",
            *captures,
            *["score"] * bool(captures),
            *plan["serving"],
        ]
        emit(as_json, plan, [f"ec {step}" for step in (*steps, "summarize", "verify")])
        return
    with open_run(choice) as opened:
        outcome = run_all(
            opened, CaptureOptions(discard_rows, redo), options.default_jobs(jobs), _show_first_panel, earlier
        )
        verification = verify_run(opened.folder)
    note(
        f"Verified {opened.folder}: digest {verification.digest}"
        if verification.ok
        else f"{opened.folder} does not verify."
    )
    failures = outcome.failures + verification.failures
    emit_summary(as_json, opened, outcome.summary, {"digest": verification.digest, "failures": failures})
    if failures:
        raise CheckFailed("\n  ".join(["The run is complete, with failures:", *failures[:20]]))
