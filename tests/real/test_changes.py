"""A pass is earned: faults in a real GGUF, and settings of a real llama-server that do or do not act."""

import re

from generated_support import gate_checks, statuses
from real_support import study
from support import needs_program, read
from tiny_model import harmless_copies, planted_faults

pytestmark = needs_program("llama-quantize", "conda-forge's llama.cpp")
SERVED = "llama-server:Q8_0.gguf"


def test_diff_names_each_fault_and_passes_what_is_harmless(tiny):
    for file, words in planted_faults(tiny.folder / "Q8_0.gguf", tiny.folder / "faults").items():
        assert words in tiny("diff", "F16.gguf", file, status=1).out, file
    for file in (*harmless_copies(tiny.folder / "Q8_0.gguf", tiny.folder / "sound"), "Q4_0.gguf"):
        assert [one["kind"] for one in tiny("diff", "F16.gguf", file, "--json").json["changes"]] == ["types"]
        assert "Not compared: their weights" in tiny("diff", "model", file).out
    assert "the end token" in tiny("diff", "model", "faults/end.gguf", status=1).out
    assert "no.gguf" in tiny("diff", "F16.gguf", "no.gguf", status=2).err


def test_on_a_ladder_no_faulty_file_passes_or_is_taken(tiny):
    faults = planted_faults(tiny.folder / "Q8_0.gguf", tiny.folder / "faults")
    sound = harmless_copies(tiny.folder / "Q8_0.gguf", tiny.folder / "sound")
    study(tiny, {}, "--arm", "faults/*.gguf", "--arm", "sound/*.gguf", "--margin", "kl=0.005")
    failed = {arm for (arm, _), status in statuses(gate_checks(tiny, status=1)).items() if status != "pass"}
    assert failed == {file.stem for file in faults}
    assert set(read(tiny.run / "answer.json")["favoured"]) < {file.stem for file in sound}
    summary = (tiny.run / "SUMMARY.md").read_text().replace("\\", "")
    for file, words in faults.items():
        assert any(file.stem in line and words in line for line in summary.splitlines()), file
    tiny("verify", "--deep", "--strict")


def test_a_setting_that_does_not_act_is_not_checked(tiny):
    idle = {"offloaded": "-ngl 99 --device none", "warm": "--temp 0.3"}
    study(tiny, {"base": SERVED} | {name: f"{SERVED} {flags}" for name, flags in idle.items()})
    checks = gate_checks(tiny, status=None)
    assert "no GPU was used" in checks["offloaded", "path.prefill"]["reason"]
    assert "sets its own value" in checks["warm", "path.sampling"]["reason"]
    assert {checks[arm, "pa.kl"]["verdict"] for arm in idle} == {"not checked"}


def test_a_cache_type_is_judged_on_long_windows_unasked(tiny):
    arms = f"--arm=base={SERVED} -c 1024 -fa on", f"--arm=q4={SERVED} -c 1024 -fa on --cache-type-k q4_0"
    tiny("init", "study", "--model", "F16.gguf", "--text", "text.txt", "--windows", 8, *arms)
    tiny("run", "--protocol", "study")
    checks = gate_checks(tiny, status=None)
    assert checks["q4", "long.kl"]["figures"]["estimate"] > 0 and not any("path" in name for _, name in checks)
    assert "cache-type-k: q4_0" in read(tiny.run / "answer.json")["measured"]["Changes"]


def test_with_short_windows_it_is_not_checked(tiny):
    study(tiny, {"base": f"{SERVED} -fa on", "q4": f"{SERVED} -fa on --cache-type-k q4_0"})
    assert "--window-tokens 4096" in gate_checks(tiny, status=None)["q4", "path.long"]["reason"]


def test_a_draft_model_is_judged_on_text_and_only_if_it_drafts(tiny):
    draft = f"{SERVED} --model-draft Q8_0.gguf --spec-type draft-simple --spec-draft-p-min"
    arms = {"base": SERVED, "idle": f"{draft} 0.999 --spec-draft-n-min 3", "drafts": f"{draft} 0"}
    study(tiny, arms, "--take", 16)
    checks = gate_checks(tiny, status=None)
    assert "model-draft: a file for the default" in read(tiny.run / "answer.json")["measured"]["Changes"]
    assert len(set(re.findall(r"\{path:.*?\}", (tiny.folder / "study/protocol.toml").read_text()))) == 1
    assert "no draft was proposed" in checks["idle", "path.drafting"]["reason"]
    assert checks["idle", "gen.regret"]["status"] == "inconclusive"
    assert ("drafts", "path.drafting") not in checks and checks["drafts", "gen.regret"]["verdict"] != "not checked"
