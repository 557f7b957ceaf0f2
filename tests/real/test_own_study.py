"""What a new user does first, on real models."""

import shutil
from pathlib import Path

import platformdirs
import pytest
from support import Ec, edit, needs_cpu_extra, read, records_in

pytestmark = needs_cpu_extra


@pytest.fixture
def ec(tmp_path):
    """With four modules of Python's own library as the user's text."""
    runner = Ec(tmp_path, cache=platformdirs.user_cache_path("enginecompare"))
    (tmp_path / "my texts").mkdir()
    for name in ("shutil", "textwrap", "difflib", "heapq"):
        shutil.copy(Path(shutil.__file__).with_name(f"{name}.py"), tmp_path / "my texts")
    return runner


def gate(ec, baseline, candidate, status):
    checks = ec("gate", "--baseline", baseline, "--candidate", candidate, "--json", status=status).json["checks"]
    return {check["measure"]: check["status"] for check in checks}


@pytest.mark.lengthy
def test_the_gate_passes_f16_against_f32_and_fails_q4_against_q8(ec):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    asked = "--margin", "kl=0.05", "--blocks", "q"
    ec("init", "study", "--model", model, "--arm", "Q8_0,Q4_0,F16", "--text", "my texts", "--windows", 8, *asked)
    assert "Take Q8_0, the smallest file" in ec("run", "--protocol", "study").said
    teacher = records_in(ec.run).protocol.panels["pa"].teacher  # llama.cpp's if it is on PATH, or else transformers'
    assert gate(ec, teacher, "F16", 0) == {"pa.kl": "pass"}
    assert gate(ec, "Q8_0", "Q4_0", 1) == {"pa.kl": "regression"}


def test_a_second_architecture_without_a_chat_template_runs_block_q_in_two_dtypes(ec):
    ec(
        "init",
        "study",
        "--model",
        "distilbert/distilgpt2",
        "--arm",
        "float32",
        "--arm",
        "bfloat16",
        "--text",
        "my texts",
    )
    edit(ec.folder / "study/protocol.toml", "lengths = [256]", "lengths = [48]")  # bfloat16 is slow on most CPUs
    edit(ec.folder / "study/protocol.toml", "windows = 256", "windows = 8")
    ec("run", "--protocol", "study")
    scores = read(ec.run / "q/pa/pa-bfloat16.json")
    assert 0 < scores["overall"]["kl"]["value"] < 0.3
    assert {source["dtype"] for source in scores["sources"].values()} == {"BF16"}
