"""GGUF files and real builds of llama.cpp and Ollama, which conda-forge's packages bring into the user's cache."""

import re
import shutil
import subprocess
from pathlib import Path

import bench_card
import numpy as np
import pytest
from real_support import GRANITE, SMOL, ec_among, ggufs_and_text, mean_kl, smol_snapshot
from requests import post
from support import edit, needs_cpu_extra, needs_program, read

from enginecompare.base.chat_templates import render_chat
from enginecompare.libllama.finding import find_library
from enginecompare.prompts.tokenizer import GgufTokenizer, ModelTokenizer

pytestmark = needs_program("llama-quantize", "conda-forge's llama.cpp")

FEW_ROWS = "--text", "text.txt", "--windows", 4, "--window-tokens", 64


@pytest.fixture(scope="module")
def snapshot():
    return smol_snapshot()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with ggufs_and_text(tmp_path_factory.mktemp("ggufs"), "text.txt") as folder:
        yield folder


@pytest.fixture
def ec(tmp_path, files):
    with ec_among(files, tmp_path) as runner:
        yield runner


@pytest.fixture
def bare(ec):
    """With no torch, no bindings, no compiler and no engine."""
    (hidden := ec.folder / "hidden").mkdir()
    for name in ("torch", "transformers", "llama_cpp"):
        (hidden / f"{name}.py").write_text("raise ImportError")
    ec.env |= {"PATH": str(hidden), "PYTHONPATH": str(hidden)}
    ec.starts_afresh = True
    return ec


def test_files_alone_give_a_card_and_one_command_adds_to_it(bare):
    bare("init", "card", "--model", "F16.gguf", "--arm", "quants/*.gguf", *FEW_ROWS)
    said = bare("run", "--protocol", "card", "--all").said
    assert "Mean KL from F16 goes from" in said and "None is picked" in said
    assert read(bare.run / "q/captures/pa/Q8_0.json")["engine"]["settings"]["ubatch"] == 16
    assert 0 < mean_kl(bare, "Q8_0") < 0.01 < 0.1 < mean_kl(bare, "Q4_0") < 0.5

    assert re.findall(r"Capturing (\w+) .* done", bare("add-arm", "Q5_0").err) == ["Q5_0"]
    assert "| Q5_0.gguf | 105 MB | 6.14 |" in (bare.run / "CARD.md").read_text()
    bare("verify", "--deep")


def test_the_card_shows_what_a_4_bit_cache_costs(bare):
    arms = "base=llama-server:quants/Q8_0.gguf", "q4=llama-server:quants/Q8_0.gguf --cache-type-k q4_0 --flash-attn on"
    bare("init", "kv", "--model", "F16.gguf", *(f"--arm={arm}" for arm in arms), *FEW_ROWS)
    said = bare("run", "--protocol", "kv", "--discard-rows", "--all").said
    assert "q4 is base with cache-type-k = q4_0" in said and "nats: worse, where the margin is" in said
    settings = read(bare.run / "q/captures/pa/q4.json")["engine"]["settings"]
    assert (settings["cache_type_k"], settings["cache_type_v"], settings["flash_attention"]) == ("q4_0", "f16", True)


def test_its_figures_are_those_of_llama_perplexity(files, tmp_path):
    job = bench_card.Job(files / "F16.gguf", [files / "quants/Q4_0.gguf"], files / "text.txt", 2, 512)
    [theirs], [ours] = bench_card.by_llama_perplexity(job, tmp_path), bench_card.by_ec("card", job, tmp_path)
    assert ours.agree_with(theirs), (ours, theirs)


@needs_cpu_extra
@pytest.mark.lengthy
def test_two_versions_are_two_arms_and_each_is_exact_in_f32(ec):
    exact = "F32 --cache-type-k f32 --cache-type-v f32 --flash-attn off"
    arms = (f"--arm=v{version}=llama-server@{version}:{exact}" for version in (7880, 9222))
    ec("init", "study", "--model", SMOL, *arms, "--teacher", "float32", "--blocks", "q", *FEW_ROWS)
    ec("run", "--protocol", "study", "--discard-rows")
    engines = [read(ec.run / f"q/captures/pa/v{version}.json")["engine"] for version in (7880, 9222)]
    assert [engine["version"] for engine in engines] == ["llama-server 7880", "llama-server 9222"]
    assert engines[0]["libraries"] != engines[1]["libraries"]
    print("KL from transformers:", kls := [mean_kl(ec, "v7880"), mean_kl(ec, "v9222")])
    assert max(kls) < 1e-9


