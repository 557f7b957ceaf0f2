"""`ec explain` and `ec recipe` on real llama.cpp, with the tiny model."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import requests
from real_support import llama_server, study
from support import needs_program, read, toy_text
from tiny_model import as_mixture, rewritten

from enginecompare.base.hashing import sha256_file
from enginecompare.engines.llama_cpp.build import Build

pytestmark = needs_program("llama-quantize", "conda-forge's llama.cpp")


def first_cause(ec, arm, *flags):
    return ec("explain", arm, *flags, "--json").json["causes"][0]


def test_faults_in_files_and_flags_are_named(tiny):
    folder, tensor = tiny.folder, "blk.2.ffn_down.weight"
    rewritten(folder / "Q8_0.gguf", folder / "rope.gguf", {"llama.rope.freq_base": 10.0, "general.name": "other"})
    rewritten(folder / "Q4_0.gguf", folder / "broken.gguf", tensors={tensor: np.flipud})
    rewritten(folder / "F16.gguf", folder / "nan.gguf", tensors={tensor: lambda old: old * np.nan})
    arms = {"good": "llama-server:Q8_0.gguf --rope-scaling none", "Q4_0": "Q4_0.gguf"}
    arms |= {name: f"{name}.gguf" for name in ("rope", "broken", "nan")}
    arms["both"] = "llama-server:Q8_0.gguf --rope-scaling linear -b 512 --rope-scale 8"
    before = sha256_file(folder / "broken.gguf")
    study(tiny, arms, "--blocks", "q", "--margin", "kl=0.0005", windows=12, status=1)

    rope = first_cause(tiny, "rope", "--baseline", "good")
    assert rope["names"] == ["llama.rope.freq_base"] and rope["low"] > 0.8
    of_two = tiny("explain", "broken", "--baseline", "good", "--json").json["causes"]
    assert {one["kind"]: one["names"] for one in of_two} == {"tensor": [tensor], "rounding": []}
    assert first_cause(tiny, "nan", "--baseline", "F16")["names"] == [tensor]
    assert sorted(first_cause(tiny, "both", "--baseline", "good")["names"]) == ["rope-scale", "rope-scaling"]
    causes = tiny("explain", "Q4_0", "--baseline", "F16", "--json").json["causes"]
    assert "rounding" in [one["kind"] for one in causes] and list(tiny.run.glob("site/plots/shares-Q4_0*"))
    assert sha256_file(folder / "broken.gguf") == before and not (tiny.data / "search").exists()
    tiny("verify", tiny.run)

    # The command for a bug report is one that ec takes.
    tiny(*shlex.split(rope["reproduce"].partition(" && ")[0])[1:])
    assert "llama.rope.freq_base=float:10" in (folder / "repro/protocol.toml").read_text()


def build_copy(folder, *, is_bad):
    """Of this machine's llama.cpp. A bad one looks for the rope's base under another name, and takes the default."""
    build = Build(Path(shutil.which("llama-server")).resolve())
    if not (build.library and (build.library.parent.parent / "conda-meta").is_dir()):
        pytest.skip("needs conda-forge's llama.cpp, which can be moved")
    shutil.copytree(build.library.parent, folder / "lib", copy_function=os.symlink)
    (folder / "bin").mkdir()
    shutil.copy(build.program, folder / "bin")
    library = build.library.read_bytes()
    for path in folder.glob("lib/libllama.so*"):
        path.unlink()
        path.write_bytes(library.replace(b"%s.rope.freq_base\0", b"%s.rope.freq_BASE\0") if is_bad else library)


def test_the_first_bad_build_is_named(tiny):
    rewritten(tiny.folder / "F16.gguf", tiny.folder / "rope.gguf", {"llama.rope.freq_base": 10.0})
    for number in range(1, 6):
        build_copy(tiny.folder / f"night{number}", is_bad=number >= 3)
    arms = {"old": "llama-server@night1:rope.gguf", "new": "llama-server@night5:rope.gguf"}
    study(tiny, arms, "--blocks", "q", "--teacher", "old", model="rope.gguf", windows=12)
    cause = first_cause(tiny, "new", *(f"--build=night{number}" for number in (2, 3, 4)))
    assert cause["names"] == ["night3"] and cause["share"] > 0.9


def test_a_fault_behind_a_url_is_fitted(tiny):
    with llama_server(tiny.folder / "F16.gguf", "--rope-scale", 4) as url:
        tiny("init", "study", "--model", "F16.gguf", "--arm", f"theirs={url}", "--blocks", "q", "--take", 12)
        protocol = tiny.folder / "study/protocol.toml"
        kept = [line for line in protocol.read_text().splitlines() if "conditions =" not in line]
        protocol.write_text("\n".join(kept).replace("max_tokens = 64", "max_tokens = 24"))
        tiny("run", "--protocol", "study")
    cause = first_cause(tiny, "theirs")
    assert cause["text"].startswith("a linear rope scale of about 4,") and cause["share"] > 0.9


def test_a_recipe_for_a_mixture_of_experts(tiny):
    as_mixture(tiny.folder / "F16.gguf", tiny.folder / "moe.gguf")
    tiny.env["EC_CACHE_DIR"] = str(tiny.folder / "cache")
    recipe = "recipe", "--model", "moe.gguf", "--text", "text.txt", "--imatrix", "auto", "--no-speed", "--json"
    made = tiny(*recipe, "--max-size", "800kB", "--out", "best.gguf", "--windows", 16).json["recipe"]
    best = tiny.folder / "best.gguf"
    assert best.stat().st_size <= 800_000 and str(tiny.folder).encode() not in best.read_bytes()
    costs = read(tiny.run / "search/costs.json")
    assert "ffn_down_exps" in {group["kind"] for group in costs["groups"]}

    digest = sha256_file(best.rename(tiny.folder / "first.gguf"))
    subprocess.run(made["command"], shell=True, cwd=tiny.folder, check=True, capture_output=True)
    assert sha256_file(best) == digest
    with llama_server(best) as url:
        assert requests.post(f"{url}/completion", json={"prompt": "the", "n_predict": 2}, timeout=60).ok

    # No window that was searched on, or that made the imatrix, is scored.
    [workshop] = (tiny.folder / "cache/recipes").iterdir()
    seen, scored = (read(run / "prompts/pa.meta.json")["windows"] for run in (workshop / "run", tiny.run))
    assert len(scored) == 16 and not {one["tokens_sha256"] for one in seen} & {one["tokens_sha256"] for one in scored}

    trials = read(workshop / "run/search/trials.json")["variants"]
    again = tiny(*recipe, "--margin", "kl=0.01", "--out", "small.gguf", "--windows", 16, "--run", "second").json
    assert again["recipe"]["arm"] and len(read(workshop / "run/search/trials.json")["variants"]) <= len(trials) + 2

    # A margin that leads to the same mixes is still not the one that the study has frozen.
    (tiny.folder / "small.gguf").unlink()
    other = tiny(*recipe, "--margin", "kl=0.0100001", "--out", "small.gguf", "--run", "second", status=2)
    assert "holds another recipe" in other.err


def test_an_arm_takes_the_flags_of_llama_quantize_and_is_not_scored_on_its_calibration(tiny):
    (tiny.folder / "all.txt").write_text(toy_text(1, 40_000))
    tiny.env["EC_CACHE_DIR"] = str(tiny.folder / "cache")
    (tiny.folder / "other.txt").write_bytes(toy_text(2, 2000).replace("\n", "\r\n").encode("utf-8-sig"))
    study(tiny, {"plain": "Q4_0", "own": "Q4_0 --imatrix other.txt --tensor-type ffn_down=q8_0"}, "--blocks", "q")
    made = [gguf.GGUFReader(path) for path in Path(tiny.folder, "cache/gguf").glob("*/model.gguf")]
    [own] = [one for one in made if "quantize.imatrix.file" in one.fields]
    assert {one.tensor_type.name for one in own.tensors if "ffn_down" in one.name} == {"Q8_0"}
    shutil.rmtree(tiny.run)
    shutil.rmtree(tiny.folder / "study")
    refused = study(tiny, {"own": "Q4_0 --imatrix all.txt"}, "--blocks", "q", status=2)
    assert "all of its text went into making an arm" in refused.err
