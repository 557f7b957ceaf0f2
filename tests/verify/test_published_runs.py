"""The runs in results/ were written by earlier code. They must go on opening, whole."""

import shutil

import pytest
from support import ROOT

from enginecompare import verify_run

RUNS = sorted((ROOT / "results").glob("20*"))


@pytest.fixture(params=RUNS, ids=lambda run: run.name)
def published(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / request.param.name)


def test_it_verifies(published):
    result = verify_run(published)
    assert result.failures == []
    assert {"precision", "receipts", "summary", "site"} <= {check.name for check in result.checks}


def test_it_is_summarised_again_without_its_bulk_data(ec, published):
    ec("summarize", "--run", published)
    ec("verify", published)


def test_its_protocol_can_be_run_again(ec, published):
    assert ec("run", "--protocol", published / "protocol", "--run", "again", "--dry-run", "--json").json["captures"]


def test_the_readme_shows_the_latest_one(ec):
    run = shutil.copytree(RUNS[-1], ec.folder / "results" / RUNS[-1].name)
    readme = shutil.copy(ROOT / "README.md", ec.folder)
    ec("summarize", "--run", run, "--readme", readme)
    assert (ec.folder / "README.md").read_text() == (ROOT / "README.md").read_text()
