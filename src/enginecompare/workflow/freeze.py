"""`ec freeze`: freezing a protocol, or amending its freeze."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import write_json
from enginecompare.blocks.registry import load_protocol
from enginecompare.protocol.freeze import FREEZE_FILE, Freeze
from enginecompare.runs import layout


@dataclass(frozen=True)
class Frozen:
    protocol: Path
    action: Literal["frozen", "amended", "unchanged"]
    sha256: str
    files: int
    changed: list[str]


def freeze_protocol(folder: Path, amendment: str | None, anew: bool) -> Frozen:
    if folder.name == layout.PROTOCOL and (folder.parent / layout.RUN).is_file():
        raise InputError(
            f"{folder} is a run's own copy of its protocol. Amend the original; the run follows at its next step."
        )
    if amendment is not None and (anew or not amendment.strip()):
        raise InputError("An amendment needs a reason, and does not go with --anew.")
    bundle = load_protocol(folder)
    earlier = None if anew else Freeze.in_folder(folder)
    changed = earlier.differences(bundle) if earlier else []
    outcome = partial(Frozen, folder, sha256=bundle.sha256, files=len(bundle.files), changed=changed)
    if earlier is None:
        write_json(folder / FREEZE_FILE, Freeze.of(bundle))
        return outcome("frozen")
    if changed and amendment:
        earlier.amend(bundle, amendment)
        write_json(folder / FREEZE_FILE, earlier)
        return outcome("amended")
    earlier.require_match(bundle)
    return outcome("unchanged")
