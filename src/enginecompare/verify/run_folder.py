"""Verifying a run of `ec`."""

from collections.abc import Callable, Mapping, Sequence

from enginecompare.base.errors import InputError
from enginecompare.base.text import counted, listing
from enginecompare.base.version import ANALYSIS_VERSION, __version__
from enginecompare.blocks.records import Records
from enginecompare.blocks.registry import BUILT_IN_BLOCKS, blocks_of, load_protocol, records_of
from enginecompare.inspection.folder import Folder
from enginecompare.inspection.inspection import Inspection
from enginecompare.inspection.outcome import Check, Verification
from enginecompare.protocol.model import Protocol
from enginecompare.report.site.pages import site_files
from enginecompare.report.summary import Summary
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Provenance
from enginecompare.runs.manifest import MANIFEST_FILE, SUMS_FILE
from enginecompare.runs.run import Run
from enginecompare.runs.run_record import RunRecord
from enginecompare.verify import integrity
from enginecompare.verify.labels import check_labels, what_is_unfinished
from enginecompare.verify.limits import require_small_protocol_files
from enginecompare.verify.recomputation import check_summary
from enginecompare.verify.rendered import check_exports, check_fresh_site, check_site
from enginecompare.verify.scan import check_content

_SUMMARY_FOLDERS = (f"{layout.TABLES}/", f"{layout.SITE}/")


def verify_folder(folder: Folder, deny: Sequence[str], local_run: Callable[[], Run] | None) -> Verification:
    """`local_run` is given for a deep verification: it places the run on this machine, with its bulk data."""
    result = Verification("ec", folder.hashes.get(SUMS_FILE))
    with result.check("hashes") as check:
        integrity.check_hashes(check, folder)
        for name in folder.irregular:
            check.fail(f"{name}: a link or special file, which is not followed")
    with result.check("content") as check:
        binaries = {name for name in folder.sizes for block in BUILT_IN_BLOCKS if block.is_binary(name)}
        check_content(check, folder, deny, binaries)
    if folder.irregular:
        result.not_checked.append("everything else, since the folder holds links or special files")
        return result

    bundle = records = None
    history: list[str] = []
    with result.check("freeze") as check:
        record = RunRecord.read(folder.path(layout.RUN))
        require_small_protocol_files(folder)
        bundle = load_protocol(folder.root / layout.PROTOCOL, alone=True)
        history = integrity.check_freeze(check, folder, bundle, record)
    with result.check("provenance") as check:
        artifacts = integrity.read_artifacts(check, folder)
        origins = integrity.check_provenance(check, folder, artifacts, history)
    if bundle:
        inspection = Inspection(result, folder, artifacts, bundle.sha256)
        with result.check("labels") as check:
            check_labels(check, folder, record, origins)
        with result.check("records") as check:
            records = _read_records(check, inspection, origins, bundle.protocol)
            if unfinished := what_is_unfinished(record, records):
                result.not_checked.append(f"what is not there yet. The run is unfinished: {'; '.join(unfinished)}")
    if records is None:
        result.not_checked.append("any number, since the protocol or the records cannot be read")
        return result

    if others := {origin.ec_version for origin in origins.values()} - {__version__}:
        result.not_checked.append(f"that no field or finding is left out of the files of ec {listing(sorted(others))}")
    for results in records.results:
        with result.check("records"):
            results.check(inspection)
    _check_summary(inspection, records)
    if local_run:
        _check_deeply(inspection, records, local_run)
    else:
        if folder.below(f"{layout.SITE}/"):
            result.not_checked.append("the plots, and the site's text beside tables and findings, which needs --deep")
        result.not_checked += filter(None, (results.left_to_deep() for results in records.results))
    _account_for_the_rest(inspection, records)
    return result


def _read_records(
    check: Check, inspection: Inspection, origins: Mapping[str, Provenance], protocol: Protocol
) -> Records:
    """Under the version of the analysis that made the run's summary."""
    if unknown := [name for name, origin in origins.items() if not 1 <= origin.analysis_version <= ANALYSIS_VERSION]:
        origin = origins[unknown[0]]
        raise InputError(
            f"{listing(unknown)}: made with analysis version {origin.analysis_version}, and this ec can only recompute"
            f" up to version {ANALYSIS_VERSION}. Verify with ec {origin.ec_version}."
        )
    for block in blocks_of(protocol):
        block.require_small(inspection)
    analysis = origins.get(layout.FINDINGS, Provenance()).analysis_version
    records = records_of(inspection.folder.root, protocol, analysis)
    inspection.covered |= records.files.keys()
    check.detail = f"{counted(len(records.files), 'record')}, analysis version {analysis}"
    return records


def _check_summary(inspection: Inspection, records: Records) -> None:
    result, folder = inspection.result, inspection.folder
    files = {
        layout.FINDINGS,
        layout.SUMMARY,
        *(layout.block_summary(results.block.name) for results in records.results),
    }
    if not any(name in files or name.startswith(_SUMMARY_FOLDERS) for name in folder.sizes):
        result.not_checked.append("findings and tables: the run has not been summarised. Next: ec summarize")
        return
    with result.check("summary") as check:
        if absent := [name for name in (layout.FINDINGS, layout.TABLE_FIGURES) if name not in inspection.artifacts]:
            check.fail(f"{listing(absent)}: missing or unreadable, though other parts of a summary are there")
            return
        check_summary(check, inspection, records)
    with result.check("exports") as check:
        check_exports(check, inspection, records.protocol)
    if folder.below(f"{layout.SITE}/"):
        with result.check("site") as check:
            check_site(check, inspection)
    if reworded := inspection.reworded:
        result.not_checked.append(
            f"the words of {counted(len(reworded), 'text')}, which this ec words otherwise: {listing(reworded)}"
        )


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
        if inspection.folder.below(f"{layout.SITE}/"):
            with result.check("fresh site") as check:
                fresh = site_files(Summary.of(records), run.record)
                if differing := check_fresh_site(check, inspection.folder, fresh):
                    result.not_checked.append(f"the words and shapes of {listing(differing)}: a fresh build differs")


def _account_for_the_rest(inspection: Inspection, records: Records) -> None:
    """A result must not escape its check by losing the records that it came from."""
    result, known = inspection.result, {*inspection.covered, layout.RUN, MANIFEST_FILE, SUMS_FILE, layout.SUMMARY}
    folders = f"{layout.PROTOCOL}/", f"{layout.PROMPTS}/", *_SUMMARY_FOLDERS
    rest = [name for name in inspection.folder.sizes if name not in known and not name.startswith(folders)]
    orphans = [
        name for name in rest if name == layout.FINDINGS or any(one.block.is_derived(name) for one in records.results)
    ]
    if orphans and result.ok:
        with result.check("other files") as check:
            check.failures += [f"{name}: follows from no record of the run" for name in orphans]
    if only_hashed := [name for name in rest if name not in orphans]:
        result.not_checked.append(f"the content of {listing(only_hashed)}: only hashed and scanned")
