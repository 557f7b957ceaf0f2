"""The model card, KL by length of context, and KL between two arms."""

import csv
import json
import re
from hashlib import sha256

import numpy as np
import pytest
from gguf_support import write_gguf
from scipy.stats import binom
from support import TOY_PANEL, Ec, edit, read, records_in, toy_study, toy_text
from tokenizers import Tokenizer

from enginecompare.blocks.precision.measures import PanelSide, panel_measures
from enginecompare.blocks.precision.records import WindowRecord, read_columns
from enginecompare.blocks.precision.scored_panel import ScoredPanel, Series, default_bootstrap
from enginecompare.blocks.precision.standings import Standing
from enginecompare.blocks.precision.tables import context_table
from enginecompare.blocks.registry import records_of
from enginecompare.compare.finding import Finding, Subject
from enginecompare.engines.arms import is_quantised
from enginecompare.layouts.row_sources import ReferenceFacts
from enginecompare.protocol.model import Comparison, Margins
from enginecompare.report.summary import Summary
from enginecompare.sources.record import SourceFacts

# Each with its weights and its noise. `bloated` is larger and worse than `small`.
FILES = {"large": (4096, 0.02), "small": (2048, 0.05), "twin": (1920, 0.05), "bloated": (3072, 0.2), "tiny": (512, 0.4)}
PANEL = """
[panels.pa]
kind = "teacher"
teacher = "exact"
arms = ARMS
documents = ["texts"]
lengths = [130]
windows = 8
resample = false
"""
PAIR = """
[panels.q2]
kind = "pair"
arms = ["exact", "fine", "rough"]
documents = ["texts"]
lengths = [48]
cut = "consecutive"
[[comparisons]]
baseline = "exact"
candidate = "fine"
measures = ["q2.kl"]
[[comparisons]]
baseline = "exact"
candidate = "rough"
measures = ["q2.kl"]
"""


@pytest.fixture(scope="module")
def carded(tmp_path_factory):
    ec, lines = Ec(tmp_path_factory.mktemp("card")), []
    for seed, (name, (_, noise)) in enumerate(FILES.items(), 10):
        lines.append(f'sources.{name} = {{ kind = "local", path = "{name}.gguf" }}')
        lines.append(
            f'arms.{name} = {{ engine = "toy", model = "{name}", settings = {{ noise = {noise}, seed = {seed} }} }}'
        )
    protocol = toy_study(ec, "\n".join(lines), PANEL.replace("ARMS", json.dumps(list(FILES))), documents=8)
    for name, (weights, _) in FILES.items():
        write_gguf(protocol.with_name(f"{name}.gguf"), weights)
    ec.said = ec("run", "--protocol", protocol, "--all").said
    return ec


def card_rows(ec):
    with (ec.run / "tables/card.csv").open(encoding="utf-8-sig") as file:
        return {row["File"].removesuffix(".gguf"): row for row in csv.DictReader(file)}


def test_its_figures_are_those_of_the_rows(carded):
    shown, rows = card_rows(carded)["tiny"], read_columns(carded.run / "q/pa/pa-tiny.rows.npz")
    expected = {
        "Size": (carded.folder / "study/tiny.gguf").stat().st_size,
        "Bits per weight": 32,
        "Perplexity": np.exp(rows["nll"].mean()),
        "Perplexity change": np.exp(rows["nll"].mean() - rows["ref_nll"].mean()) - 1,
        "Mean KL": rows["kl"].mean(),
        "p99 KL": np.quantile(rows["kl"], 0.99),
        "Top-1": rows["top1"].mean(),
    }
    assert {name: float(shown[name]) for name in expected} == pytest.approx(expected)


def test_files_of_different_sizes_are_a_ladder_and_none_is_picked_unasked(carded):
    rows, card = card_rows(carded), (carded.run / "CARD.md").read_text()
    assert list(rows) == ["exact", "large", "bloated", "small", "twin", "tiny"]
    marked = {name: row["Remark"] for name, row in rows.items() if row["Remark"]}
    assert marked.keys() == {"exact", "bloated"} and marked["bloated"] in ("beaten by small", "beaten by twin")
    assert "None is picked" in carded.said and read(carded.run / "answer.json")["favoured"] == []
    assert not re.search(r"\b(arms?|Block Q|worse\b(?! than p99))", card, re.IGNORECASE)
    assert card.index("CARD.svg") < card.index("| File |")
    assert sha256((carded.folder / "study/tiny.gguf").read_bytes()).hexdigest() in card


