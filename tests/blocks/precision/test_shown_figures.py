"""What a run shows of a panel whose documents are unequal in size and in KL."""

import csv

import numpy as np
import pytest
from support import TOY_PANEL, Ec, read, toy_study

pytestmark = pytest.mark.slow
COMPARISON = 'windows = 7\n[[comparisons]]\nbaseline = "exact"\ncandidate = "fine"\nmeasures = ["pa.kl", "pa.top1"]\n'
ONE_BAD_DOCUMENT = """
import toy_engine

def rows(window, vocab, noise=0.0, seed=0, plain=toy_engine.toy_rows):
    return plain(window, vocab, noise * (1 if window.id == "w0003" else 0.1), seed)

toy_engine.toy_rows = rows
"""


@pytest.fixture(scope="module")
def ec(tmp_path_factory):
    ec = Ec(tmp_path_factory.mktemp("shown"))
    (ec.folder / "sitecustomize.py").write_text(ONE_BAD_DOCUMENT)
    ec.starts_afresh = True
    path = {"PYTHONPATH": f"{ec.folder}:{ec.env['PYTHONPATH']}"}
    ec("run", "--protocol", toy_study(ec, TOY_PANEL, COMPARISON), env=path)
    ec.starts_afresh = False
    return ec


def table(ec, name):
    with (ec.run / f"tables/{name}.csv").open() as file:
        return {next(iter(row.values())): row for row in csv.DictReader(file)}


def test_an_open_end_reaches_every_output_and_verifies(ec):
    verdict = read(ec.run / "findings.json")["verdicts"][0]
    assert (verdict["verdict"], verdict["figures"]["high"]) == ("undecided", "Infinity")
    assert ", open] over 5 documents; the documents are too unequal" in verdict["text"]
    assert table(ec, "pa-arms")["fine"]["Mean KL, nats: high"] == "inf"
    assert "An arrow marks an interval that is open" in (ec.run / "site/precision.html").read_text()
    assert ec("gate", "--json", status=4).json["checks"][0]["figures"]["high"] == "Infinity"
    ec("verify", ec.run)


def test_headline_table_and_verdict_give_the_mean_of_documents_and_result_files_that_of_rows(ec):
    rows = np.load(ec.run / "q/pa/pa-fine.rows.npz")
    expected = np.mean([rows["kl"][rows["window"] % 5 == document].mean() for document in range(5)])
    kl, top1 = (verdict["figures"] for verdict in read(ec.run / "findings.json")["verdicts"])
    arms = table(ec, "pa-arms")["fine"]
    shown = kl["estimate"], float(table(ec, "headline")["fine"]["KL, nats"]), float(arms["Mean KL, nats"])
    assert shown == pytest.approx([expected] * 3) and expected > 1.2 * rows["kl"].mean()
    assert float(arms["Top-1 agreement: low"]) == pytest.approx(1 + top1["low"])
    assert read(ec.run / "q/tails/pa-tails.json")["arms"]["fine"]["kl_mean"] == pytest.approx(rows["kl"].mean())


def test_a_quantile_with_few_rows_beyond_it_is_left_out(ec):
    tails = table(ec, "pa-tails")["fine"]
    assert float(tails["p90"]) > 0 and tails["p99"] == tails["p99.9"] == "n/a"
