"""Finding each window's rows in a folder that some capture tool wrote."""

from collections.abc import Sequence
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.windows import Window

_QUICK_TIER = ("legacy", "a00", "a04", "a08", "a20", "c00", "d00", "e00")
_STANDARD_DECODE = """
    a00 a01 a04 a05 a08 a09 a10 a12 a17 a19 a21 a24 a25 b01 b02 b06 b07 b08 b10
    c01 c04 c06 c08 c09 d01 d02 d04 e00 e02 e05 e06 e07
""".split()  # noqa: SIM905


def _dump_leaves(folder: Path, ids: Sequence[str]) -> dict[str, Path]:
    """The fidelity tool names a window's folder by its place in the tier's list, and by nothing else."""
    if (folder / "window-decode-000").is_dir() or (folder / "window-prefill-000").is_dir():
        lists = {"window-decode": _STANDARD_DECODE, "window-prefill": sorted(set(ids) - set(_STANDARD_DECODE))}
    elif len(list(folder.glob("window-[0-9][0-9][0-9]"))) == len(_QUICK_TIER) < len(ids) and set(_QUICK_TIER) <= set(
        ids
    ):
        lists = {"window": list(_QUICK_TIER)}
    else:
        lists = {"window": list(ids)}
    return {id_: folder / f"{prefix}-{index:03d}" for prefix, order in lists.items() for index, id_ in enumerate(order)}


def is_quick_tier(files: dict[str, Path]) -> bool:
    return set(files) == set(_QUICK_TIER) and all(path.is_dir() for path in files.values())


def find_rows(label: str, folder: Path, windows: Sequence[Window]) -> dict[str, Path]:
    """The file or dump of each window that the folder holds."""
    if not folder.is_dir():
        raise InputError(f"Arm {label}: {folder} is not a folder.")
    leaves = _dump_leaves(folder, [window.id for window in windows])
    by_window = {}
    for index, window in enumerate(windows):
        places = folder / f"{window.id}.safetensors", folder / f"window-{index:04d}.safetensors", leaves.get(window.id)
        if path := next((place for place in places if place and place.exists()), None):
            by_window[window.id] = path
    if not by_window:
        raise InputError(
            f"Arm {label}: {folder} holds no rows of any planned window, such as {windows[0].id}.safetensors."
        )
    return by_window
