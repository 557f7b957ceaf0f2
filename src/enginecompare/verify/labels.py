"""What a run says of itself: whether it kept to its protocol, and whether it is finished."""

from collections.abc import Iterator, Mapping

from enginecompare.audit.records import Records
from enginecompare.base.jsonio import Json, schema_label
from enginecompare.base.text import counted
from enginecompare.precision.scored_panel import default_bootstrap
from enginecompare.protocol.bundle import Bundle
from enginecompare.protocol.model import Protocol
from enginecompare.runs import layout
from enginecompare.verify.folder import Folder
from enginecompare.verify.outcome import Check
from enginecompare.verify.rendered import SITE_INDEX

_EXPLORATORY = "exploratory"


def _frozen_and_used(document: Json, protocol: Protocol) -> Iterator[tuple[str, object, object]]:
    """The frozen values that a record repeats."""
    if document["schema"] == schema_label("block-t") and protocol.block_t:
        yield "max_tokens", protocol.block_t.max_tokens, document["max_tokens"]
    elif document["schema"] == schema_label("block-l") and protocol.block_l:
        for stage in document["stages"]:
            yield f"the cap of {stage['stage']}", protocol.block_l.stages[stage["stage"]].cap, stage["cap"]
    elif document["schema"] == schema_label("panel-scores"):
        panel = protocol.panels[document["panel"]]
        yield "the bootstrap", (panel.bootstrap or default_bootstrap(panel.kind)).model_dump(), document["bootstrap"]


def check_labels(check: Check, folder: Folder, artifacts: Mapping[str, Json], bundle: Bundle) -> None:
    record, current = artifacts[layout.RUN], bundle.sha256
    deviating = sorted(name for name, document in artifacts.items() if document["provenance"]["deviations"])
    kind = _EXPLORATORY if deviating else "measurement"
    check.detail = f"{kind}, {counted(len(deviating), 'record')} with deviations"
    if record["kind"] != kind:
        check.fail(f"{layout.RUN}: its kind is {record['kind']}, but the records make it {kind}")
    elif record["deviating_files"] != deviating:
        check.fail(f"{layout.RUN}: lists {record['deviating_files']} as deviating, but these do: {deviating}")
    for name in (layout.SUMMARY, SITE_INDEX) if deviating else ():
        if name in folder.sizes and _EXPLORATORY not in folder.text(name).lower():
            check.fail(f"{name}: does not say that the run is {_EXPLORATORY}")
    for name, document in artifacts.items():
        if name not in deviating and document["provenance"]["protocol_sha256"] == current:
            with check.on(name):
                for what, frozen, used in _frozen_and_used(document, bundle.protocol):
                    if used != frozen:
                        check.fail(f"{name}: {what} is {used}, not the frozen {frozen}, and no deviation is recorded")


def unfinished_parts(record: Json, records: Records) -> Iterator[str]:
    protocol = records.protocol
    yield from (
        f"step {name} is {step['status']}" for name, step in record["steps"].items() if step["status"] != "done"
    )
    for name, spec in protocol.panels.items():
        scored = records.panels[name].arms if name in records.panels else []
        able = [arm for arm in spec.arms if arm not in records.unable.get(name, {})]
        if absent := [label for arm in able for label in spec.labels(arm) if label not in scored]:
            yield f"panel {name} has no scores of {', '.join(absent)}"
    blocks = (("t", protocol.block_t, records.throughput), ("l", protocol.block_l, records.long_output))
    for part, block, receipts in blocks:
        able = [arm for arm in (block.arms if block else ()) if arm not in records.unable.get(part, {})]
        for label in dict.fromkeys([*able, *receipts]):
            if label not in receipts or "finished" not in receipts[label].content:
                yield f"Block {part.upper()} of {label} is {'incomplete' if label in receipts else 'not measured'}"
    for label in records.long_output:
        if label not in records.analyses:
            yield f"the replies of {label} have not been analysed"
