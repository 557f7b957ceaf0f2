"""What a run says of itself: whether it kept to its protocol, and whether it is finished."""

from collections.abc import Mapping

from enginecompare.base.text import counted
from enginecompare.blocks.records import Records
from enginecompare.inspection.folder import Folder
from enginecompare.inspection.outcome import Check
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Provenance
from enginecompare.runs.run_record import RunRecord, run_kind
from enginecompare.verify.rendered import SITE_INDEX


def check_labels(check: Check, folder: Folder, record: RunRecord, origins: Mapping[str, Provenance]) -> None:
    deviating = sorted(name for name, origin in origins.items() if origin.deviations)
    kind = run_kind(deviating)
    check.detail = f"{kind}, {counted(len(deviating), 'record')} with deviations"
    if record.kind != kind:
        check.fail(f"{layout.RUN}: its kind is {record.kind}, but the records make it {kind}")
    elif record.deviating_files != deviating:
        check.fail(f"{layout.RUN}: lists {record.deviating_files} as deviating, but these do: {deviating}")
    for name in (layout.SUMMARY, SITE_INDEX):
        if deviating and name in folder.sizes and kind not in folder.text(name).lower():
            check.fail(f"{name}: does not say that the run is {kind}")


def what_is_unfinished(record: RunRecord, records: Records) -> list[str]:
    steps = [f"step {name} is {step.status}" for name, step in record.steps.items() if step.status != "done"]
    return steps + [gap for results in records.results for gap in results.gaps()]
