"""Which pages the site has."""

from enginecompare.blocks.records import Records
from enginecompare.display.canvas import plot_settings
from enginecompare.display.card import Card
from enginecompare.display.page import Page, Plot, Section
from enginecompare.report.site.method import method_facts
from enginecompare.report.site.precision_speed import precision_against_speed
from enginecompare.report.summary import Summary
from enginecompare.runs import layout
from enginecompare.runs.run_record import RunRecord

_KEY_PLOTS = 4


def _overview(records: Records, blocks: list[Page]) -> Page:
    """After precision against speed: the first paired difference, then each block's first plots in turn."""
    paired = [plot for page in blocks for plot in page.plots if plot.name.startswith("difference-")]
    others = [[plot for plot in page.plots if plot not in paired] for page in blocks]
    in_turn = [plot for rank in range(2) for plots in others for plot in plots[rank : rank + 1]]
    chosen = [*precision_against_speed(records), *paired[:1], *in_turn][:_KEY_PLOTS]
    return Page("index", "Overview", sections=[Section("Key plots", plots=chosen)], template="answer")


def _method(summary: Summary, run_record: RunRecord) -> Page:
    sections = [
        Section(heading, lead=[summary.arms] if heading == "Arms" else [], facts=facts)
        for heading, facts in method_facts(summary.records, run_record).items()
    ]
    return Page("method", "Method", "What was measured and how it is read, from this run's protocol.", sections)


def _card(card: Card, plot: Plot | None, conclusions: list[str], caveats: list[str]) -> Page:
    shown = Section("Size and precision", lead=[card.table], sentences=conclusions, plots=[plot] if plot else [])
    sections = [shown, Section("Measured", facts=card.facts), Section("Caveats", sentences=caveats)]
    about = f"To paste elsewhere, take {layout.CARD} and {layout.CARD_PLOT}."
    return Page("card", card.table.title, about, sections, template="card")


def site_pages(summary: Summary, run_record: RunRecord, card_plot: Plot | None) -> list[Page]:
    with plot_settings():
        pages = (results.page(tables) for results, tables in summary.block_tables.items())
        blocks = [page for page in pages if page.sections]
        overview = _overview(summary.records, blocks)
    return [
        overview,
        *([_card(summary.card, card_plot, summary.card_conclusions, summary.caveats)] if summary.card else []),
        *blocks,
        Page("findings", "Findings", "What the audit of this run's records shows.", template="findings"),
        _method(summary, run_record),
        Page("reproduce", "Reproduce", "Check these figures, or measure them again.", template="reproduce"),
    ]
