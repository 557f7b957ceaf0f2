"""The runs in results/ were written by earlier code. They must go on opening, whole."""

import shutil

import pytest
from support import ROOT, read, records_in

from enginecompare import verify_run
from enginecompare.report.exports import with_results_section
from enginecompare.report.summary import Summary

pytestmark = pytest.mark.thorough

RUNS = sorted((ROOT / "results").glob("20*"))


@pytest.fixture(params=RUNS, ids=lambda run: run.name)
def published(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / request.param.name)


def test_it_verifies(published):
    result = verify_run(published)
    assert result.failures == []
    assert {"receipts", "summary", "site"} <= {check.name for check in result.checks}


def test_it_is_summarised_again_without_its_bulk_data(ec, published):
    ec("summarize", "--run", published)
    ec("verify", published)


def test_its_protocol_can_be_run_again(ec, published):
    assert ec("run", "--protocol", published / "protocol", "--run", "again", "--dry-run", "--json").json["serving"]


def test_the_readme_shows_the_latest_one_as_it_was_summarised():
    analysis = read(RUNS[-1] / "findings.json")["provenance"]["analysis_version"]
    summary, readme = Summary.of(records_in(RUNS[-1], analysis)), (ROOT / "README.md").read_text()
    assert with_results_section(readme, summary, f"results/{RUNS[-1].name}/SUMMARY.md", ROOT / "README.md") == readme
