from pathlib import Path
from typing import Annotated

import typer

from enginecompare.base.files import write_atomic
from enginecompare.cli import options
from enginecompare.cli.output import emit

_EXIT_STATUS = {"pass": 0, "regression": 1, "inconclusive": 4}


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
    run: options.RunFolder = None,
    protocol: options.ProtocolName = None,
    as_json: options.AsJson = False,
) -> None:
    """Exit 1 on a regression beyond the margins, 4 if that is unclear."""
    from enginecompare.report.gate_reports import gate_markdown, gate_table, junit_xml
    from enginecompare.report.summary import EXPLORATORY
    from enginecompare.stats.gate import worst_status
    from enginecompare.workflow.gate import GateChoice, gate

    choice = GateChoice(baseline=baseline, candidate=candidate, against=against, measures=options.names(measures))
    gated = gate(options.choose(run, protocol), choice)
    checks, exploratory = gated.checks, gated.exploratory
    status = worst_status([check.status for check in checks])
    remarks = [EXPLORATORY] if exploratory else [f"Not as planned: {'; '.join(gated.gaps)}."] if gated.gaps else []
    table = gate_table(checks, status, " ".join(remarks))
    for path, content in ((junit, junit_xml(checks)), (markdown, gate_markdown(table))):
        if path:
            write_atomic(path, content)
    emit(
        as_json,
        {"status": status, "exploratory": exploratory, "checks": checks, "gaps": gated.gaps},
        tables=[table],
    )
    raise typer.Exit(_EXIT_STATUS[status])
