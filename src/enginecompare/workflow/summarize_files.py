"""`ec summarize` on files outside a run: in place of one, or beside one."""

from collections.abc import Sequence
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import read_object
from enginecompare.base.text import ec_command
from enginecompare.blocks.loose import Beside, FileSummary
from enginecompare.blocks.registry import BUILT_IN_BLOCKS, blocks_of
from enginecompare.runs.run import Run


def summarize_files(paths: Sequence[Path]) -> FileSummary:
    for path in paths:
        if path.is_dir():
            raise InputError(f"{path} is a folder. For a run, use: {ec_command('summarize', '--run', path)}")
    files = {path: None if path.suffix.lower() in (".csv", ".tsv", ".txt") else read_object(path) for path in paths}
    summary = FileSummary()
    for block in BUILT_IN_BLOCKS:
        block.summarize_files(files, summary)
    for path in paths:
        if path not in summary.read:
            raise InputError(f"{path} is not a Block T or Block L receipt, a file of scores or a per-position file.")
    return summary


def lay_beside(run: Run, earlier: Path) -> Beside:
    """`earlier` is a run, a folder in the study's layout, or one file."""
    if not earlier.exists():
        raise InputError(f"{earlier} does not exist.")
    beside = Beside()
    for block in blocks_of(run.protocol):
        block.lay_beside(run.folder, earlier, beside)
    if not beside.tables:
        raise InputError(
            f"{earlier} has no arm of this run in a panel of the same name, or in Block T. It holds"
            f" {'; '.join(beside.held) or 'no results'}."
        )
    return beside
