"""`ec explain` on the toy engine, and the rule by which a suspect becomes a cause."""

import json

import numpy as np
import pytest
from support import TOY_PANEL, edit, read, toy_study

from enginecompare.runs.manifest import write_manifest
from enginecompare.search.causes import share_of
from enginecompare.search.explaining import divided

SEARCH = "search/rough-against-fine.json"


@pytest.fixture
def measured(ec):
    protocol = toy_study(ec, TOY_PANEL)
    edit(protocol, "noise = 0.4", "noise = 0.4, first_s = 0.001")
    edit(protocol, "lengths = [48]", 'lengths = [48]\ncut = "random"\nwindows = 12')
    with protocol.open("a") as file:
        file.write('[[comparisons]]\nbaseline = "fine"\ncandidate = "rough"\nmeasures = ["pa.kl"]\n')
    ran = ec("run", "--protocol", protocol)
    assert "ec explain rough --run" in ran.err
    return ec


def test_a_setting_is_named_among_harmless_ones_and_the_run_verifies(measured):
    said = measured("explain", "ROUGH", "--json").json
    [cause] = said["causes"]
    assert (cause["kind"], cause["names"], cause["share"]) == ("setting", ["noise"], pytest.approx(1, abs=0.02))
    search = read(measured.run / SEARCH)
    assert search["fresh"] and not set(search["fresh"]) & set(search["searched"])
    assert "noise" in (measured.run / "site/causes.html").read_text()
    again = measured("explain", "rough")
    assert "Trial" not in again.err and "ec init repro" in again.out
    assert measured("verify", measured.run).out.splitlines()[-1].startswith("OK")

    # A stored conclusion has to follow from the stored trials.
    for trial in (one for one in search["trials"] if one["variant"] == search["suspects"][0]["worse"]):
        trial["sums"] = [value / 100 for value in trial["sums"]]
    (measured.run / SEARCH).write_text(json.dumps(search))
    assert "changed after being measured" in measured("summarize", status=2).err
    write_manifest(measured.run)
    measured("verify", measured.run, status=1)
    measured("summarize")
    [explained] = read(measured.run / "search/summary.json")["explanations"]
    assert explained["causes"] == [] and "did not hold on fresh text" in explained["found"]


@pytest.mark.thorough
def test_an_arm_that_is_not_worse_has_no_cause_and_a_search_goes_on_after_its_time(measured):
    said = measured("explain", "fine", "--baseline", "rough", "--json").json
    assert (said["causes"], said["trials"]) == ([], 0) and "is not worse" in said["found"]
    assert "Unknown arm" in measured("explain", "ruff", status=2).err
    assert "has not measured" in measured("explain", "fine", "--baseline", "fine", status=2).err
    cut = measured("explain", "rough", "--time-limit", "0s", "--json", status=4).json
    assert cut["causes"] == [] and "has not ended" in cut["found"]
    assert measured("explain", "rough", "--json").json["causes"]
    measured("run", "--redo", "all")
    assert not (measured.run / "site/causes.html").exists()
    measured("verify", measured.run)


def test_the_search_takes_the_worst_windows_and_leaves_the_others():
    lengths = {f"w{number}": 256 for number in range(32)}
    searched, fresh = divided(lengths, {"w7": 3.0, "w2": 2.0, "w0": 1.0})
    assert searched == ["w7", "w2"] and fresh == ["w0", "w1", "w3", "w4", "w5", "w6", "w8", "w9"]


def test_the_interval_of_a_share_holds_its_level_and_noise_is_no_cause():
    generator, covered, accused = np.random.default_rng(0), [], []
    for _ in range(1000):
        size = generator.lognormal(0, 0.5, 8)
        gains, rest = (mean * size * generator.lognormal(-0.045, 0.3, 8) for mean in (0.6, 0.4))
        share = share_of(gains, gains + rest)
        covered.append(share.low <= 0.6 <= share.high)
        accused.append(share_of(size * generator.normal(size=8), size) is not None)
    assert np.mean(covered) > 0.92 and np.mean(accused) < 0.035
