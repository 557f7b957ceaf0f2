"""Exhibits as one page that needs nothing else."""

from bisect import bisect

from enginecompare.base import figures
from enginecompare.base.text import printable
from enginecompare.display.exhibits import HEADINGS, Exhibits
from enginecompare.report.show.terminal import quoted
from enginecompare.report.site.pages import page_templates

# A token's shade deepens at each of these, in nats. They are fixed, so that two arms can be compared by eye.
_SHADES = (0.01, 0.1, 0.3, 1, 3)


def show_page(title: str, exhibits: Exhibits) -> bytes:
    templates = page_templates()
    templates.filters |= {"nats": figures.nats, "quoted": quoted, "shade": lambda value: bisect(_SHADES, value)}
    text = templates.get_template("show.html.jinja").render(
        title=title, exhibits=exhibits, headings=HEADINGS, shades=_SHADES
    )
    return printable(text).encode()
