"""A run's summary: the one source of the terminal's tables, SUMMARY.md and the site."""

from dataclasses import dataclass

from enginecompare.audit.records import Records
from enginecompare.report.long_output_tables import long_output_tables
from enginecompare.report.markdown import escaped, markdown_table
from enginecompare.report.precision_tables import panel_tables
from enginecompare.report.table import Table
from enginecompare.report.throughput_tables import cache_probe_table, throughput_tables
from enginecompare.serving.grid import grid_cells, skip_reason
from enginecompare.serving.stages import stages_of
from enginecompare.serving.throughput import Cell


@dataclass(frozen=True)
class Summary:
    title: str
    exploratory: bool
    sections: dict[str, list[Table]]

    @property
    def tables(self) -> list[Table]:
        return [table for tables in self.sections.values() for table in tables]


def build_summary(records: Records) -> Summary:
    sections = {
        "Precision": _precision(records),
        "Throughput": _throughput(records),
        "Long output": _long_output(records),
    }
    return Summary(
        records.protocol.title, bool(records.deviations), {name: own for name, own in sections.items() if own}
    )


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


def summary_markdown(summary: Summary) -> str:
    parts = [f"# {escaped(summary.title)}"]
    if summary.exploratory:
        parts.append("**Exploratory:** this run deviates from its frozen protocol.")
    for name, tables in summary.sections.items():
        parts += [f"## {name}", *(f"### {escaped(table.title)}\n\n{markdown_table(table)}" for table in tables)]
    return "\n\n".join(parts) + "\n"
