"""`ec freeze`: freezing a protocol, or amending its freeze."""

from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json, write_json
from enginecompare.protocol.bundle import load_bundle
from enginecompare.protocol.freeze import FREEZE_FILE, Freeze
from enginecompare.runs import layout


def freeze_protocol(folder: Path, amendment: str | None, anew: bool) -> Json:
    if folder.name == layout.PROTOCOL and (folder.parent / layout.RUN).is_file():
        raise InputError(
            f"{folder} is a run's own copy of its protocol. Amend the original; the run follows at its next step."
        )
    if amendment is not None and (anew or not amendment.strip()):
        raise InputError("An amendment needs a reason, and does not go with --anew.")
    bundle = load_bundle(folder)
    earlier = None if anew else Freeze.read(folder)
    changed = earlier.differences(bundle) if earlier else []
    if earlier is None:
        freeze, action = Freeze.of(bundle), "frozen"
    elif changed and amendment:
        freeze, action = earlier.amended(bundle, amendment), "amended"
    else:
        earlier.require_match(bundle)
        freeze, action = earlier, "unchanged"
    if freeze is not earlier:
        write_json(folder / FREEZE_FILE, freeze.document)
    return {
        "protocol": str(folder),
        "action": action,
        "sha256": bundle.sha256,
        "files": len(bundle.files),
        "changed": changed,
    }
