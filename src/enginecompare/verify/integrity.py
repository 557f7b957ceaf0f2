"""Hashes, the freeze and the links of provenance."""

from collections.abc import Mapping

from enginecompare.base.hashing import LINE_ENDS_ADVICE, differs_by_line_ends, sha256_bytes
from enginecompare.base.jsonio import Json, expecting_layout
from enginecompare.base.text import counted, listing
from enginecompare.inspection.folder import Folder
from enginecompare.inspection.outcome import Check
from enginecompare.protocol.bundle import Bundle
from enginecompare.protocol.freeze import FREEZE_FILE, Freeze
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Provenance
from enginecompare.runs.manifest import MANIFEST_FILE, SUMS_FILE, Manifest, manifest_files
from enginecompare.runs.run_record import RunRecord


def check_hashes(check: Check, folder: Folder) -> None:
    check.detail = counted(len(folder.sizes), "file")
    with check.on(MANIFEST_FILE):
        manifest = Manifest.read(folder.path(MANIFEST_FILE))
        folder.check_listed(check, manifest.files, "", (MANIFEST_FILE, SUMS_FILE), MANIFEST_FILE)
        for name, expected in manifest_files(manifest.files).items():
            if folder.bytes(name) != expected:
                converted = differs_by_line_ends(folder.bytes(name), sha256_bytes(expected))
                check.fail(
                    f"{name}: " + (LINE_ENDS_ADVICE if converted else f"not what the hashes in {MANIFEST_FILE} give")
                )


def check_freeze(check: Check, folder: Folder, bundle: Bundle, record: RunRecord) -> list[str]:
    """Returns the protocol's hash at its freeze and after each amendment."""
    name = f"{layout.PROTOCOL}/{FREEZE_FILE}"
    freeze = Freeze.in_folder(folder.path(name).parent)
    assert freeze
    check.detail = f"{counted(len(bundle.files), 'file')}, {counted(len(freeze.amendments), 'amendment')}"
    for difference in freeze.differences(bundle):
        check.fail(f"{layout.PROTOCOL}/{difference} since the freeze")
    if record.protocol.sha256 != freeze.history[-1]:
        check.fail(f"{layout.RUN}: names another protocol than {name}")
    return freeze.history


def read_artifacts(check: Check, folder: Folder) -> dict[str, Json]:
    artifacts = {}
    for name in folder.sizes:
        if name.endswith(".json") and name != MANIFEST_FILE and not name.startswith(f"{layout.PROTOCOL}/"):
            with check.on(name):
                document = folder.json(name)
                if not (isinstance(document.get("schema"), str) and isinstance(document.get("provenance"), dict)):
                    check.fail(f"{name}: has no schema or no provenance")
                else:
                    artifacts[name] = document
    return artifacts


def check_provenance(
    check: Check, folder: Folder, artifacts: Mapping[str, Json], history: list[str]
) -> dict[str, Provenance]:
    """Returns each artifact's."""
    origins = {}
    for name, document in artifacts.items():
        with check.on(name), expecting_layout(name, "an artifact"):
            origins[name] = origin = Provenance.model_validate(document["provenance"])
            if missing := Provenance.model_fields.keys() - origin.model_fields_set:
                check.fail(f"{name}: its provenance lacks {listing(sorted(missing))}")
            if history and origin.protocol_sha256 not in history:
                check.fail(f"{name}: made under a protocol that is neither the frozen one nor an amendment of it")
            for path, expected in origin.hashes.items():
                if folder.hashes.get(path) != expected:
                    state = "has changed since" if path in folder.hashes else "is missing"
                    check.fail(f"{name}: made from {path}, which {state}")
    check.count(len(artifacts), "record")
    check.count(sum(len(origin.inputs) for origin in origins.values()), "link")
    return origins
