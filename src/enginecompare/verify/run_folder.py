"""Verifying a run of `ec`."""

from collections.abc import Callable, Mapping, Sequence

from enginecompare.base.errors import InputError
from enginecompare.base.text import counted, listing
from enginecompare.base.version import ANALYSIS_VERSION, RELEASED_ANALYSES
from enginecompare.blocks.records import Records
from enginecompare.blocks.registry import BUILT_IN_BLOCKS, blocks_of, load_protocol, records_of
from enginecompare.inspection.folder import Folder
from enginecompare.inspection.inspection import Inspection
from enginecompare.inspection.outcome import Check, Verification
from enginecompare.protocol.freeze import FREEZE_FILE
from enginecompare.report.exports import page_files
from enginecompare.report.summary import Summary
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Provenance
from enginecompare.runs.manifest import ATTRIBUTES_FILE, MANIFEST_FILE, SUMS_FILE
from enginecompare.runs.run import Run
from enginecompare.runs.run_record import RunRecord
from enginecompare.runs.settings import Settings
from enginecompare.verify import integrity
from enginecompare.verify.labels import check_labels, check_plan, unended_steps
from enginecompare.verify.limits import require_small_protocol_files
from enginecompare.verify.pages import active_content
from enginecompare.verify.recomputation import answer_lines, check_summary
from enginecompare.verify.rendering import check_csv_files, check_pages
from enginecompare.verify.scan import check_content

_SUMMARY_FOLDERS = (f"{layout.TABLES}/", f"{layout.SITE}/")
_SHOWN_BY_BROWSERS = (".html", ".htm", ".xhtml", ".svg", ".xml")


def verify_folder(
    folder: Folder,
    deny: Sequence[str],
    local_run: Callable[[], Run] | None,
    render: Callable[[Summary], Mapping[str, bytes]] = page_files,
) -> Verification:
    """`local_run` is given for a deep verification: it places the run on this machine, with its bulk data."""
    result = Verification("ec", folder.hashes.get(SUMS_FILE))
    with result.check("hashes") as check:
        integrity.check_hashes(check, folder)
        for name in folder.irregular:
            check.fail(f"{name}: a link or special file, which is not followed")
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
    _check_summary(inspection, records, render)
    if local_run:
        _check_deeply(inspection, records, local_run)
    else:
        result.not_checked += filter(None, (results.left_to_deep() for results in records.results))
    _name_what_was_excused(inspection)
    _account_for_the_rest(inspection, records)
    return result


def _read_records(check: Check, inspection: Inspection, origins: Mapping[str, Provenance]) -> Records:
    """Under the version of the analysis that made the run's summary."""
    if unknown := [name for name, origin in origins.items() if not 1 <= origin.analysis_version <= ANALYSIS_VERSION]:
        origin = origins[unknown[0]]
        raise InputError(
            f"{listing(unknown)}: made with analysis version {origin.analysis_version}, and this ec can only recompute"
            f" up to version {ANALYSIS_VERSION}. Verify with ec {origin.ec_version}."
        )
    for block in blocks_of(inspection.protocol):
        block.require_small(inspection)
    analysis = origins.get(layout.FINDINGS, Provenance()).analysis_version
    if analysis not in RELEASED_ANALYSES:
        raise InputError(
            f"{layout.FINDINGS}: made with analysis version {analysis}, which no release had."
            " Run `ec summarize` on a copy of the run, and verify that."
        )
    records = records_of(inspection.run, analysis)
    inspection.covered |= records.files.keys()
    check.detail = f"{counted(len(records.files), 'record')}, analysis version {analysis}"
    return records


def _check_summary(inspection: Inspection, records: Records, render: Callable[[Summary], Mapping[str, bytes]]) -> None:
    result, folder = inspection.result, inspection.folder
    files = layout.summary_names(one.block.name for one in records.results)
    is_summarised = any(name in files or name.startswith(_SUMMARY_FOLDERS) for name in folder.sizes)
    with result.check("summary") as check:
        summary = Summary.of(records)
        result.answer = answer_lines(summary)
        if not is_summarised:
            result.needs_summary = True
            result.not_checked.append("findings and tables: the run has not been summarised")
            result.reservations.append("it has not been summarised")
        elif absent := [name for name in (layout.FINDINGS, layout.TABLE_FIGURES) if name not in inspection.artifacts]:
            check.fail(f"{listing(absent)}: missing or unreadable, though other parts of a summary are there")
        else:
            check_summary(check, inspection, summary)
            with result.check("exports") as check:
                check_csv_files(check, inspection)
            if result.ok:
                check_pages(inspection, render(summary))
            else:
                result.not_checked.append(f"{layout.SUMMARY} and the site, since what they are made from has failed")
    if records.analysis < ANALYSIS_VERSION:
        result.not_checked.append(
            f"what this ec's own analysis would say: the summary has version {records.analysis}, not {ANALYSIS_VERSION}"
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


def _name_what_was_excused(inspection: Inspection) -> None:
    """Anyone can claim that another release wrote a file."""
    if excused := [f"{name}: {where}" for name, one in inspection.comparers.items() for where in one.excused]:
        inspection.result.reservations.append(
            f"files said to be of another ec lack or reword what this one gives ({listing(excused, 3)})"
        )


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
    problems = [f"{name}: follows from no record of the run" for name in orphans if result.ok]
    for name in (name for name in rest if name.lower().endswith(_SHOWN_BY_BROWSERS)):
        problems += [f"{name}: {problem}" for problem in active_content(folder.text(name))]
    if problems:
        with result.check("other files") as check:
            check.failures += problems
    if only_hashed := [name for name in rest if name not in orphans]:
        result.not_checked.append(f"the content of {listing(only_hashed)}: only hashed and scanned")
    ours = {name for block in blocks for place in block.derived for name in inspection.names_of(place.kind)}
    if strangers := [name for name in only_hashed if name not in ours]:
        result.reservations.append(f"{listing(strangers, 3)} does not follow from its records, and may say anything")
