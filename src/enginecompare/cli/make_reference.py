from pathlib import Path
from typing import Annotated

from enginecompare.base.console import note
from enginecompare.base.files import format_bytes
from enginecompare.base.text import ec_command
from enginecompare.cli import options
from enginecompare.cli.output import emit


def command(
    teacher: Annotated[
        Path, options.path_option("--teacher", "DIR", "A teacher's full rows, as for `ec score --teacher`.")
    ],
    out: Annotated[Path, options.path_option("--out", "DIR", "A new folder for the reference.")],
    top_k: Annotated[int, options.count_option("--top-k", "Log-probs kept for each row.")] = 1024,
    vocab: Annotated[
        int | None, options.count_option("--vocab", "The vocabulary's size; columns beyond it are padding.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Cut a teacher's rows down to a compact top-k reference."""
    from enginecompare.blocks.precision.score_loose import make_reference

    windows, before, after = make_reference(teacher, out, top_k, vocab)
    made = {"reference": out, "windows": windows, "teacher_bytes": before, "reference_bytes": after}
    emit(as_json, made, [f"{out}: {format_bytes(after)} in place of {format_bytes(before)}."])
    note(f"Next: {ec_command('score', '--reference', out)} --arm NAME=DIR --out DIR")
