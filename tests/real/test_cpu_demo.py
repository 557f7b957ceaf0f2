"""A smaller cpu-demo, from download to verified result, on the real model and engines."""

import shutil
from pathlib import Path

import numpy as np
import platformdirs
import pytest
from safetensors.numpy import load_file
from scipy.special import log_softmax
from support import Ec, needs_cpu_extra, read

pytestmark = [pytest.mark.lengthy, needs_cpu_extra]

SMALLER = """
extends = "cpu-demo"
without = ["block_l.stages.L3"]

[panels.pa]
documents = ["pep287", "policies", "nodes", "references"]
arms = ["Q8_0", "Q4_0", "HF-F16", "HF-F32"]

[panels.top20]
documents = ["pep287", "policies", "nodes", "references"]

[panels.pb]
lengths = [128]
scored_rows = 64

[panels.q2]
lengths = [96, 160]

[panels.decode]
lengths = [64]
scored_rows = 24

[block_t]
replicates = 2
max_tokens = 8

[block_l.stages]
L1 = { cap = 48, prompts = 1 }
L2 = { cap = 96, prompts = 1 }
"""
BROKEN = """
extends = "cpu-demo"
without = [
    "block_t", "block_l", "comparisons", "panels.top20", "panels.pb", "panels.q2", "panels.decode", "panels.pa.passes",
]
sources.unpermuted = { kind = "local", path = "unpermuted.gguf" }
arms.unpermuted = { engine = "llama-cpp-python", model = "unpermuted" }
arms.F16 = { engine = "llama-cpp-python", model = "gguf-f16" }
panels.pa = { arms = ["F16", "unpermuted"], documents = ["pep287", "nodes"] }
"""


def study(folder, protocol):
    (folder / "study").mkdir()
    (folder / "study" / "protocol.toml").write_text(protocol)
    return Ec(folder, cache=platformdirs.user_cache_path("enginecompare"))


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    ec = study(tmp_path_factory.mktemp("demo"), SMALLER)
    ec.result = ec("run", "--protocol", "study")
    yield ec
    shutil.rmtree(ec.data)


def overall(ec, arm, panel="pa"):
    return read(ec.run / "q" / panel / f"{panel}-{arm}.json")["overall"]


@pytest.mark.parametrize(
    ("arm", "kl", "top1"), [("HF-F16", 1.7e-5, 0.996), ("Q8_0", 0.00443, 0.95), ("Q4_0", 0.237, 0.742)]
)
def test_the_figures_are_of_the_size_measured_independently_on_other_text(demo, arm, kl, top1):
    found = overall(demo, arm)
    assert kl / 3 < found["kl"]["value"] < kl * 3
    assert found["top1"]["value"] == pytest.approx(top1, abs=0.08)


def test_the_teacher_as_an_arm_gives_exactly_zero_on_every_row(demo):
    rows = np.load(demo.run / "q/pa/pa-HF-F32.rows.npz")
    assert len(rows["kl"]) == 4 * 191 and not rows["kl"].any() and rows["top1"].all()


@pytest.mark.parametrize("arm", ["Q8_0", "Q4_0", "HF-F16"])
def test_per_row_kl_of_real_rows_agrees_with_scipy(demo, arm):
    teacher, engine = (
        log_softmax(load_file(demo.data / "rows/pa" / label / "w0000.safetensors")["logits"].astype(np.float64), axis=1)
        for label in ("teacher", arm)
    )
    ours = np.load(demo.run / f"q/pa/pa-{arm}.rows.npz")["kl"][:191]
    np.testing.assert_allclose(ours, (np.exp(teacher) * (teacher - engine)).sum(axis=1), rtol=0, atol=1e-10)


def test_the_other_panels_tell_the_same_story(demo):
    assert 0.5 < overall(demo, "Q4_0", "top20")["kl_e20"]["value"] / overall(demo, "Q4_0")["kl"]["value"] < 1
    assert 0.05 < read(demo.run / "q/pb/pb-Q4_0.json")["summary"]["gen"]["overall"]["kl"]["value"] < 0.7
    q2 = read(demo.run / "q/q2/q2-Q8_0-vs-Q4_0.json")["groups"]["overall"]
    assert q2["noise_floor_A"]["kl_ab"]["value"] == 0 < q2["between_engines"]["kl_ab"]["value"]
    assert read(demo.run / "q/decode/decode-Q8_0-vs-Q8_0-decode.json")["errors"] == []
    assert read(demo.run / "q/captures/decode/Q8_0-decode.json")["score_path"] == "decode"


def test_derived_checkpoints_are_recorded_with_their_bits_per_weight(demo):
    bits = [read(demo.run / f"sources/gguf-{name}.json")["facts"]["bits_per_weight"] for name in ("f16", "q8")]
    assert bits == pytest.approx([16, 8.5], abs=0.02)


@pytest.mark.parametrize(("arm", "engine"), [("Q8_0", "llama-cpp-python"), ("HF-F32", "transformers")])
def test_both_engines_are_served_and_measured(demo, arm, engine):
    assert read(demo.run / f"launches/{arm}-1.json")["observed"]["version"].startswith(engine)
    receipt = read(demo.run / f"t/{arm}-block-t.json")
    assert receipt["errors_total"] == 0 and "finished" in receipt
    assert [stage["gate"] for stage in read(demo.run / f"l/{arm}-block-l.json")["stages"]] == ["open", "open"]
    assert arm in demo.result.out


def test_the_run_verifies_and_fetches_offline(demo):
    demo("verify")
    demo("fetch", env={"HF_HUB_OFFLINE": "1", "PIP_INDEX_URL": "file:///nowhere"})


def test_a_gguf_with_unpermuted_attention_rows_shows_as_broken(tmp_path, monkeypatch):
    from huggingface_hub import snapshot_download

    from enginecompare.sources import gguf_conversion

    ec = study(tmp_path, BROKEN)
    ec("fetch", "--protocol", "study", "--only", "smollm2")
    pins = read(ec.run / "sources/smollm2.json")
    model = snapshot_download(
        pins["source"]["repo"], revision=pins["source"]["revision"], allow_patterns=list(pins["files"])
    )
    monkeypatch.setattr(gguf_conversion, "interleave_heads", lambda weight, heads: weight)
    gguf_conversion.convert_to_gguf(Path(model), tmp_path / "study" / "unpermuted.gguf", "F16")
    shown = ec("run", "--discard-rows").out.splitlines()
    assert overall(ec, "F16")["kl"]["value"] < 1e-5 and overall(ec, "unpermuted")["kl"]["value"] > 1
    assert any("unpermuted" in line and "BROKEN" in line for line in shown)
    assert not any(line.startswith("F16") and "BROKEN" in line for line in shown)
    (tmp_path / "study" / "unpermuted.gguf").unlink()
