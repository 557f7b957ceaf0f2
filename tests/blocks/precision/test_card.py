"""The model card, KL by length of context, and KL between two arms."""

import csv
import json

import numpy as np
import pytest
from gguf_support import write_gguf
from scipy.stats import binom
from support import Ec, edit, read, toy_study, toy_text

from enginecompare.blocks.precision.measures import panel_measures
from enginecompare.blocks.precision.records import WindowRecord, read_columns
from enginecompare.blocks.precision.scored_panel import ScoredPanel, Series, default_bootstrap
from enginecompare.blocks.precision.tables import context_table
from enginecompare.compare.bootstrap import Group, clustered_quantile
from enginecompare.layouts.row_sources import ReferenceFacts
from enginecompare.protocol.model import Margins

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
        return {row["Arm"]: row for row in csv.DictReader(file)}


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


def test_it_names_the_best_trade_offs_the_smallest_within_the_margin_and_neighbours_that_are_alike(carded):
    rows, card = card_rows(carded), (carded.run / "CARD.md").read_text()
    assert list(rows) == ["exact", "large", "bloated", "small", "twin", "tiny"]
    assert [name in ("large", "twin", "tiny") for name in rows if name != "small"] == [
        "best trade-off" in row["Remark"] for name, row in rows.items() if name != "small"
    ]
    for text in (card, carded.said):
        assert "The margins favour twin, the smallest arm that is within them." in text
        assert text.count("cannot be told apart") == 1 and "small and twin cannot be told apart" in text
    assert "from the start of 8 of 8 documents" in card and "best trade-offs" in (carded.run / "CARD.svg").read_text()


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
    group = Group(np.repeat(np.arange(windows), 255), default_bootstrap("teacher"))
    intervals = [clustered_quantile(group, skewed_kl(rng, windows, 255).ravel(), 0.99) for _ in range(trials)]
    assert sum(not one.low <= truth <= one.high for one in intervals) <= 0.05 * trials


@pytest.mark.thorough
def test_kl_between_two_arms_has_a_headline_and_a_gate(ec):
    ec("run", "--protocol", toy_study(ec, PAIR))
    assert "KL from exact, nats" in (ec.run / "SUMMARY.md").read_text()
    assert "not which of them is right" in (ec.run / "CARD.md").read_text()
    for candidate, status in (("fine", 0), ("rough", 1)):
        [check] = ec("gate", "--baseline", "exact", "--candidate", candidate, "--json", status=status).json["checks"]
        assert check["measure"] == "q2.kl"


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
    assert {window["n_tokens"] for window in plan["windows"]} == {64} and plan["text"]["documents"] == 1
    assert 1 - 1 / len(plan["windows"]) < plan["text"]["characters_taken"] / len("".join(lines)) <= 1


@pytest.mark.thorough
def test_windows_that_are_shorter_than_declared_get_a_caveat(ec):
    protocol = toy_study(ec, PANEL.replace("ARMS", '["fine"]'))
    edit(protocol, "[130]", "[5000]")
    said = ec("run", "--protocol", protocol).out
    for text in (said, (ec.run / "CARD.md").read_text(), (ec.run / "site/card.html").read_text()):
        assert "have under 5,000 tokens" in text
