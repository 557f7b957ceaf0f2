"""The site of a toy run: as files, and as Chromium shows it."""

import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pytest
from browser_support import measured_in_chromium
from support import TOY_BLOCK_L, TOY_BLOCK_T, TOY_PANEL, Ec, edit, needs_program, prepared, read, records_in, toy_study

from enginecompare.blocks.precision.scored_panel import Series
from enginecompare.compare.finding import Finding, Subject
from enginecompare.display.canvas import BAND, INK
from enginecompare.protocol.panels import TEACHER
from enginecompare.report.answer import EXPLORATORY
from enginecompare.report.exports import page_files
from enginecompare.report.site.contents import method_facts
from enginecompare.report.summary import Summary
from enginecompare.runs.artifacts import Deviation
from enginecompare.runs.redaction import hide_private

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")]

HOSTILE = r"<script>alert(1)</script> & <b>$\frac{$</b> {{ 7 * 7 }} " + "x" * 80
COMPARISON = """
[[comparisons]]
baseline = "fine"
candidate = "rough"
measures = ["pa.kl", "pa.top1", "t.decode", "l.loops"]
"""
PAGES = {"index", "card", "precision", "throughput", "long-output", "findings", "method", "reproduce"}
PHONE_WIDTH = 390


class Page(HTMLParser):
    def __init__(self, data):
        super().__init__()
        self.elements, self.text, self.tables, self._rows, self._in_cell = [], "", {}, None, False
        self.feed(data.decode())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        if tag == "table":
            self._rows = self.tables[dict(attributes)["id"]] = []
        elif tag == "tr":
            self._rows.append([])
        elif tag in ("td", "th"):
            self._rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, text):
        self.text += text
        if self._in_cell:
            self._rows[-1][-1] += text

    def values(self, attribute):
        return [attributes[attribute] for _, attributes in self.elements if attribute in attributes]


def stored_site(run):
    return {path.relative_to(run / "site").as_posix(): path.read_bytes() for path in (run / "site").rglob("*.*")}


def pages_of(files):
    return {name.removesuffix(".html"): Page(data) for name, data in files.items() if name.endswith(".html")}


def words_of(rows):
    return [[text.split() for text in row] for row in rows]


