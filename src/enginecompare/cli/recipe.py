from pathlib import Path
from typing import Annotated

import typer

from enginecompare.base.console import note
from enginecompare.base.errors import CheckFailed, InputError
from enginecompare.cli import options
from enginecompare.cli.output import emit


def command(
    model: Annotated[Path, options.path_option("--model", "FILE", "The unquantised GGUF.")],
    out: Annotated[Path, options.path_option("--out", "FILE", "The new file. Its study goes into a folder beside it.")],
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Make the closest file that is no larger, such as 4.5GB.")
    ] = None,
    margin: Annotated[
        str | None, typer.Option(metavar="kl=N", help="Make the smallest file that is within this loss instead.")
    ] = None,
    text: options.Text = None,
    field: options.Field = None,
    imatrix: Annotated[
        str | None,
        typer.Option(metavar="FILE|auto", help="An imatrix, a text to make one from, or `auto` for a part of --text."),
    ] = None,
    windows: Annotated[int | None, options.count_option("--windows", "Confirm on so many. Default: 32.")] = None,
    no_speed: Annotated[bool, typer.Option("--no-speed", help="Do not time the files.")] = False,
    time_limit: options.SearchLimit = None,
    run: options.RunFolder = None,
    as_json: options.AsJson = False,
    cache_dir: options.CacheDir = None,
    data_dir: options.DataDir = None,
) -> None:
    """Make the best file of a size, and confirm it on fresh text."""
    from pydantic import ByteSize, TypeAdapter

    from enginecompare.cli.summarize import emit_summary
    from enginecompare.search.making import RecipeWishes
    from enginecompare.workflow.recipe import make_recipe
    from enginecompare.workflow.verify import verify_written

    margins = options.margins([margin] if margin else None)
    if bool(max_size) == bool(margins) or margins.keys() - {"kl"} or 0 in margins.values():
        raise InputError("Give either a size, as in --max-size 4.5GB, or a loss, as in --margin kl=0.02.")
    wishes = RecipeWishes(
        model=model,
        out=out,
        text=text,
        text_field=field,
        max_size=int(TypeAdapter(ByteSize).validate_python(options.size(max_size))) or 1 if max_size else None,
        margin=margins.get("kl"),
        imatrix=imatrix,
        windows=windows or 32,
        times=not no_speed,
        deadline=options.deadline(time_limit),
    )
    with make_recipe(wishes, options.choose(run, None, cache_dir=cache_dir, data_dir=data_dir)) as made:
        verification = verify_written(made.run, made.pages)
        if not verification.ok:
            raise CheckFailed("\n  ".join([f"{made.run.folder} does not verify:", *verification.failures[:20]]))
        assert made.summary.recipe
        arm, sentence = made.summary.recipe.choice
        again = made.hand_over(arm, wishes) if arm else None
    note(f"Verified {made.run.folder}: digest {verification.digest}")
    recipe = {"arm": arm, "found": sentence, "file": out if arm else None, "command": again}
    emit_summary(as_json, made.run, made.summary, {"digest": verification.digest, "recipe": recipe})
    if arm is None:
        raise CheckFailed(f"{sentence} So {out} is not written. Allow a larger loss, or confirm on more --windows.")
    if not as_json:
        emit(False, {}, ["", sentence, f"Wrote {out}. Without ec, this makes the same bytes:", "", f"  {again}"])
