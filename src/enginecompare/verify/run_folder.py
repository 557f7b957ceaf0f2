"""Verifying a run of `ec`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from enginecompare.base.earlier import require_known_analysis
from enginecompare.base.errors import EcError, InputError
from enginecompare.base.text import counted, ec_command, listing
from enginecompare.blocks.records import Records
from enginecompare.blocks.registry import BUILT_IN_BLOCKS, blocks_of, load_protocol, records_of
from enginecompare.inspection.folder import Folder
from enginecompare.inspection.inspection import Inspection
from enginecompare.inspection.outcome import Check, Verification
from enginecompare.protocol.freeze import FREEZE_FILE
from enginecompare.report.exports import page_files
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Provenance
from enginecompare.runs.manifest import ATTRIBUTES_FILE, MANIFEST_FILE, SUMS_FILE, evidence_digest
from enginecompare.runs.run import Run
from enginecompare.runs.run_record import RunRecord
from enginecompare.runs.settings import Settings
from enginecompare.verify import integrity
from enginecompare.verify.labels import check_labels, check_plan, unended_steps
from enginecompare.verify.limits import require_small_protocol_files
from enginecompare.verify.scan import check_content
from enginecompare.verify.summary import Render, check_pages_are_inert, check_summary

_SUMMARY_FOLDERS = (f"{layout.TABLES}/", f"{layout.SITE}/")


def verify_folder(
    folder: Folder,
    deny: Sequence[str],
    local_run: Callable[[], Run] | None,
    render: Render = page_files,
) -> Verification:
    """`local_run` is given for a deep verification: it places the run on this machine, with its bulk data."""
    result = Verification("ec", folder.hashes.get(SUMS_FILE))
    with result.check("hashes") as check:
        integrity.check_hashes(check, folder)
        for name in folder.irregular:
            check.fail(f"{name}: a link or special file, which is not followed")
    # The hashes are written when a step ends, so those of a run that was killed say nothing.
    if not result.ok and not folder.irregular and _running_steps(folder):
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
        history = integrity.check_freeze(check, folder, bundle, record)
    with result.check("provenance") as check:
        artifacts = integrity.read_artifacts(check, folder)
        origins = integrity.check_provenance(check, folder, artifacts, history)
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
        if unfinished := unended_steps(record) + [gap.text for gap in records.gaps if gap.tally and gap.tally.missing]:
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


def _running_steps(folder: Folder) -> list[str]:
    with suppress(EcError):
        steps = RunRecord.read(folder.path(layout.RUN)).steps
        return [name for name, step in steps.items() if step.status == "running"]
    return []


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
