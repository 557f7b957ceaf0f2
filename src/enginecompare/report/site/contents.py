"""Which tables and plots go on which page, and under which heading."""

import re
from dataclasses import dataclass, field

from enginecompare.audit.records import Records
from enginecompare.base.jsonio import Json
from enginecompare.report.site.canvas import Plot, plot_settings
from enginecompare.report.site.difference_plots import difference_plots
from enginecompare.report.site.method import Facts, method_facts
from enginecompare.report.site.precision_plots import panel_plots, precision_against_speed
from enginecompare.report.site.serving_plots import outcome_plots, position_plots, throughput_plots
from enginecompare.report.summary import Summary
from enginecompare.report.table import Table

_KEY_PLOTS = 4


@dataclass
class Section:
    heading: str
    about: str = ""
    lead: list[Table] = field(default_factory=list)
    """Tables that come before the plots."""
    plots: list[Plot] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    facts: Facts = field(default_factory=list)

    @property
    def id(self) -> str:
        # No table's id holds a colon.
        return "on:" + re.sub(r"[^\w.-]+", "-", self.heading)


@dataclass
class Page:
    name: str
    title: str
    about: str = ""
    sections: list[Section] = field(default_factory=list)
    template: str = "sections"

    def __post_init__(self) -> None:
        self.sections = [own for own in self.sections if own.lead or own.plots or own.tables or own.facts]

    @property
    def plots(self) -> list[Plot]:
        return [plot for section in self.sections for plot in section.plots]


def _precision(summary: Summary, records: Records) -> Page:
    sections = []
    for name, spec in records.protocol.panels.items():
        tables = [table for table in summary.sections["Precision"] if table.id.rpartition("-")[0] == name]
        plots = list(difference_plots(records, summary.audit.verdicts, name))
        if name in records.panels:
            plots = [*panel_plots(records, records.panels[name]), *plots]
        sections.append(Section(f"Panel {name}", spec.about, tables[:1], plots, tables[1:]))
    about = (
        "How far each arm's next-token distribution lies from another on the same text. KL is in nats, and lower is"
        " closer. Compare figures only within a panel: each has its own text and its own kind of KL."
    )
    return Page("precision", "Precision", about, sections)


def _throughput(summary: Summary, records: Records) -> Page:
    tables = summary.sections.get("Throughput", [])
    declared = records.protocol.block_t.contents if records.protocol.block_t else {}
    measured = (cell["content"] for run in records.throughput_summary["runs"].values() for cell in run["cells"])
    sections = [
        Section("Declared comparisons", plots=list(difference_plots(records, summary.audit.verdicts, "t"))),
        *(
            Section(f"Content: {content}", plots=list(throughput_plots(records, content)))
            for content in dict.fromkeys([*declared, *measured])
        ),
        Section("Every cell", tables=[table for table in tables if not table.detail]),
        Section("In detail", tables=[table for table in tables if table.detail]),
    ]
    about = (
        "How fast each arm serves, as a client sees it. Decode is the rate of one stream after its first token;"
        " throughput is the aggregate of all streams, with queueing and prefill."
    )
    return Page("throughput", "Throughput", about, sections)


def _long_output(summary: Summary, records: Records) -> Page:
    tables = summary.sections.get("Long output", [])
    outcomes = [*outcome_plots(records), *difference_plots(records, summary.audit.verdicts, "l")]
    main = [table for table in tables if not table.detail]
    sections = [
        Section("Outcomes", plots=outcomes, tables=main[:1]),
        Section("Decode rate by position", plots=list(position_plots(records)), tables=main[1:]),
        Section("In detail", tables=[table for table in tables if table.detail]),
    ]
    about = "What becomes of long replies: whether they end, loop or pass their check, and whether decoding slows."
    return Page("long-output", "Long output", about, sections)


def _overview(records: Records, blocks: list[Page]) -> Page:
    """After precision against speed: the first paired difference, then each block's first plots in turn."""
    paired = [plot for page in blocks for plot in page.plots if plot.name.startswith("difference-")]
    others = [[plot for plot in page.plots if plot not in paired] for page in blocks]
    in_turn = [plot for rank in range(2) for plots in others for plot in plots[rank : rank + 1]]
    chosen = [*precision_against_speed(records), *paired[:1], *in_turn][:_KEY_PLOTS]
    return Page("index", "Overview", sections=[Section("Key plots", plots=chosen)], template="index")


def _method(summary: Summary, records: Records, run_record: Json) -> Page:
    sections = [
        Section(heading, lead=summary.sections["Arms"] if heading == "Arms" else [], facts=facts)
        for heading, facts in method_facts(records, run_record).items()
    ]
    return Page("method", "Method", "What was measured and how it is read, from this run's protocol.", sections)


def site_pages(summary: Summary, records: Records, run_record: Json) -> list[Page]:
    builders = {"Precision": _precision, "Throughput": _throughput, "Long output": _long_output}
    with plot_settings():
        blocks = [build(summary, records) for name, build in builders.items() if name in summary.sections]
        overview = _overview(records, blocks)
    return [
        overview,
        *blocks,
        Page("findings", "Findings", "What the audit of this run's records shows.", template="findings"),
        _method(summary, records, run_record),
        Page("reproduce", "Reproduce", "Check these figures, or measure them again.", template="reproduce"),
    ]
