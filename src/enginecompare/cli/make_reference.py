from pathlib import Path
from typing import Annotated

import typer

from enginecompare.base.console import note
from enginecompare.base.errors import InputError
from enginecompare.base.files import format_bytes
from enginecompare.base.text import counted, ec_command
from enginecompare.cli import options
from enginecompare.cli.output import emit


def command(
    out: Annotated[Path, options.path_option("--out", "FILE", "The sketch to write.")],
    panel: Annotated[str | None, typer.Option(metavar="ID", help="Of the run. Default: the first.")] = None,
    teacher: Annotated[
        Path | None,
        options.path_option("--teacher", "DIR", "In place of a run: full rows, as for `ec score --teacher`."),
    ] = None,
    top_k: Annotated[int, options.count_option("--top-k", "Of full rows: keep this many, and as many draws.")] = 64,
    vocab: Annotated[
        int | None,
        options.count_option("--vocab", "With --teacher: the vocabulary's size; columns beyond are padding."),
    ] = None,
    run: options.RunFolder = None,
    protocol: options.ProtocolName = None,
    as_json: options.AsJson = False,
    cache_dir: options.CacheDir = None,
    data_dir: options.DataDir = None,
) -> None:
    """Write a teacher's sketch to one file, for someone who cannot run the teacher."""
    from enginecompare.blocks.precision.panel_state import PanelState, chosen_panels
    from enginecompare.blocks.precision.sketch_cache import sketch_of_folder, sketch_of_run
    from enginecompare.workflow.opening import existing_run

    if teacher:
        index = sketch_of_folder(teacher, out, top_k, vocab)
    elif vocab:
        raise InputError("--vocab goes with --teacher. A run knows its vocabulary.")
    else:
        opened = existing_run(options.choose(run, protocol, cache_dir=cache_dir, data_dir=data_dir))
        index = sketch_of_run(PanelState(opened, chosen_panels(opened.protocol, panel)[0]), out, top_k)
    made = {"reference": out, "windows": len(index.windows), "reference_bytes": out.stat().st_size}
    emit(as_json, made, [f"{out}: {counted(len(index.windows), 'window')} in {format_bytes(out.stat().st_size)}."])
    note(f"To measure files against it: {ec_command('init', 'DIR', '--teacher', out, '--arm', 'quants/*.gguf')}")
