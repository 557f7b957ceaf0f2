"""Verifying a run of `ec`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from enginecompare.audit.records import Records
from enginecompare.base.jsonio import Json, require_schema, schema_label
from enginecompare.base.text import counted, listing
from enginecompare.base.version import ANALYSIS_VERSION, __version__
from enginecompare.protocol.bundle import Bundle, load_bundle
from enginecompare.report.site.pages import site_files
from enginecompare.report.summary import build_summary
from enginecompare.runs import layout
from enginecompare.runs.manifest import MANIFEST_FILE, SUMS_FILE
from enginecompare.runs.opening import RunChoice
from enginecompare.verify import integrity, limits
from enginecompare.verify.folder import Folder
from enginecompare.verify.labels import check_labels, unfinished_parts
from enginecompare.verify.outcome import Check, Verification
from enginecompare.verify.recomputation import Recomputation
from enginecompare.verify.rendered import check_exports, check_fresh_site, check_site
from enginecompare.verify.scan import check_content

_ROWS_FILE = re.compile(r"q/[^/]+/[^/]+\.rows\.npz")
_SUMMARY_FILES = (layout.FINDINGS, layout.SUMMARY, layout.THROUGHPUT_SUMMARY, layout.LONG_OUTPUT_SUMMARY)
_SUMMARY_FOLDERS = (f"{layout.TABLES}/", f"{layout.SITE}/")


def verify_folder(folder: Folder, deny: Sequence[str], *, deep: bool, data_dir: Path | None) -> Verification:
    result = Verification("ec", folder.hashes.get(SUMS_FILE))
    with result.check("hashes") as check:
        integrity.check_hashes(check, folder)
        for name in folder.irregular:
            check.fail(f"{name}: a link or special file, which is not followed")
    with result.check("content") as check:
        check_content(check, folder, deny, set(filter(_ROWS_FILE.fullmatch, folder.sizes)))
    if folder.irregular:
        result.not_checked.append("everything else, since the folder holds links or special files")
        return result

    bundle = records = None
    history: list[str] = []
    artifacts: dict[str, Json] = {}
    with result.check("freeze") as check:
        record = folder.json(layout.RUN)
        require_schema(record, "run", layout.RUN)
        limits.require_small_protocol_files(folder)
        bundle = load_bundle(folder.root / layout.PROTOCOL, alone=True)
        history = integrity.check_freeze(check, folder, bundle, record)
    with result.check("provenance") as check:
        artifacts = integrity.read_artifacts(check, folder)
        integrity.check_provenance(check, folder, artifacts, history)
    if bundle:
        with result.check("labels") as check:
            check_labels(check, folder, artifacts, bundle)
        with result.check("records") as check:
            records = _read_records(check, folder, artifacts, bundle)
            if unfinished := list(unfinished_parts(record, records)) if records else []:
                result.not_checked.append(f"what is not there yet. The run is unfinished: {'; '.join(unfinished)}")
    if records is None:
        result.not_checked.append("any number, since the protocol or the records cannot be read")
        return result

    if others := {str(document["provenance"].get("ec_version")) for document in artifacts.values()} - {__version__}:
        result.not_checked.append(f"that no field or finding is left out of the files of ec {listing(sorted(others))}")
    recomputation = Recomputation(folder, artifacts, records)
    _check_numbers(result, recomputation)
    if deep:
        _check_deeply(result, recomputation, RunChoice(folder.root, None, {"data_dir": data_dir}))
    else:
        if folder.below(f"{layout.SITE}/"):
            result.not_checked.append("the plots, and the site's text beside tables and findings, which needs --deep")
        if records.panels:
            result.not_checked.append("that the per-row results follow from the engines' rows, which needs --deep")
        if records.long_output:
            result.not_checked.append("Block L's loops and answers, which were only recounted: judging needs --deep")
    _account_for_the_rest(result, recomputation)
    return result


def _read_records(check: Check, folder: Folder, artifacts: Mapping[str, Json], bundle: Bundle) -> Records | None:
    versions = {name: document["provenance"]["analysis_version"] for name, document in artifacts.items()}
    if unknown := [name for name, version in versions.items() if version != ANALYSIS_VERSION]:
        check.fail(
            f"{listing(unknown)}: made with analysis version {versions[unknown[0]]}, and this ec can only recompute"
            f" version {ANALYSIS_VERSION}. Verify with ec {artifacts[unknown[0]]['provenance']['ec_version']}."
        )
        return None
    # Records would read a file that was refused here, and so pass by the limits.
    if unread := [name for name in folder.below("q/") if name.endswith(".scores.json") and name not in artifacts]:
        check.fail(f"{listing(unread)}: cannot be read")
        return None
    limits.require_small_panels(artifacts)
    records = Records(folder.root, bundle.protocol)
    check.detail = f"{counted(len(records.files), 'record')}, analysis version {ANALYSIS_VERSION}"
    return records


def _is_of_the_summary(name: str) -> bool:
    return name in _SUMMARY_FILES or name.startswith(_SUMMARY_FOLDERS)


def _check_numbers(result: Verification, recomputation: Recomputation) -> None:
    folder, artifacts, records = recomputation.folder, recomputation.artifacts, recomputation.records
    if records.panels:
        with result.check("precision") as check:
            recomputation.check_panels(check)
    with result.check("receipts") as check:
        recomputation.check_receipts(check)
    if not any(map(_is_of_the_summary, folder.sizes)):
        result.not_checked.append("findings and tables: the run has not been summarised. Next: ec summarize")
        return
    with result.check("summary") as check:
        if absent := [name for name in (layout.FINDINGS, layout.TABLE_FIGURES) if name not in artifacts]:
            check.fail(f"{listing(absent)}: missing or unreadable, though other parts of a summary are there")
            return
        if newer := recomputation.newer_than_summary():
            check.fail(f"The summary is older than its records ({listing(newer)}). Next: ec summarize")
        else:
            recomputation.check_summary(check)
    with result.check("exports") as check:
        check_exports(check, folder, artifacts, records.protocol)
    if folder.below(f"{layout.SITE}/"):
        with result.check("site") as check:
            check_site(check, folder, artifacts)
    if reworded := recomputation.reworded:
        result.not_checked.append(
            f"the words of {counted(len(reworded), 'text')}, which this ec words otherwise: {listing(reworded)}"
        )


def _check_deeply(result: Verification, recomputation: Recomputation, choice: RunChoice) -> None:
    from enginecompare.verify.deep import Deep, run_on_this_machine

    # Only a sound run may choose what is read from this machine, and have its reply code run.
    if any(check.failures for check in result.checks if check.name in ("hashes", "freeze")):
        result.not_checked.append("rows and replies, since the hashes or the freeze do not hold")
        return
    records = recomputation.records
    with result.check("rows") as check:
        deep = Deep(run_on_this_machine(choice), records)
        deep.check_rows(check)
        if records.long_output:
            with result.check("replies") as replies:
                deep.check_replies(replies)
        result.not_checked += deep.not_at_hand
        recomputation.covered |= deep.covered
    if recomputation.folder.below(f"{layout.SITE}/"):
        with result.check("fresh site") as check:
            fresh = site_files(build_summary(records), records, recomputation.artifacts[layout.RUN])
            if differing := check_fresh_site(check, recomputation.folder, fresh):
                result.not_checked.append(f"the words and shapes of {listing(differing)}: a fresh build differs")


def _account_for_the_rest(result: Verification, recomputation: Recomputation) -> None:
    """A result must not escape its check by losing the records that it came from."""
    folder, artifacts = recomputation.folder, recomputation.artifacts
    described = (layout.RUN, MANIFEST_FILE, SUMS_FILE, layout.SUMMARY)
    rest = [
        name
        for name in folder.sizes
        if name not in recomputation.covered
        and name not in described
        and not name.startswith((f"{layout.PROTOCOL}/", "prompts/", *_SUMMARY_FOLDERS))
    ]
    validations = [name for name in rest if artifacts.get(name, {}).get("schema") == schema_label("pb-validation")]
    derived = [name for name in rest if name.startswith("q/") or name in _SUMMARY_FILES]
    orphans = [name for name in derived if name not in validations and not name.startswith("q/captures/")]
    if orphans and result.ok:
        with result.check("other files") as check:
            check.failures += [f"{name}: follows from no record of the run" for name in orphans]
    if only_hashed := [name for name in rest if name not in orphans]:
        result.not_checked.append(f"the content of {listing(only_hashed)}: only hashed and scanned")
