from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from enginecompare.base.console import note, warn
from enginecompare.base.errors import CheckFailed, InputError
from enginecompare.base.text import listing
from enginecompare.cli import options
from enginecompare.cli.output import emit

if TYPE_CHECKING:
    from enginecompare.report.summary import Summary
    from enginecompare.runs.run import Run


def emit_summary(
    as_json: bool, run: "Run", summary: "Summary", more: Mapping[str, object], everything: bool = False
) -> None:
    from enginecompare.display.terminal import terminal
    from enginecompare.report.exports import print_summary
    from enginecompare.runs import layout

    if as_json:
        totals = {key: value for results in summary.records.results for key, value in results.totals().items()}
        head = {"run": run.folder, "exploratory": summary.exploratory, **summary.audit.lists()}
        head["answer"] = summary.screen.answer
        if card := summary.card:
            head["card"] = {"conclusions": summary.card_conclusions, "facts": dict(card.facts)}
        emit(True, {**head, **totals, "tables": summary.tables, **more})
        return
    print_summary(summary, terminal(), everything=everything)
    more_here = "" if everything else ", or add --all"
    lines = ["", f"For the rest, open {run.folder / layout.SITE / 'index.html'}{more_here}."]
    emit(False, {}, [*lines, f"A model card to paste: {run.folder / layout.CARD}"] if summary.card else lines)


def emit_receipts(as_json: bool, files: Sequence[Path], everything: bool = False) -> None:
    from enginecompare.study.files import summarize_files

    summary = summarize_files(files)
    content = summary.content | {
        name: getattr(summary, name) for name in ("findings", "tables", "warnings", "disagreements")
    }
    emit(as_json, content, summary.sentences, [table for table in summary.tables if everything or not table.detail])
    for warning in summary.warnings:
        warn(warning)
    if summary.disagreements:
        head = "Stored values do not follow from the raw ones, which the tables use:"
        raise CheckFailed("\n  ".join([head, *summary.disagreements[:20]]))


def command(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help="Receipts, score, tails or per-position files, in place of a run."),
    ] = None,
    everything: options.Everything = False,
    against: Annotated[
        Path | None,
        options.path_option("--against", "RUN", "Lay the run beside an earlier one, or the published study's."),
    ] = None,
    readme: Annotated[
        Path | None, options.path_option("--readme", "FILE", "Also refresh this file's marked results section.")
    ] = None,
    run: options.RunFolder = None,
    protocol: options.ProtocolName = None,
    as_json: options.AsJson = False,
    cache_dir: options.CacheDir = None,
    data_dir: options.DataDir = None,
) -> None:
    """Audit a run, and write its summary, tables and site."""
    if files and (against or readme):
        raise InputError("--against and --readme are for a run, not for loose files.")
    if files:
        emit_receipts(as_json, [file.expanduser() for file in files], everything=True)
        return
    from enginecompare.study.against import lay_beside
    from enginecompare.workflow.opening import open_run
    from enginecompare.workflow.summarize import refresh_readme, summarize

    with open_run(options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir), stored=True) as opened:
        beside = lay_beside(opened, against) if against else None
        summary, _ = summarize(opened)
    if readme:
        refresh_readme(readme, opened, summary)
    more = {}
    if beside:
        found = {"reproduces": beside.reproduces, "earlier": beside.earlier, "passed_over": beside.passed_over}
        more["against"] = found | beside.content
    emit_summary(as_json, opened, summary, more, everything)
    if beside and not as_json:
        answers = {True: "reproduces", False: "does not show that it reproduces", None: "has no panel to set beside"}
        lines = [f"This run {answers[beside.reproduces]} the precision results in {beside.earlier}."]
        lines += [f"There is nothing earlier for {listing(beside.passed_over, 12)}."] if beside.passed_over else []
        emit(False, {}, lines, [table for table in beside.tables if everything or not table.detail])
    note(f"Next: {opened.command('verify')}")
