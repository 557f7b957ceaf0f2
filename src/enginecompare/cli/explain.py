from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from enginecompare.base.errors import INCONCLUSIVE_STATUS, InputError
from enginecompare.cli import options
from enginecompare.cli.output import emit

_PLACES_SHOWN = 3


def command(
    arm: Annotated[str, typer.Argument(metavar="ARM", help="The arm that is worse.")],
    baseline: Annotated[
        str | None, typer.Option(metavar="ARM", help="Default: that of its comparison, or else the teacher.")
    ] = None,
    build: Annotated[
        list[Path] | None,
        options.path_option("--build", "DIR", "A build between the baseline's and the arm's. Repeat it, in order."),
    ] = None,
    time_limit: options.SearchLimit = None,
    run: options.RunFolder = None,
    protocol: options.ProtocolName = None,
    as_json: options.AsJson = False,
    cache_dir: options.CacheDir = None,
    data_dir: options.DataDir = None,
    port: options.Port = None,
) -> None:
    """Find out why an arm is worse in precision."""
    from enginecompare.blocks.registry import records_of
    from enginecompare.display.exhibits import Choice, Exhibits
    from enginecompare.display.screen import wrapped
    from enginecompare.display.terminal import terminal
    from enginecompare.report.show import print_exhibits
    from enginecompare.runs import layout
    from enginecompare.search.causes import Explanation, chosen_pair, precision_decisions
    from enginecompare.search.explaining import Explainer
    from enginecompare.search.trials import OutOfTime
    from enginecompare.workflow.opening import open_run, read_record
    from enginecompare.workflow.summarize import summarize

    choice = options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir, port=port)
    read_record(choice.locate())
    with open_run(choice) as opened:
        records = records_of(opened)
        pair = chosen_pair(records, arm, baseline)
        decisions = precision_decisions(records, pair) if pair[0] != pair[1] else []
        if all(one.outcome == "not checked" and records.hindrance(one.measure.part, pair[1]) for one in decisions):
            raise InputError(
                f"The run has not measured the precision of {pair[1]} beside {pair[0]}, and ec explain looks only at"
                f" precision. Name another arm or --baseline, or see {opened.command('status')}"
            )
        explainer = Explainer(records, pair, build or (), options.deadline(time_limit))
        explainer.search.is_finished = not explainer.has_work
        if explainer.has_work:  # or else the run stays as it is
            try:
                with suppress(OutOfTime):
                    explainer.explain()
            finally:  # a summary that is older than the trials would not verify
                summarize(opened)
    explanation, search = Explanation(records, explainer.search), explainer.search
    stored = explanation.stored().as_json()
    stored["causes"] = [one.as_json() | {"reproduce": explainer.reproduces(one.text)} for one in explanation.causes]
    lines = [line for term, text in explanation.lines() for line in wrapped(text, opening=f"{term:8}")]
    emit(as_json, stored | {"is_finished": search.is_finished}, ["", *wrapped(explanation.found), *lines])
    if not as_json and (search.part or explanation.causes):
        if search.part:
            shown = records.results_of(search.part).exhibits(opened, Choice(["tokens"], [pair[1]], _PLACES_SHOWN))
            print_exhibits(Exhibits(passages=shown.passages), terminal())
        again = explainer.reproduces(explanation.causes[0].text if explanation.causes else "")
        page = opened.folder / layout.SITE / "causes.html"
        emit(False, {}, ["", "To reproduce it:", f"  {again}", "", f"For the trials, open {page}."])
    raise typer.Exit(0 if search.is_finished else INCONCLUSIVE_STATUS)
