"""What a run says of itself: whether it kept to its protocol, and whether it is finished."""

from collections.abc import Mapping

from enginecompare.base.text import counted
from enginecompare.blocks.records import Records
from enginecompare.engines.arms import arms_left_out
from enginecompare.inspection.folder import Folder
from enginecompare.inspection.outcome import Check, Verification
from enginecompare.protocol.secrets import literal_secrets
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Provenance
from enginecompare.runs.run_record import RunRecord, run_kind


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
    for tally in records.tallies:
        check.fail_each(tally.subject, (f"{key} {fault}" for key, fault in tally.faults.items()))
    check.count(sum(len(tally.planned) for tally in records.tallies), "planned item")
    result.reservations += [gap.text for gap in records.gaps] + arms_left_out(records.run)
    if records.deviations:
        result.reservations.append("it is exploratory, since flags overrode its protocol")
    if any(literal_secrets(records.run.bundle)):
        result.reservations.append("its protocol holds what looks like a key")


def unended_steps(record: RunRecord) -> list[str]:
    return [f"step {name} is {step.status}" for name, step in record.steps.items() if step.status != "done"]
