"""Verifying a run of `ec`: its hashes, freeze, provenance, labels and plan, and then each block's records."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from enginecompare.base.earlier import require_known_analysis
from enginecompare.base.errors import EcError, InputError
from enginecompare.base.hashing import LINE_ENDS_ADVICE, differs_by_line_ends, sha256_bytes
from enginecompare.base.jsonio import Json, expecting_layout
from enginecompare.base.text import counted, ec_command, listing, parse_count
from enginecompare.blocks.records import Records
from enginecompare.blocks.registry import BUILT_IN_BLOCKS, blocks_of, load_protocol, records_of
from enginecompare.engines.arms import arms_left_out
from enginecompare.inspection.inspection import MAX_ENTRIES, Check, Folder, Inspection, Verification, require_within
from enginecompare.protocol.bundle import PROTOCOL_FILE, Bundle
from enginecompare.protocol.freeze import FREEZE_FILE, Freeze
from enginecompare.protocol.secrets import literal_secrets
from enginecompare.protocol.toml_file import parse_toml
from enginecompare.report.exports import page_files
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Provenance
from enginecompare.runs.manifest import (
    ATTRIBUTES_FILE,
    MANIFEST_FILE,
    SUMS_FILE,
    Manifest,
    evidence_digest,
    manifest_files,
)
from enginecompare.runs.run import Run, RunRecord, run_kind
from enginecompare.runs.settings import Settings
from enginecompare.verify.scan import check_content
from enginecompare.verify.summary import Render, check_pages_are_inert, check_summary

MAX_PROTOCOL_BYTES = 256_000
MAX_DOTS_IN_A_LINE = 500


def require_small_protocol_files(folder: Folder) -> None:
    """Reading a dotted key takes memory by the square of its length, and each `like` copies an entry."""
    names = [name for name in folder.below(f"{layout.PROTOCOL}/") if name.endswith(f"/{PROTOCOL_FILE}")]
    require_within(layout.PROTOCOL, "bytes of TOML", sum(folder.sizes[name] for name in names), MAX_PROTOCOL_BYTES)
    entries = passes = 0
    for name in names:
        dots = max(line.count(".") for line in folder.text(name).split("\n"))
        require_within(name, "dots in one line", dots, MAX_DOTS_IN_A_LINE)
        values = parse_toml(folder.bytes(name), name)
        entries += sum(len(values.get(section, ())) for section in ("arms", "panels"))
        counts = [count for panel in values.get("panels", {}).values() for count in panel.get("passes", {}).values()]
        passes += sum(parse_count(str(count)) for count in counts)
    require_within(layout.PROTOCOL, "passes", passes, MAX_ENTRIES)
    require_within(layout.PROTOCOL, "arms and panels", entries, MAX_ENTRIES)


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


def check_labels(check: Check, folder: Folder, record: RunRecord, origins: Mapping[str, Provenance]) -> None:
    deviating = sorted(name for name, origin in origins.items() if origin.deviations)
    kind = run_kind(deviating)
    check.detail = f"{kind}, {counted(len(deviating), 'record')} with deviations"
    if record.kind != kind:
        check.fail(f"{layout.RUN}: its kind is {record.kind}, but the records make it {kind}")
    elif record.deviating_files != deviating:
        check.fail(f"{layout.RUN}: lists {record.deviating_files} as deviating, but these do: {deviating}")
    for name in (layout.SUMMARY, layout.CARD, f"{layout.SITE}/index.html"):
        if deviating and name in folder.sizes and kind not in folder.text(name).lower():
            check.fail(f"{name}: does not say that the run is {kind}")


def check_plan(check: Check, result: Verification, records: Records) -> None:
    """What no ec can have written fails. What is only missing or out of date is named in the closing line."""
    for coverage in records.coverages:
        check.fail_each(coverage.subject, (f"{key} {fault}" for key, fault in coverage.faults.items()))
    check.count(sum(len(coverage.planned) for coverage in records.coverages), "planned item")
    result.reservations += [gap.text for gap in records.gaps] + arms_left_out(records.run)
    if records.deviations:
        result.reservations.append("it is exploratory, since flags overrode its protocol")
    if any(literal_secrets(records.run.bundle)):
        result.reservations.append("its protocol holds what looks like a key")


_SUMMARY_FOLDERS = (f"{layout.TABLES}/", f"{layout.SITE}/")


def verify_folder(
    folder: Folder, deny: Sequence[str], local_run: Callable[[], Run] | None, render: Render = page_files
) -> Verification:
    """`local_run` is given for a deep verification: it places the run on this machine, with its bulk data."""
    result = Verification("ec", folder.hashes.get(SUMS_FILE))
    with result.check("hashes") as check:
        check_hashes(check, folder)
        for name in folder.irregular:
            check.fail(f"{name}: a link or special file, which is not followed")
    # The hashes are written when a step ends, so those of a run that was killed say nothing.
    if not result.ok and not folder.irregular and _has_a_running_step(folder):
        raise InputError(
            f"{folder.root} is unfinished: a step is still at work in it, or was killed. To go on with it:"
            f" {ec_command('run', '--run', folder.root)}\nTo check it as it stands, first:"
            f" {ec_command('summarize', '--run', folder.root)}"
        )
    with result.check("content") as check:
        binaries = {name for name in folder.sizes for block in BUILT_IN_BLOCKS if block.is_binary(name)}
        check_content(check, folder, deny, binaries, typed_folder=layout.PROTOCOL)
    if folder.litter:
        result.not_checked.append(f"{listing(folder.litter)}: left by a file manager, and no part of the run")
    if folder.irregular:
        result.not_checked.append("everything else, since the folder holds links or special files")
        return result

    bundle = records = None
    history: list[str] = []
    with result.check("freeze") as check:
        record = RunRecord.read(folder.path(layout.RUN))
        result.evidence_digest = evidence_digest(folder.hashes, record.uid, record.hardware)
        require_small_protocol_files(folder)
        bundle = load_protocol(folder.root / layout.PROTOCOL, alone=True)
        history = check_freeze(check, folder, bundle, record)
    with result.check("provenance") as check:
        artifacts = read_artifacts(check, folder)
        origins = check_provenance(check, folder, artifacts, history)
    if bundle:
        inspection = Inspection(result, folder, artifacts, Run(folder.root, bundle, Settings(), record))
        with result.check("labels") as check:
            check_labels(check, folder, record, origins)
        with result.check("records") as check:
            records = _read_records(check, inspection, origins)
    if records is None:
        result.not_checked.append("any number, since the protocol or the records cannot be read")
        return result

    with result.check("plan") as check:
        check_plan(check, result, records)
        unended = [f"step {name} is {step.status}" for name, step in record.steps.items() if step.status != "done"]
        if unfinished := unended + [gap.text for gap in records.gaps if gap.coverage and gap.coverage.missing]:
            result.not_checked.append(f"what is not there yet. The run is unfinished: {'; '.join(unfinished)}")
    for results in records.results:
        with result.check("records"):
            results.check(inspection)
    check_summary(inspection, records, render)
    if local_run:
        _check_deeply(inspection, records, local_run)
    else:
        result.not_checked += filter(None, (results.left_to_deep() for results in records.results))
    _account_for_the_rest(inspection, records)
    return result


def _read_records(check: Check, inspection: Inspection, origins: Mapping[str, Provenance]) -> Records:
    for name, origin in origins.items():
        require_known_analysis(name, origin.ec_version, origin.analysis_version)
    for block in blocks_of(inspection.protocol):
        block.require_small(inspection)
    records = records_of(inspection.run)
    inspection.covered |= records.files.keys()
    check.detail = counted(len(records.files), "record")
    return records


def _has_a_running_step(folder: Folder) -> bool:
    with suppress(EcError):
        return any(step.status == "running" for step in RunRecord.read(folder.path(layout.RUN)).steps.values())
    return False


def _check_deeply(inspection: Inspection, records: Records, local_run: Callable[[], Run]) -> None:
    result = inspection.result
    # Only a sound run may choose what is read from this machine, and have its reply code run.
    if any(check.failures for check in result.checks if check.name in ("hashes", "freeze")):
        result.not_checked.append("rows and replies, since the hashes or the freeze do not hold")
        return
    with result.check("records"):
        run = local_run()
        for results in records.results:
            results.check_deeply(inspection, run)


def _account_for_the_rest(inspection: Inspection, records: Records) -> None:
    """A result must not escape its check by losing the records that it came from, nor a page by lying elsewhere."""
    result, folder = inspection.result, inspection.folder
    known = {*inspection.covered, layout.RUN, MANIFEST_FILE, SUMS_FILE, *layout.PAGES, ATTRIBUTES_FILE}
    known |= {f"{layout.PROTOCOL}/{name}" for name in (*inspection.run.bundle.files, FREEZE_FILE)}
    known |= {name for name in inspection.artifacts if name.startswith(f"{layout.PROMPTS}/")}
    rest = [name for name in folder.sizes if name not in known and not name.startswith(_SUMMARY_FOLDERS)]
    blocks = [results.block for results in records.results]
    derived = layout.ANSWER, layout.FINDINGS
    orphans = [name for name in rest if name in derived or any(block.is_derived(name) for block in blocks)]
    check = Check(
        "other files", failures=[f"{name}: follows from no record of the run" for name in orphans if result.ok]
    )
    check_pages_are_inert(check, folder, rest)
    result.checks += [check] if check.failures else []
    if only_hashed := [name for name in rest if name not in orphans]:
        result.not_checked.append(f"the content of {listing(only_hashed)}: only hashed and scanned")
    ours = {name for block in blocks for place in block.derived for name in inspection.names_of(place.kind)}
    if strangers := [name for name in only_hashed if name not in ours]:
        result.reservations.append(f"{listing(strangers, 3)} does not follow from its records, and may say anything")