def plot_texts(svg):
    return [text.text for text in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def built(records):
    files = page_files(Summary.of(records))
    return {name.removeprefix("site/"): data for name, data in files.items() if name.startswith("site/")}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    ec = Ec(tmp_path_factory.mktemp("site"))
    panel = f"{TOY_PANEL}passes = {{ fine = 2 }}\nabout = '{HOSTILE}'\n"
    grid = TOY_BLOCK_T.replace("lengths = [256]", "lengths = [256, 512]")
    protocol = toy_study(ec, panel, grid, TOY_BLOCK_L, "analysis = { rate_bucket = 8, min_loop = 16 }\n", COMPARISON)
    edit(protocol, 'title = "A toy study"', f"title = '{HOSTILE}'\nnotes = ['{HOSTILE}']")
    edit(protocol, 'arms.exact = { engine = "toy"', f"arms.exact = {{ engine = 'toy', about = '{HOSTILE}'")
    edit(protocol, 'path = "texts"', "path = 'texts', about = 'Texts by A. Writer, CC0'")
    ec("run", "--protocol", protocol)
    return ec


@pytest.fixture(scope="module")
def site(study):
    return stored_site(study.run)


@pytest.fixture
def records(study):
    return records_in(study.run)


def test_there_is_every_page_and_every_kind_of_plot(site):
    assert set(pages_of(site)) == PAGES
    assert {name.removeprefix("plots/").removesuffix(".svg") for name in site if name.endswith(".svg")} == {
        *("precision-speed", "card"),
        *(f"difference-{measure}" for measure in ("pa-kl", "pa-top1", "t-decode", "l-loops")),
        *("q-pa-tails", "q-pa-positions"),
        *("t-prose-aggregate-streams", "t-prose-ttft-streams", "t-prose-decode-length", "t-prose-ttft-length"),
        *("l-outcomes", "l-L1-positions", "l-L2-positions"),
    }


def test_every_table_and_finding_is_shown_word_for_word(study, site):
    pages = pages_of(site)
    shown = {name: words_of(rows) for page in pages.values() for name, rows in page.tables.items()}
    assert shown == {
        table["id"]: words_of([table["columns"], *([cell["text"] for cell in row] for row in table["rows"])])
        for table in read(study.run / "tables" / "tables.json")["tables"]
    }
    assert list(pages["index"].tables) == ["answer", "headline"] and "pa-worst" in pages["precision"].tables
    audit = read(study.run / "findings.json")
    assert audit["verdicts"] and audit["findings"]
    for entry in audit["verdicts"] + audit["findings"]:
        assert entry["text"].replace("`", "") in pages["findings"].text
    assert b"<code>block_t.drift</code>" in site["findings.html"]
    assert " `block_t.drift`" in (study.run / "SUMMARY.md").read_text()


def test_the_method_is_this_runs(study, site):
    text, record = pages_of(site)["method"].text, read(study.run / "RUN.json")
    for fact in ("Texts by A. Writer, CC0", "fine (2 passes)", "4 cells", "Stage L2", "0.005 nats in mean KL"):
        assert fact in text
    assert record["hardware"] in text and record["protocol"]["sha256"] in text


def test_links_resolve_and_every_table_links_its_csv(study, site):
    pages = pages_of(site)
    for name, page in pages.items():
        assert len(set(page.values("id"))) == len(page.values("id"))
        assert {f"../tables/{table}.csv" for table in page.tables} <= set(page.values("href"))
        for link in page.values("href") + page.values("src"):
            path, _, fragment = unquote(link).partition("#")
            assert (study.run / "site" / (path or f"{name}.html")).is_file(), link
            assert not fragment or fragment in pages[path.removesuffix(".html") or name].values("id"), link


def test_nothing_is_run_fetched_or_private(site):
    for name, data in site.items():
        text = data.decode()
        assert not re.search(r"<script|<link|@import|@font-face|(src=.|href=.|url\()(https?:)?//", text, re.I), name
        assert hide_private(text) == text, name
        assert "prefers-color-scheme" in text, name


def test_hostile_text_stays_text(site, records):
    for name, page in pages_of(site).items():
        assert HOSTILE in page.text and not {"script", "b"} & {tag for tag, _ in page.elements}, name
    label = "<b>$\\frac{$& \u6f22"
    records.results_of("t").receipts[label] = records.results_of("t").receipts["rough"]
    assert label in plot_texts(built(records)["plots/t-prose-ttft-streams.svg"])


def test_a_second_build_has_the_same_bytes_whatever_the_matplotlibrc(study, site, tmp_path):
    shutil.copytree(study.run, tmp_path / "copy")
    shutil.rmtree(tmp_path / "copy" / "site")
    (tmp_path / "matplotlibrc").write_text("text.usetex: True\nfont.size: 30\naxes.grid: True\nsavefig.bbox: tight\n")
    changed = {"MATPLOTLIBRC": str(tmp_path / "matplotlibrc"), "PYTHONHASHSEED": "7", "SOURCE_DATE_EPOCH": "1"}
    study("summarize", "--run", tmp_path / "copy", env=changed)
    assert stored_site(tmp_path / "copy") == site


def test_an_arm_keeps_its_colour_where_another_is_missing(site, records):
    def colours(files, name):
        return set(re.findall(r'<use [^>]*style="fill: (#\w+)', files[f"plots/{name}.svg"].decode())) - {BAND, INK}

    of_both, of_rough = colours(site, "q-pa-tails"), colours(site, "difference-pa-kl")
    assert len(of_both) == 2 and of_rough < of_both
    assert colours(site, "t-prose-decode-length") == colours(site, "l-L2-positions") == of_both
    del records.results_of("t").receipts["fine"]
    assert colours(built(records), "t-prose-decode-length") == of_rough


def test_zero_and_infinite_kl_do_not_break_a_plot(records):
    tables = records.results_of("pa").panels["pa"].tables
    for label in ("fine", "finer"):
        tables[Series(TEACHER, label)]["kl"] = np.zeros_like(tables[Series(TEACHER, label)]["kl"])
    records.objections = []  # on a busy machine, a speed may be void
    rough = tables[Series(TEACHER, "rough")]
    rough["kl"] = np.where(rough["row"] == 3, np.inf, rough["kl"])
    files = built(records)
    assert "Infinite, and so not drawn: rough." in pages_of(files)["index"].text
    assert "Infinite values are not drawn: rough." in pages_of(files)["precision"].text
    assert "fine" in plot_texts(files["plots/precision-speed.svg"])
    assert not [name for name, data in files.items() if name.endswith(".svg") and re.search(rb"\b(nan|inf)\b", data)]


def test_a_void_figure_is_not_plotted_against_speed(records):
    records.objections = [Finding("odd", Subject.arm("pa", "fine"), "objection", "Odd.", voids=True)]
    texts = plot_texts(built(records)["plots/precision-speed.svg"])
    assert "rough" in texts and "fine" not in texts


def test_the_method_page_gives_a_margin_as_it_was_declared(records):
    records.measures["t.decode"] = replace(records.measures["t.decode"], tolerance=0.025)
    assert "2.5% in decode rate" in dict(method_facts(records)["Reading rule"])["Margins"]


def test_an_exploratory_run_says_so_on_every_page(site, records):
    assert not any(EXPLORATORY in page.text for page in pages_of(site).values())
    records.files["t/fine-block-t.json"].provenance.deviations = [Deviation(key="max_tokens", frozen=8, used=4)]
    files = built(records)
    assert all(EXPLORATORY in page.text for page in pages_of(files).values())


def test_a_run_with_nothing_measured_shows_what_is_missing(ec):
    prepared(ec, TOY_PANEL, TOY_BLOCK_T, TOY_BLOCK_L, COMPARISON)
    ec("summarize")
    files = stored_site(ec.run)
    assert set(files) == {f"{name}.html" for name in PAGES - {"card"}}
    for name in ("precision", "throughput", "long-output"):
        assert "not measured" in pages_of(files)[name].text


def test_the_method_lists_amendments(ec):
    protocol = prepared(ec, TOY_PANEL)
    edit(protocol, "A toy study", "A small study")
    ec("freeze", protocol.parent, "--amend", "A better <i>title</i>")
    ec("fetch")
    ec("summarize")
    assert "A better <i>title</i>" in pages_of(stored_site(ec.run))["method"].text


def test_one_arm_in_one_cell_gets_only_its_blocks_page(ec):
    grid = TOY_BLOCK_T.replace('["fine", "rough"]', '["fine"]').replace("[1, 4]", "[1]")
    ec("run", "--protocol", toy_study(ec, grid.replace("replicates = 2", "replicates = 1")))
    files = stored_site(ec.run)
    assert set(pages_of(files)) == PAGES - {"card", "precision", "long-output"}
    assert "precision.html" not in pages_of(files)["index"].values("href")
    assert "fine" in plot_texts(files["plots/t-prose-aggregate-streams.svg"])


@needs_program("chromium", "chromium")
def test_in_a_browser_every_page_fits_a_phone_and_its_images_load(study, site, tmp_path):
    pages = {name: study.run / f"site/{name}.html" for name in PAGES}
    found = measured_in_chromium(pages, tmp_path, PHONE_WIDTH)
    for name, page in pages_of(site).items():
        assert found[name]["heading"] in page.text
        assert found[name]["overflow"] == 0, name
        assert found[name]["loaded"] == [True] * len(page.values("src")), name
