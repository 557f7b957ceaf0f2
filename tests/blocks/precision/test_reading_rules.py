"""Verdicts on the mean of launches, and on one bucket of context, against plain numpy and scipy."""

import numpy as np
import pytest
from scipy import stats
from support import Ec, read, toy_study

pytestmark = pytest.mark.thorough

PANELS = """
[arms.again]
relaunch_of = "fine"
settings.seed = 7

[panels.pb]
kind = "reference"
teacher = "exact"
arms = ["fine", "rough", "again"]
passes.fine = 2
mean_of = "launches"
buckets = ["2-8K"]
documents = ["texts"]
windows = 10
lengths = [48, 2100]
scored_rows = 16
reference_top_k = 32

[panels.q2]
kind = "pair"
arms = ["fine", "rough", "again"]
mean_of = "launches"
documents = ["texts"]
lengths = [48]

[[comparisons]]
baseline = "fine"
candidate = "rough"
measures = ["pb.kl", "pb.kl-in-2-8K", "q2.nll"]
unit = "window"
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    ec = Ec(tmp_path_factory.mktemp("rules"))
    protocol = toy_study(ec, PANELS)
    for path in protocol.parent.glob("texts/*"):
        path.write_text(path.read_text() * 8)
    ec("run", "--protocol", protocol)
    return ec.run


def verdict(run, measure):
    return next(one["figures"] for one in read(run / "findings.json")["verdicts"] if one["measure"] == measure)


def rows(run, name):
    return np.load(run / f"q/{name[:2]}/{name}.rows.npz")


@pytest.mark.parametrize("measure", ["pb.kl", "pb.kl-in-2-8K"])
def test_the_baseline_is_the_mean_of_first_passes_and_a_bucket_takes_its_own_rows(run, measure):
    fine, again, rough = (rows(run, f"pb-{label}") for label in ("fine", "again", "rough"))
    chosen = fine["row"] > (2048 if measure.endswith("K") else 0)
    gaps = (rough["kl"] - (fine["kl"] + again["kl"]) / 2)[chosen]
    found = verdict(run, measure)
    assert (found["estimate"], found["n"]) == (pytest.approx(gaps.mean(), rel=1e-12), len(gaps) / 16)
    assert found["noise_floor"] == pytest.approx(abs((fine["kl"] - again["kl"])[chosen].mean()))
    assert len(gaps) == (80 if measure.endswith("K") else 160)


def test_a_pair_panel_takes_the_mean_of_launches_and_students_interval(run):
    pair, launches = rows(run, "q2-fine-vs-rough"), rows(run, "q2-fine-vs-again")
    gaps = (pair["b_nll"] - (launches["a_nll"] + launches["b_nll"]) / 2).reshape(5, -1).mean(axis=1)
    found = verdict(run, "q2.nll")
    assert [found["low"], found["high"]] == pytest.approx(stats.ttest_1samp(gaps, 0).confidence_interval())