def test_a_step_up_is_the_ratio_of_two_files_on_the_same_rows(carded):
    [steps] = (one for one in read(carded.run / "tables/tables.json")["tables"] if one["id"] == "card-steps")
    shown = {(lower["text"], upper["text"]): (size, ratio) for lower, upper, size, ratio in steps["rows"]}
    assert list(shown) == [("tiny", "twin"), ("twin", "small"), ("small", "large")]
    kl = {name: read_columns(carded.run / f"q/pa/pa-{name}.rows.npz")["kl"].mean() for name in FILES}
    size, ratio = shown["small", "large"]
    assert (size["value"], ratio["value"]) == pytest.approx((4 * 2048, kl["large"] / kl["small"]))
    assert ratio["high"] < 1 and shown["twin", "small"][1]["low"] < 1 < shown["twin", "small"][1]["high"]


@pytest.mark.parametrize(
    ("max_size", "margin", "picked", "words"),
    [
        (13_000, None, ("small", "twin"), "the closest file that fits in 13 kB, though it cannot be told from"),
        (100, None, (None,), "No file fits in 100 B."),
        (None, 0.005, ("twin",), "Take twin, the smallest file that is decidedly within the margins."),
        (None, 1e-6, (None,), "No file is decidedly within the margins."),
        (4000, 0.005, (None,), "No file that fits in 4 kB is decidedly within the margins."),
    ],
)
def test_a_file_is_picked_against_what_was_asked_and_never_the_teacher(carded, max_size, margin, picked, words):
    run = records_in(carded.run).run
    comparisons = [Comparison(baseline="exact", candidate=name, measures=("pa.kl",)) for name in FILES if margin]
    asked = {"max_size": max_size, "comparisons": comparisons, "margins": Margins(kl=margin or 1)}
    answer = Summary.of(records_of(run.with_protocol(run.protocol.model_copy(update=asked)))).screen.answer
    assert next(iter(answer.favoured), None) in picked and words in answer.found


def shown_when_void(run, panel, *arms):
    """By table or plot: the words that stand beside its figures."""
    records = records_in(run)
    records.findings += [Finding("void", Subject.arm(panel, arm), "objection", "Too low.", voids=True) for arm in arms]
    summary, results, kl = Summary.of(records), records.results_of(panel), records.measures[f"{panel}.kl"]
    tables, card, against_speed = summary.block_tables[results], summary.card, results.divergences()
    plots = results.page(tables).plots + ([card.draw()] if card else [])
    shown = {plot.name: plot.alt for plot in plots}
    for table in (summary.headline, *tables, *((card.table, *card.further) if card else ())):
        rows = [row for row in table.rows if any(cell.figures for cell in row)]
        shown[table.id] = " ".join(cell.text for row in rows for cell in row)
    shown["gate"] = " ".join(arm for arm in arms if kl.figure and kl.figure(records.side(kl, arm)))
    return shown | {"against speed": " ".join(against_speed.means if against_speed else ())}


@pytest.mark.parametrize("void", [["twin"], list(FILES)])
def test_a_kl_that_a_finding_has_voided_is_shown_nowhere(carded, void):
    shown = shown_when_void(carded.run, "pa", *void)
    assert [place for place, words in shown.items() if "twin" in words] == []
    assert all(("tiny" in shown[place]) == ("tiny" not in void) for place in ("headline", "pa-arms"))


@pytest.mark.thorough
def test_against_a_quantised_teacher_an_arm_differs_and_is_not_worse(ec):
    asked = '[[comparisons]]\nbaseline = "exact"\ncandidate = "rough"\nmeasures = ["pa.kl"]\n'
    protocol = toy_study(ec, 'sources.own = { kind = "local", path = "own.gguf" }', TOY_PANEL, asked)
    edit(protocol, 'arms.exact = { engine = "toy"', 'arms.exact = { model = "own", engine = "toy"')
    write_gguf(protocol.with_name("own.gguf"), dtype="Q8_0")
    assert [one["verdict"] for one in ec("run", "--protocol", protocol, "--json").json["verdicts"]] == ["differs"]


@pytest.mark.parametrize(
    ("bits", "types", "expected"),
    [(16.1, ["F16"], False), (8.5, ["Q8_0"], True), (None, ["I32", "F16"], True), (None, ["BF16"], False)],
)
def test_packed_weights_are_quantised_though_their_bits_are_not_known(bits, types, expected):
    assert is_quantised(SourceFacts(bits_per_weight=bits, tensor_types=dict.fromkeys(types, 1))) == expected