def test_a_split_gguf_is_the_checkpoint_that_it_was(ec):
    split = ["llama-gguf-split", "--split-max-tensors", "100", "--no-tensor-first-split", "quants/Q4_0.gguf", "part"]
    subprocess.run(split, cwd=ec.folder, capture_output=True, check=True)
    arms = "--arm", "part-*.gguf"
    ec("init", "study", "--model", "quants/Q4_0.gguf", *arms, *FEW_ROWS[:2], "--windows", 1, "--window-tokens", 40)
    ec("run", "--protocol", "study")
    whole, parts = (read(ec.run / f"sources/{key}.json") for key in ("model", "file-part"))
    assert len(parts["files"]) == 4 and parts["facts"]["bits_per_weight"] == whole["facts"]["bits_per_weight"]
    assert mean_kl(ec, "part") == 0


def test_a_ggufs_tokenizer_and_template_are_the_models(files, snapshot):
    program = Path(shutil.which("llama-server"))
    ours, original = (
        GgufTokenizer("m", files / "F16.gguf", find_library(program), program),
        ModelTokenizer("m", snapshot),
    )
    text = (files / "text.txt").read_text()[:60_000] + " Grüße, 世界 🌲 <|im_end|> 12345\r\n\t x"
    assert np.array_equal(ours.encode(text).ids, original.encode(text).ids)
    assert np.array_equal(ours.encode(text).ends, original.encode(text).ends)
    assert (ours.size, ours.opening, ours.chat_frame(None)) == (49_152, original.opening, original.chat_frame(None))


def test_ollama_runs_blocks_t_and_l_on_the_models_own_prompt(bare, snapshot):
    bare("init", "study", "--model", "F16.gguf", "--arm", "served=ollama@0.24.0:quants/Q8_0.gguf", "--blocks", "t,l")
    protocol = bare.folder / "study/protocol.toml"
    edit(protocol, "rounds = {", "rounds = {cap = 4, ")
    edit(protocol, "cap = 192, prompts = 24", "cap = 96, prompts = 2")
    bare("run", "--protocol", "study")
    receipt = read(bare.run / "t/served-block-t.json")
    requests = [request for batch in receipt["batches"] for group in batch["groups"] for request in group]
    assert all(request["prompt_tokens"] == request["expected_prompt_tokens"] for request in requests)
    assert (receipt["ollama"]["samplers"], receipt["ollama"]["has_model_template"]) == ({}, True)
    launch = read(bare.run / "launches/served-1.json")
    assert (launch["observed"]["version"], launch["differences"]) == ("Ollama 0.24.0", [])
    assert bare("status", "--json").json["complete"]

    bare("serve", "served")
    url, original = f"http://127.0.0.1:{bare.env['EC_PORT']}/api/chat", read(snapshot / "tokenizer_config.json")
    for roles in ("user", "system user", "system user assistant user assistant user"):
        messages = [{"role": role, "content": f"Text {number}."} for number, role in enumerate(roles.split())]
        body = {"model": "model", "messages": messages, "stream": False, "_debug_render_only": True}
        rendered = post(url, json=body, timeout=60).json()["_debug_info"]["rendered_template"]
        assert rendered == render_chat(original["chat_template"], SMOL, messages, {})


@needs_cpu_extra
@pytest.mark.lengthy
def test_another_architecture_is_converted_by_llama_cpps_converter(ec):
    arms = "--arm", "exact=llama-server@9222:F32 -ctk f32 -ctv f32 -fa off", "--arm", "llama-server@9222:Q8_0"
    amount = *FEW_ROWS[:2], "--windows", 2, "--window-tokens", 48
    ec("init", "study", "--model", GRANITE, *arms, "--teacher", "float32", "--blocks", "q", *amount)
    ec("run", "--protocol", "study", "--discard-rows")
    print("Granite's KL:", kls := [mean_kl(ec, "exact"), mean_kl(ec, "Q8_0-9222")])
    assert kls[0] < 1e-9 < kls[1] < 0.02
