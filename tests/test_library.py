"""The public Python interface, its examples, and the pages that are written from the code."""

import math
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
from scipy.special import log_softmax
from support import ROOT, TOY_PANEL, edit, read, records_in, toy_study

import enginecompare
from enginecompare import InputError, score_logits

EXAMPLES = ROOT / "docs" / "examples"


def test_each_public_name_exists_and_is_documented():
    page = (ROOT / "docs/library.md").read_text()
    for name in enginecompare.__all__:
        assert getattr(enginecompare, name) and f"`{name}" in page, name


def test_scoring_arrays_agrees_with_scipy():
    rng = np.random.default_rng(0)
    teacher, engine, tokens = (
        rng.normal(size=(700, 1000)),
        rng.normal(size=(700, 1003)).astype(np.float32),
        rng.integers(0, 1000, 700),
    )
    scores = score_logits(teacher, engine, next_tokens=tokens, vocab=1000)
    p, q = log_softmax(teacher, axis=1), log_softmax(engine[:, :1000].astype(np.float64), axis=1)
    np.testing.assert_allclose(scores.kl, (np.exp(p) * (p - q)).sum(axis=1), atol=1e-12)
    np.testing.assert_allclose(scores.nll, -q[np.arange(700), tokens], atol=1e-12)
    assert score_logits([0, 0], [0, math.log(3)]).kl == pytest.approx([0.143841], abs=1e-6)


@pytest.mark.parametrize(
    ("engine", "options", "message"),
    [
        ([0, 1, 2], {}, "For padding, give `vocab`"),
        ([0, math.nan], {}, "row 0: it holds NaN"),
        ([0, 1], {"next_tokens": [2]}, "token id 2"),
    ],
)
def test_bad_arrays_are_refused(engine, options, message):
    with pytest.raises(InputError, match=message):
        score_logits([0, 1], engine, **options)


def test_the_example_that_scores_two_arrays(capsys):
    runpy.run_path(EXAMPLES / "score_logits.py")
    assert 0 < float(re.match(r"mean KL (\S+)", capsys.readouterr().out)[1]) < 1e-4


@pytest.mark.slow
def test_the_example_that_adds_an_engine_from_another_package(ec):
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-build-isolation",
        "--no-index",
        "--target",
        "plugin",
    ]
    subprocess.run([*install, EXAMPLES / "bigram-engine"], cwd=ec.folder, check=True, capture_output=True)
    protocol = toy_study(ec, TOY_PANEL)
    edit(protocol, 'engine = "toy"', 'engine = "bigram"')
    edit(protocol, "noise = 0.4", "smoothing = 0.002")
    ec("run", "--protocol", protocol, env={"PYTHONPATH": str(ec.folder / "plugin")})
    fine, rough = (read(ec.run / f"q/pa/pa-{arm}.json")["overall"]["kl"]["value"] for arm in ("fine", "rough"))
    assert fine == 0 < rough and enginecompare.verify_run(ec.run).ok
    assert ec("status", "--json").json["complete"]  # also where the engine is not installed


def test_a_run_loads_as_flat_records():
    run = enginecompare.load_run(str(ROOT / "results/2026-12-25-cpu-demo"))
    decided = next(one for one in run.decisions if one.measure == "pa.kl")
    assert decided.low < decided.estimate < decided.high and decided.candidate in run.answer
    assert decided.estimate in [one.value for one in run.figures if one.row == decided.candidate]
    own = [one for one in run.windows if (one.panel, one.arm) == ("pa", decided.candidate)]
    stored = read(ROOT / f"results/2026-12-25-cpu-demo/q/pa/pa-{decided.candidate}.json")["overall"]["kl"]["value"]
    assert np.average([one.kl for one in own], weights=[one.tokens for one in own]) == pytest.approx(stored)
    with pytest.raises(InputError, match="There is no run"):
        enginecompare.load_run(ROOT / "docs")


@pytest.mark.parametrize(("narrow", "left"), [("Q4_0", {"Q8_0", "Q5_K_M", "Q4_K_M", "Q3_K_M"}), ("F16", set())])
def test_what_a_narrow_build_made_of_a_quantised_arm_or_teacher_is_not_loaded(monkeypatch, narrow, left):
    records = records_in(ROOT / "results/2027-01-01-card")
    facts = records.engine_facts(narrow)[0] | {"unused_cpu_features": ["AVX2"]}
    monkeypatch.setattr(records, "build_facts", lambda arm: [facts] * (arm == narrow))
    monkeypatch.setattr(records, "has_fetched_build", lambda arm: True)
    monkeypatch.setattr(records.sources[records.protocol.arms[narrow].model].facts, "bits_per_weight", 4.5)
    monkeypatch.setattr("enginecompare.workflow.loading.records_of", lambda run: records)
    assert {one.arm for one in enginecompare.load_run(records.run.folder).windows} == left


def test_the_shell_can_complete_a_command(ec):
    asked = {"_EC_COMPLETE": "complete_bash", "COMP_WORDS": "ec block", "COMP_CWORD": "1"}
    assert ec(env=asked).out.split() == ["block-t", "block-l"]