def panel_with(kl):
    windows, rows = kl.shape
    records = [WindowRecord(window_id=f"w{i}", doc_id=f"d{i}", n_rows=rows) for i in range(windows)]
    panel = ScoredPanel("p", "teacher", None, default_bootstrap("teacher"), records, ReferenceFacts(), [])
    places = {"window": np.repeat(np.arange(windows), rows), "row": np.tile(np.arange(rows), windows)}
    panel.tables[Series("teacher", "A")] = places | {"kl": kl.ravel()}
    return panel


def by_context(kl):
    return context_table(panel_with(kl), "document", panel_measures("p", "teacher", Margins())["kl"])


@pytest.mark.parametrize(
    ("growth", "verdict"),
    [
        (0, "within margin"),
        (0.002, "within margin: it grows"),
        (0.1, "worse: it grows"),
        (-0.002, "within margin: it falls"),
    ],
)
def test_kl_by_context_gets_a_verdict(growth, verdict):
    kl = (0.004 + growth * np.linspace(0, 1, 255)) * np.random.default_rng(0).gamma(4, 0.25, (12, 255))
    table = by_context(kl)
    assert table.columns[1:5] == ["1-32", "33-64", "65-128", "129-255"] and table.rows[0][-1].text == verdict
    assert table.rows[0][4].figures["value"] == pytest.approx(kl[:, 128:].mean())


def skewed_kl(rng, windows, rows):
    """Windows differ, and rows within them by far more."""
    return np.exp(rng.normal(-5, 0.4, (windows, 1)) + rng.normal(0, 1.2, (windows, rows)))


def test_an_even_kl_is_seldom_said_to_change_with_context():
    rng = np.random.default_rng(1)
    verdicts = [by_context(skewed_kl(rng, 8, 255)).rows[0][-1].text for _ in range(400)]
    assert sum(verdict.startswith(("grows", "within margin: it falls")) for verdict in verdicts) <= binom.ppf(
        0.99, 400, 0.05
    )


@pytest.mark.parametrize("windows", [4, 8, 32])
def test_the_interval_of_p99_holds_the_true_one(windows):
    rng, truth, trials = np.random.default_rng(windows), np.exp(-5 + 2.326348 * np.hypot(0.4, 1.2)), 400
    panels = (panel_with(skewed_kl(rng, windows, 255)) for _ in range(trials))
    intervals = [Standing("A", PanelSide(panel, ["A"]), "document", None).tail for panel in panels]
    assert sum(not one.low <= truth <= one.high for one in intervals) <= 0.05 * trials


@pytest.mark.thorough
def test_kl_between_two_arms_has_a_headline_and_a_gate(ec):
    ec("run", "--protocol", toy_study(ec, PAIR))
    assert "KL from exact, nats" in (ec.run / "SUMMARY.md").read_text()
    assert "does not say which of them is right" in (ec.run / "CARD.md").read_text()
    for candidate, status in (("fine", 0), ("rough", 1)):
        [check] = ec("gate", "--baseline", "exact", "--candidate", candidate, "--json", status=status).json["checks"]
        assert check["measure"] == "q2.kl"
    for void, left in (("rough", {"fine"}), ("exact", set())):
        assert set(re.findall("fine|rough", " ".join(shown_when_void(ec.run, "q2", void).values()))) == left


@pytest.mark.thorough
def test_lines_of_one_text_are_joined_and_all_of_it_can_be_scored(ec):
    lines = [toy_text(seed, 12) + "\n" for seed in range(40)]
    (ec.folder / "wiki.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    model = toy_study(ec).with_name("tokenizer")
    arms = "--arm", f"a=toy:{model}", "--arm", f"b=toy:{model} --noise 0.1"
    said = ec("init", "own", *arms, "--blocks", "q", "--text", "wiki.jsonl", "--windows", "all", "--window-tokens", 64)
    assert "joined into one text" in said.err
    ec("run", "--protocol", "own")
    plan = read(ec.run / "prompts/q2.meta.json")
    tokens = [window["n_tokens"] for window in plan["windows"]]
    assert plan["draw"] == {"documents": 1, "characters": len("".join(lines)), "is_whole": True}
    assert 0 <= len(Tokenizer.from_file(str(model / "tokenizer.json")).encode("".join(lines))) - sum(tokens) < 32
    assert "All of the text was scored" in (ec.run / "CARD.md").read_text()


@pytest.mark.thorough
def test_windows_that_are_shorter_than_declared_get_a_caveat(ec):
    protocol = toy_study(ec, PANEL.replace("ARMS", '["fine"]'))
    edit(protocol, "[130]", "[5000]")
    said = ec("run", "--protocol", protocol).out
    for text in (said, (ec.run / "CARD.md").read_text(), (ec.run / "site/card.html").read_text()):
        assert "have under 5,000 tokens" in text
