"""The study's labels of arms, passes and launches, as ec spells them."""

import re
from pathlib import PurePosixPath

from enginecompare.protocol.panels import pass_label

# `V-r2` is a second launch, and `V-r1b` a second pass of the first. A column of a CSV file has no hyphen.
_LAUNCH = re.compile(r"\b([A-Z]\d?)-?r(\d)(b?)\b")
_DRIFT = re.compile(r"(.+)-(?:drift|d\d)")


def own_label(text: str) -> str:
    """Also within a longer text, such as `KL20n(V-r1 || C-r1)`."""

    def respelt(match: re.Match[str]) -> str:
        return pass_label(match[1] + ("" if match[2] == "1" else match[2]), 2 if match[3] else 1)

    return _LAUNCH.sub(respelt, text)


def arm_in_path(name: str) -> str:
    """A pair file may name an arm by its per-row results, such as `<run>/q/pb-V1.rows.npz`."""
    return PurePosixPath(name).name.removesuffix(".rows.npz").partition("-")[2] if name.endswith(".rows.npz") else name


def drifting_arm(label: str) -> str | None:
    """The arm whose drift a label such as `V1-drift` or `V-d1` stands for."""
    return match[1] if (match := _DRIFT.fullmatch(label)) else None
