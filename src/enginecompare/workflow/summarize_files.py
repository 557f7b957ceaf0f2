"""`ec summarize` on files outside a run: in place of one, or beside one."""

from collections.abc import Sequence
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json, read_json
from enginecompare.base.text import ec_command, listing
from enginecompare.blocks.loose import Beside, FileSummary
from enginecompare.blocks.registry import BUILT_IN_BLOCKS, blocks_of
from enginecompare.runs import layout
from enginecompare.runs.run import Run

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_NOT_RESULTS = (".md", ".npz", ".log", ".html", ".py", ".sh")


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / layout.RUN).is_file() and (path / layout.PROTOCOL).is_dir():
        raise InputError(f"{path} is a folder. For a run, use: {ec_command('summarize', '--run', path)}")
    return sorted(file for file in path.iterdir() if file.is_file() and not file.name.startswith("."))


def summarize_files(paths: Sequence[Path]) -> FileSummary:
    """A folder stands for the files at its top."""
    chosen = list(dict.fromkeys(file for path in paths for file in _files_in(path)))
    files: dict[Path, Json | None] = {}
    for path in chosen:
        if path.suffix.lower() in _TABLE_SUFFIXES:
            files[path] = None
        elif path.suffix.lower() not in _NOT_RESULTS and isinstance(content := read_json(path), dict):
            files[path] = content
    summary = FileSummary()
    for block in BUILT_IN_BLOCKS:
        block.summarize_files(files, summary)
    skipped = [path for path in chosen if path not in summary.read]
    known = "a Block T or Block L receipt, a file of scores or a per-position file"
    if len(skipped) == len(chosen):
        raise InputError(
            f"{listing(skipped or paths)} is not {known}. A pair's file needs those of its arms, and an analysis its"
            " receipt."
        )
    summary.content["skipped"] = skipped
    summary.warnings += [f"Skipped {path}: it is not {known}." for path in skipped]
    return summary


def lay_beside(run: Run, earlier: Path) -> Beside:
    """`earlier` is a run, a folder in the study's layout, one file, or the study's checkout."""
    if not earlier.exists():
        raise InputError(f"{earlier} does not exist.")
    candidates = [path.parent for path in sorted(earlier.glob(f"results/*/{layout.RUN}"))] if earlier.is_dir() else []
    besides = [_beside(run, folder) for folder in candidates or [earlier]]
    beside = max(besides, key=lambda one: (one.comparable, len(one.tables)))
    if not beside.tables:
        held = "; ".join(dict.fromkeys(held for one in besides for held in one.held))
        raise InputError(
            f"{earlier} has no arm of this run in a panel of the same name, or in Block T. It holds"
            f" {held or 'no results'}."
        )
    return beside


def _beside(run: Run, earlier: Path) -> Beside:
    beside = Beside(earlier)
    for block in blocks_of(run.protocol):
        block.lay_beside(run.folder, earlier, beside)
    return beside
