"""A run's summary: the one source of the terminal's tables, SUMMARY.md and the site."""

from dataclasses import dataclass

from enginecompare.audit.findings import Audit, audit_run
from enginecompare.audit.records import Records
from enginecompare.base import figures
from enginecompare.base.jsonio import Json
from enginecompare.report.headline import headline_table
from enginecompare.report.long_output_tables import long_output_tables
from enginecompare.report.precision_tables import panel_tables
from enginecompare.report.table import Table, figure
from enginecompare.report.throughput_tables import cache_probe_table, throughput_tables
from enginecompare.runs import layout
from enginecompare.serving.grid import grid_cells, skip_reason
from enginecompare.serving.stages import stages_of
from enginecompare.serving.throughput import Cell

EXPLORATORY = "Exploratory: this run deviates from its frozen protocol."


@dataclass(frozen=True)
class Summary:
    title: str
    exploratory: bool
    headline: Table
    audit: Audit
    caveats: list[str]
    """Those of the audit, then the protocol's own notes."""
    sections: dict[str, list[Table]]
    outcomes: dict[str, int]
    """Of all Block L replies."""

    @property
    def tables(self) -> list[Table]:
        return [self.headline, *(table for tables in self.sections.values() for table in tables)]


def build_summary(records: Records) -> Summary:
    audit = audit_run(records)
    sections = {
        "Precision": _precision(records),
        "Throughput": _throughput(records),
        "Long output": _long_output(records),
        "Arms": [_arms(records)],
    }
    return Summary(
        title=records.protocol.title,
        exploratory=bool(records.deviations),
        headline=headline_table(records),
        audit=audit,
        caveats=[*(finding.text for finding in audit.caveats), *records.protocol.notes],
        sections={name: tables for name, tables in sections.items() if tables},
        outcomes=records.long_output_summary["outcomes"],
    )


def _arms(records: Records) -> Table:
    table = Table(
        "arms", "What each arm is", ["Arm", "Description", "Engine", "Checkpoint", "Bits per weight"], detail=True
    )
    for name in records.protocol.used_arms:
        arm = records.protocol.arms[name]
        observed = [launch["observed"] for launch in records.launches.values() if launch["arm"] == name]
        observed += [
            capture["engine"] or {}
            for own in records.captures.values()
            for capture in own.values()
            if capture["arm"] == name
        ]
        version = next((facts["version"] for facts in observed if facts.get("version")), arm.engine)
        bits = records.sources.get(arm.model or "", {}).get("facts", {}).get("bits_per_weight")
        table.add(name, arm.about, str(version), arm.model or "", figure(bits, figures.fixed(2)) if bits else "")
    return table


def _precision(records: Records) -> list[Table]:
    tables = []
    for name, spec in records.protocol.panels.items():
        panel = records.panels.get(name)
        absent = {
            label: records.absence(name, arm)
            for arm in spec.arms
            for label in spec.labels(arm)
            if not panel or label not in panel.arms
        }
        if panel:
            tables += panel_tables(panel, records.results[name], absent)
        else:
            tables.append(Table(f"{name}-arms", f"Panel {name}", ["Arm", "Remark"]))
            for label, reason in absent.items():
                tables[-1].add(label, reason)
    return tables


def _throughput(records: Records) -> list[Table]:
    block = records.protocol.block_t
    if block is None:
        return []

    def absence(label: str, cell: Cell) -> str:
        reason = skip_reason(block, label, *cell)
        return f"skipped: {reason}" if reason else records.absence("t", label)

    labels = list(dict.fromkeys([*block.arms, *records.throughput]))
    tables = throughput_tables(records.throughput_summary, labels, list(grid_cells(block)), absence)
    return tables + [cache_probe_table(records.cache_probes)] * bool(records.cache_probes)


def _long_output(records: Records) -> list[Table]:
    block = records.protocol.block_l
    if block is None:
        return []
    summary = records.long_output_summary
    absent: dict[tuple[str, str], str] = {}
    for label in dict.fromkeys([*block.arms, *records.long_output]):
        stages = {stage["stage"]: stage for stage in summary["runs"].get(label, {"stages": []})["stages"]}
        closed = next(
            (f"not run: the gate of {name} is closed" for name, own in stages.items() if own["gate_reasons"]), None
        )
        absent |= {
            (label, name): closed or records.absence("l", label)
            for name in stages_of(block, label)
            if name not in stages
        }
    return long_output_tables(summary, absent)


def derived_documents(summary: Summary, records: Records) -> dict[str, tuple[str, Json]]:
    """The schema and content of each JSON file that follows from the records, by its path in the run."""
    documents = {
        layout.FINDINGS: ("findings", summary.audit.as_json()),
        layout.TABLE_FIGURES: ("tables", {"tables": [table.as_json() for table in summary.tables]}),
    }
    if records.throughput:
        documents[layout.THROUGHPUT_SUMMARY] = "throughput-summary", records.throughput_summary
    if records.long_output:
        documents[layout.LONG_OUTPUT_SUMMARY] = "long-output-summary", records.long_output_summary
    return documents
