from pathlib import Path
from typing import Annotated

import typer

from enginecompare.base.console import note
from enginecompare.base.text import ec_command
from enginecompare.cli import options
from enginecompare.cli.output import emit

_ARM_HELP = (
    "A transformers dtype (float16), a quantisation to make (Q4_0), a .gguf file, a URL, image:REFERENCE [ARGUMENTS] "
    "or command:COMMAND. Repeat it for each arm; the first is the baseline."
)


def command(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the protocol goes.")],
    arm: Annotated[list[str] | None, typer.Option(metavar="[NAME=]FORM", help=_ARM_HELP)] = None,
    model: Annotated[
        str | None, typer.Option(metavar="ID|DIR", help="A Hub id, with @REVISION if you like, or a folder.")
    ] = None,
    text: Annotated[
        Path | None, options.path_option("--text", "PATH", "For Block Q: a folder, or a text, JSON Lines or CSV file.")
    ] = None,
    prompts: Annotated[
        Path | None, options.path_option("--prompts", "PATH", "For Blocks T and L, in the same forms.")
    ] = None,
    field: Annotated[str | None, typer.Option(metavar="NAME", help="The field or column that holds the text.")] = None,
    size: Annotated[str, typer.Option(metavar="PRESET", help="small, medium or large.")] = "small",
    blocks: Annotated[
        list[str] | None, typer.Option(metavar="q,t,l", help="Default: Q and T, as far as the arms allow.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Write the protocol for a study of your own."""
    from enginecompare.drafts.arm_forms import parse_arms
    from enginecompare.drafts.drafter import Wishes
    from enginecompare.workflow.init import init

    wishes = Wishes(
        arms=parse_arms(arm or []),
        model=model,
        text=text,
        prompts=prompts,
        text_field=field,
        size=size,
        blocks=options.names(blocks),
    )
    made = init(folder.expanduser(), wishes)
    what = f"arms {', '.join(made.arms)}; Block {', '.join(made.blocks).upper()}"
    emit(as_json, made, [f"Wrote {made.protocol}: {what}.", made.cost_in_words()])
    note(f"Next: {ec_command('run', '--protocol', folder)}")
