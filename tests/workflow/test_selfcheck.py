import json

import pytest
from typer.testing import CliRunner

from enginecompare.blocks.precision import kernel
from enginecompare.cli.main import app
from enginecompare.compare import bootstrap

pytestmark = pytest.mark.thorough


def test_every_known_answer_holds(ec):
    result = ec("selfcheck", "--json").json
    assert result["ok"] and {"scorers", "generators"} <= {check["group"] for check in result["checks"]}


def test_a_wrong_generator_and_a_broken_kernel_are_both_named(monkeypatch):
    monkeypatch.setattr(bootstrap, "_GOLDEN", 1)
    monkeypatch.setattr(kernel.PairScan, "jensen_shannon", None)
    result = CliRunner().invoke(app, ["selfcheck", "--json"])
    failures = {check["name"]: check["failure"] for check in json.loads(result.stdout)["checks"] if not check["ok"]}
    assert result.exit_code == 1 and len(failures) == 3
    assert "expected" in failures["SplitMix64, first output"]
    assert "TypeError" in failures["reverse KL and Jensen-Shannon"]
