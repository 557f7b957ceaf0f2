from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from enginecompare.base.errors import InputError
from enginecompare.base.text import split_list
from enginecompare.cli import options
from enginecompare.cli.output import emit, name_next

if TYPE_CHECKING:
    from enginecompare.blocks.precision.result_files import Scored
    from enginecompare.protocol.panels import PanelKind


def _emit_scores(as_json: bool, scored: list["Scored"], folder: Path) -> None:
    from enginecompare.blocks.precision.result_files import require_sound
    from enginecompare.blocks.precision.tables import main_tables, panel_tables

    if as_json:
        panels = {
            one.derived.panel.name: {"files": one.files, "errors": one.errors, "tables": panel_tables(one.derived, {})}
            for one in scored
        }
        emit(True, {"folder": folder, "panels": panels})
    else:
        emit(
            False,
            {},
            [f"The results are in {folder}."],
            [table for one in scored for table in main_tables(one.derived, {})],
        )
    require_sound(scored)


def _pair(text: str) -> tuple[str, str]:
    sides = split_list(text)
    if len(sides) != 2:
        raise InputError(f"--pair takes two arms, as in A,B; found {text!r}.")
    return sides[0], sides[1]


def command(
    panel: Annotated[str | None, typer.Option(metavar="ID", help="In a run: only this panel.")] = None,
    teacher: Annotated[
        Path | None, options.path_option("--teacher", "DIR", "Loose files: a teacher's full rows (P-A).")
    ] = None,
    reference: Annotated[
        Path | None, options.path_option("--reference", "DIR", "Loose files: a top-k reference (P-B), or a sketch.")
    ] = None,
    plan: Annotated[
        Path | None, options.path_option("--plan", "FILE", "Loose files: windows, for arm against arm (Q2).")
    ] = None,
    arm: Annotated[
        list[str] | None, typer.Option(metavar="NAME=DIR", help="An arm's rows. Repeat it for each arm.")
    ] = None,
    pair: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Also give B - A. A side X+Y is the per-row mean of X and Y."),
    ] = None,
    repeat: Annotated[
        list[str] | None, typer.Option(metavar="NAME=DIR", help="A second pass of an arm, labelled NAMEr.")
    ] = None,
    out: Annotated[Path | None, options.path_option("--out", "DIR", "Where the results of loose files go.")] = None,
    vocab: Annotated[
        int | None, options.count_option("--vocab", "The vocabulary's size; columns beyond it are padding.")
    ] = None,
    top_k: Annotated[int | None, options.count_option("--top-k", "Use only each arm's top log-probs.")] = None,
    cli_records: Annotated[
        list[str] | None, typer.Option(metavar="NAME=FILE", help="Check an arm against CuteAFD's fidelity result.")
    ] = None,
    separate_capture: Annotated[
        bool, typer.Option("--separate-capture", help="Those records come from another capture.")
    ] = False,
    jobs: options.Jobs = None,
    run: options.RunFolder = None,
    protocol: options.ProtocolName = None,
    as_json: options.AsJson = False,
    cache_dir: options.CacheDir = None,
    data_dir: options.DataDir = None,
) -> None:
    """Score captured rows, in a run or as loose files."""
    sources: dict[PanelKind, Path | None] = {"teacher": teacher, "reference": reference, "pair": plan}
    given = {kind: path for kind, path in sources.items() if path}
    if given or arm or pair or repeat or out or vocab or top_k or cli_records:
        from enginecompare.blocks.precision.score_loose import LooseRows, score_loose

        if len(given) != 1 or out is None or panel:
            raise InputError(
                "Loose files need one of --teacher, --reference and --plan, and --out; --panel is for runs."
            )
        [(kind, source)] = given.items()
        loose = LooseRows(
            kind=kind,
            source=source,
            arms=options.named_paths("--arm", arm),
            pairs=[_pair(text) for text in pair or ()],
            repeats=options.named_paths("--repeat", repeat),
            cli_records=options.named_paths("--cli-records", cli_records),
            same_dump=not separate_capture,
            vocab=vocab,
            top_k=top_k,
        )
        _emit_scores(as_json, [score_loose(loose, out, options.default_jobs(jobs))], out)
        return

    from enginecompare.blocks.precision.panel_state import PanelState, chosen_panels
    from enginecompare.blocks.precision.score import ScoreStep
    from enginecompare.schedule.scheduler import carry_out
    from enginecompare.workflow.build_prompts import require_prompts
    from enginecompare.workflow.opening import open_run
    from enginecompare.workflow.status import next_command

    with open_run(options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir)) as opened:
        panels = chosen_panels(opened.protocol, panel)
        require_prompts(opened)
        steps = [ScoreStep(PanelState(opened, name), options.default_jobs(jobs)) for name in panels]
        for step in steps:
            carry_out(step)
        if not (scored := [step.scored for step in steps if step.scored]):
            raise InputError(f"There is nothing to score yet. Next: {next_command(opened)}")
        _emit_scores(as_json, scored, opened.folder / "q")
        name_next(opened)
