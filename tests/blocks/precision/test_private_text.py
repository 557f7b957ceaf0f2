"""A run on a text that is not known to be public holds no value of a single token."""

import re
import shutil

import numpy as np
import pytest
from support import TOY_PANEL, Ec, edit, read, toy_study
from verify_support import change_json, repaired

from enginecompare.protocol.bundle import find_protocol, has_public_text, load_bundle

pytestmark = pytest.mark.thorough

PANELS = f"""
{TOY_PANEL.replace("[48]", "[260]")}
passes = {{ fine = 2 }}
[panels.pb]
like = "pa"
kind = "reference"
[panels.q2]
kind = "pair"
arms = ["fine", "rough"]
passes = {{ fine = 2 }}
documents = ["texts"]
lengths = [48]
[[comparisons]]
baseline = "fine"
candidate = "rough"
measures = ["pa.kl", "pa.top1", "pa.nll", "pb.kl", "q2.kl", "q2.nll"]
"""


def finished(folder, is_public):
    protocol = toy_study(ec := Ec(folder), PANELS)
    edit(protocol, "public = true", f"public = {str(is_public).lower()}")
    ec("run", "--protocol", protocol)
    return ec


@pytest.fixture(scope="module")
def public(tmp_path_factory):
    return finished(tmp_path_factory.mktemp("public"), True)


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    return finished(tmp_path_factory.mktemp("private"), False)


def share_that_can_be_found(ec, public):
    """Of the tokens' values, which whoever has the model can work out for any guess, those that stand in a run."""
    texts = (path.read_bytes().decode(errors="ignore") for path in ec.run.rglob("*") if path.is_file())
    numbers = {f"{float(number):.6e}" for text in texts for number in re.findall(r"\d\.\d{5,}(?:e-\d+)?", text)}
    rows = np.load(public.run / "q/pa/pa-rough.rows.npz")
    values = np.concatenate([rows[name] for name in ("kl", "nll", "ref_nll", "entropy")])
    return np.mean([f"{value:.6e}" in numbers for value in values])


def test_no_value_of_a_token_is_in_the_run(private, public):
    assert share_that_can_be_found(public, public) > 0.3 and share_that_can_be_found(private, public) < 0.001
    assert {path.suffix for path in (private.run / "q").rglob("*.*")} == {".json"}
    assert read(private.run / "q/q2/q2-fine-vs-rough.sums.json")["spread"]["quantiles"] == []


def test_its_figures_and_decisions_are_those_of_the_rows(private, public):
    ours, theirs = (read(ec.run / "findings.json")["verdicts"] for ec in (private, public))
    assert [one["text"] for one in ours] == [one["text"] for one in theirs]
    assert (private.run / "CARD.md").read_text().count("[") == (public.run / "CARD.md").read_text().count("[")
    ours, theirs = (read(ec.run / "q/pa/pa-rough.json")["overall"] for ec in (private, public))
    for name in ("kl", "top1", "confident_top1", "entropy"):
        assert [ours[name]["value"], *ours[name]["ci95"]] == pytest.approx(
            [theirs[name]["value"], *theirs[name]["ci95"]]
        )
    ours, theirs = (
        {t["id"]: t["rows"] for t in read(ec.run / "tables/tables.json")["tables"]} for ec in (private, public)
    )
    for table in ("card", "pa-contexts", "pb-arms", "q2-arms"):
        assert [row[-1]["text"] for row in ours[table]] == [row[-1]["text"] for row in theirs[table]]
    assert ours["card"][1][2]["value"] == pytest.approx(theirs["card"][1][2]["value"], rel=0.005)


def test_it_verifies_and_is_finished_without_its_data_folder(private, ec, tmp_path):
    shutil.copytree(private.run, ec.run)
    assert "results by token are not in" not in private("verify", "--deep", "--strict").out
    ec("verify", "--strict")
    ec("run", "--protocol", private.folder / "study", env={"TOY_LOG": str(tmp_path / "log")})
    assert not (tmp_path / "log").exists()
    assert "results by token are not in" in ec("verify", "--deep").out


def test_deep_holds_the_sums_against_the_data_folder(private, ec):
    shutil.copytree(private.folder, ec.folder, dirs_exist_ok=True)
    change_json(ec.run / "q/pa/pa-rough.sums.json", "spread/large/0", lambda _: 0.5)
    repaired(ec.run)
    assert "pa-rough.sums.json" in ec("verify", "--deep", status=1).out


def test_verify_warns_of_a_run_that_holds_such_values_and_its_advice_takes_them_out(ec, public):
    protocol = toy_study(ec, TOY_PANEL)
    ec("run", "--protocol", protocol)
    before = read(ec.run / "q/pa/pa-rough.json")["overall"]["kl"]["value"]
    edit(protocol, ", public = true", "")
    ec("freeze", protocol, "--amend", "As an earlier release had it")
    ec("fetch")
    ec("summarize")
    assert "from which its text can be read back" in ec("verify", "--strict", status=4).said
    ec("score")
    ec("summarize")
    assert "read back" not in ec("verify").said and not list(ec.run.rglob("*rows.*"))
    assert read(ec.run / "q/pa/pa-rough.json")["overall"]["kl"]["value"] == pytest.approx(before)


@pytest.mark.parametrize("name", ["cpu-demo", "glm53-k325-r2", "glm53-k4-r2"])
def test_the_texts_of_built_in_protocols_are_public_and_another_pin_is_not(name):
    protocol = load_bundle(find_protocol(name)).protocol
    assert all(has_public_text(protocol, panel) for panel in protocol.panels)
    pins = {"revision": "0" * 40, "archive": "other-1.tar.gz"}
    others = {key: one.model_copy(update=pins) for key, one in protocol.sources.items()}
    assert not has_public_text(protocol.model_copy(update={"sources": others}), "pa")
