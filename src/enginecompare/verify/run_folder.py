"""Verifying a run of `ec`."""

from enginecompare.base.jsonio import require_schema
from enginecompare.protocol.bundle import load_bundle
from enginecompare.runs import layout
from enginecompare.runs.manifest import SUMS_FILE
from enginecompare.verify import integrity
from enginecompare.verify.folder import Folder
from enginecompare.verify.outcome import Verification


def verify_run(folder: Folder) -> Verification:
    result = Verification("ec", folder.hashes.get(SUMS_FILE))
    with result.check("hashes") as check:
        integrity.check_hashes(check, folder)
        for name in folder.irregular:
            check.fail(f"{name}: a link or special file, which is not followed")
    if folder.irregular:
        result.not_checked.append("everything else, since the folder holds links or special files")
        return result

    history: list[str] = []
    with result.check("freeze") as check:
        record = folder.json(layout.RUN)
        require_schema(record, "run", layout.RUN)
        bundle = load_bundle(folder.root / layout.PROTOCOL, alone=True)
        history = integrity.check_freeze(check, folder, bundle, record)
    with result.check("provenance") as check:
        artifacts = integrity.read_artifacts(check, folder)
        integrity.check_provenance(check, folder, artifacts, history)
    return result
