"""Hashes, the freeze and the links of provenance."""

from enginecompare.base.hashing import LINE_ENDS_ADVICE, differs_by_line_ends, sha256_bytes
from enginecompare.base.jsonio import Json, require_schema
from enginecompare.base.text import counted
from enginecompare.protocol.bundle import Bundle
from enginecompare.protocol.freeze import FREEZE_FILE, Freeze
from enginecompare.runs import layout
from enginecompare.runs.artifacts import inputs_of
from enginecompare.runs.manifest import MANIFEST_FILE, SUMS_FILE, manifest_files
from enginecompare.verify.folder import Folder
from enginecompare.verify.outcome import Check


def check_hashes(check: Check, folder: Folder) -> None:
    check.detail = counted(len(folder.sizes), "file")
    with check.on(MANIFEST_FILE):
        manifest = folder.json(MANIFEST_FILE)
        require_schema(manifest, "manifest", MANIFEST_FILE)
        folder.check_listed(check, manifest["files"], "", (MANIFEST_FILE, SUMS_FILE), MANIFEST_FILE)
        for name, expected in manifest_files(manifest["files"]).items():
            if folder.bytes(name) != expected:
                converted = differs_by_line_ends(folder.bytes(name), sha256_bytes(expected))
                check.fail(
                    f"{name}: " + (LINE_ENDS_ADVICE if converted else f"not what the hashes in {MANIFEST_FILE} give")
                )


def check_freeze(check: Check, folder: Folder, bundle: Bundle, record: Json) -> list[str]:
    """Returns the protocol's hash at its freeze and after each amendment."""
    name = f"{layout.PROTOCOL}/{FREEZE_FILE}"
    freeze = Freeze.read(folder.path(name).parent)
    assert freeze
    check.detail = f"{counted(len(bundle.files), 'file')}, {counted(len(freeze.amendments), 'amendment')}"
    for difference in freeze.differences(bundle):
        check.fail(f"{layout.PROTOCOL}/{difference} since the freeze")
    if record["protocol"]["sha256"] != freeze.history[-1]:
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


def check_provenance(check: Check, folder: Folder, artifacts: dict[str, Json], history: list[str]) -> None:
    links = 0
    for name, document in artifacts.items():
        with check.on(name):
            if history and document["provenance"]["protocol_sha256"] not in history:
                check.fail(f"{name}: made under a protocol that is neither the frozen one nor an amendment of it")
            for path, expected in inputs_of(document).items():
                links += 1
                if folder.hashes.get(path) != expected:
                    state = "has changed since" if path in folder.hashes else "is missing"
                    check.fail(f"{name}: made from {path}, which {state}")
            links += _check_rows(check, name, document, artifacts) + _check_prompts(check, name, document, artifacts)
    check.detail = f"{counted(links, 'link')} of {counted(len(artifacts), 'record')}"


def _check_rows(check: Check, name: str, index: Json, artifacts: dict[str, Json]) -> int:
    """Rows are not in the run, but what was scored must be what was captured or fetched."""
    if not name.endswith(".scores.json"):
        return 0
    plan = artifacts[layout.panel_plan(index["panel"])]
    if plan["windows"] != index["windows"]:
        check.fail(f"{name}: its windows are not those of {layout.panel_plan(index['panel'])}")
    for label, sources in index["sources"].items():
        capture = artifacts.get(layout.capture(index["panel"], label))
        recorded = capture["windows"] if capture else plan["published"]
        for window_id, source in sources.items():
            if recorded.get(window_id, {}).get("sha256") != source["sha256"]:
                check.fail(f"{name}: the rows of {label} for window {window_id} are not those that were recorded")
    return sum(map(len, index["sources"].values()))


def _check_prompts(check: Check, name: str, receipt: Json, artifacts: dict[str, Json]) -> int:
    if receipt.get("block") not in ("T", "L"):
        return 0
    index = artifacts[layout.prompt_index(receipt["block"].lower())]
    known = {(entry["id"], entry["sha256"]) for entry in index.get("cells") or index["prompts"]}
    groups = [group for batch in receipt.get("batches", []) for group in batch["groups"]]
    requests = [r for group in groups + [stage["requests"] for stage in receipt.get("stages", [])] for r in group]
    for prompt_id, _ in sorted({(request["prompt_id"], request["prompt_sha256"]) for request in requests} - known):
        check.fail(f"{name}: the prompt {prompt_id} is not the one in the index")
    return len(requests)
