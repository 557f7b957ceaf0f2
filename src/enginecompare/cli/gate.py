from pathlib import Path
from typing import Annotated

import typer

from enginecompare.base.errors import INCONCLUSIVE_STATUS, CheckFailed
from enginecompare.base.files import write_atomic
from enginecompare.cli import options
from enginecompare.cli.output import emit, name_explain

_EXIT_STATUS = {"pass": 0, "regression": CheckFailed.exit_status, "inconclusive": INCONCLUSIVE_STATUS}


def command(
    candidate: Annotated[str | None, typer.Option(metavar="ARM", help="Default: each declared comparison's.")] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="ARM", help="Default: the declared one; with --against, the same arm.")
    ] = None,
    against: Annotated[
        Path | None, options.path_option("--against", "RUN", "Take the baseline from this earlier run.")
    ] = None,
    measures: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Only these: a measure (t.decode), a metric (kl), a panel, or q, t or l."),
    ] = None,
    junit: Annotated[Path | None, options.path_option("--junit", "FILE", "Write JUnit XML here.")] = None,
    markdown: Annotated[
        Path | None, options.path_option("--markdown", "FILE", "Write a Markdown summary here.")
    ] = None,
    skip_inconclusive: Annotated[
        bool, typer.Option("--skip-inconclusive", help="Exit 0 where the result is unclear, and write it as skipped.")
    ] = False,
    run: options.RunFolder = None,
    protocol: options.ProtocolName = None,
    as_json: options.AsJson = False,
) -> None:
    """Exit 1 on a regression beyond the margins, 4 if that is unclear."""
    from enginecompare.report.gate import gate_markdown, gate_tables, junit_xml
    from enginecompare.workflow.gate import GateChoice, gate
    from enginecompare.workflow.opening import stored_run

    choice = GateChoice(baseline=baseline, candidate=candidate, against=against, measures=options.names(measures))
    gated = gate(options.choose(run, protocol), choice)
    tables = gate_tables(gated, skips_inconclusive=skip_inconclusive)
    if junit:
        write_atomic(junit, junit_xml(gated, skips_inconclusive=skip_inconclusive))
    if markdown:
        write_atomic(markdown, gate_markdown(tables))
    emit(as_json, {"status": gated.status, **vars(gated)}, tables=tables)
    if gated.status == "regression" and against is None:
        name_explain(stored_run(options.choose(run, protocol)), [one.decision for one in gated.checks])
    raise typer.Exit(0 if skip_inconclusive and gated.status == "inconclusive" else _EXIT_STATUS[gated.status])
