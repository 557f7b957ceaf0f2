"""The files of the site."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from enginecompare.base.text import printable
from enginecompare.compare.decision import SIGNS
from enginecompare.display.page import CARD_TABLE, Plot
from enginecompare.display.table import CODE_SPAN
from enginecompare.report.answer import EXPLORATORY
from enginecompare.report.summary import Summary
from enginecompare.runs import layout


def _with_code(text: str) -> Markup:
    return Markup(CODE_SPAN.sub(r"<code>\1</code>", str(escape(text))))


def page_templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("enginecompare.report.site"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.globals.update(table_csv=layout.table_csv, card_table=CARD_TABLE, signs=SIGNS)
    templates.filters["with_code"] = _with_code
    return templates


def site_files(summary: Summary, card_plot: Plot | None) -> dict[str, bytes]:
    # Imported here, since matplotlib takes half a second to load and most commands draw nothing.
    from enginecompare.report.site.contents import site_pages

    templates = page_templates()
    pages = site_pages(summary, card_plot)
    shared = {"pages": pages, "summary": summary, "run": summary.records.run.record, "exploratory": EXPLORATORY}
    files = {plot.path: plot.svg for page in pages for plot in page.plots}
    for page in pages:
        text = templates.get_template(f"{page.template}.html.jinja").render(shared, page=page)
        files[f"{page.name}.html"] = printable(text).encode()
    return files
