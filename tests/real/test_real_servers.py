"""A small Block T of SmolLM2 on three real servers. The model comes from the user's cache, or is fetched into it."""

from statistics import median

import pytest
from support import Ec, needs_cpu_extra, needs_program, read

from enginecompare.runs.settings import load_settings

pytestmark = needs_cpu_extra
needs_llama_server = needs_program("llama-server", "conda-forge's llama.cpp")

PROTOCOL = """
format = 1
title = "Three servers"
extends = "cpu-demo"
without = ["panels", "block_l", "comparisons", "block_t.drift", "block_t.skips", "block_t.contents.code"]
arms.server = { engine = "llama-server", model = "gguf-q8" }

[block_t]
arms = ["Q8_0", "HF-F32", "server"]
replicates = 1
max_tokens = 64
cache_probe.arms = ["server"]
"""
ONE_CELL = "--lengths", 128, "--levels", 1, "--max-tokens", 12, "--no-warmup", "--no-cached"


@pytest.fixture(scope="module")
def ec(tmp_path_factory):
    runner = Ec(tmp_path_factory.mktemp("servers"), cache=load_settings({}).cache_dir)
    (runner.folder / "study").mkdir()
    (runner.folder / "study/protocol.toml").write_text(PROTOCOL)
    runner("fetch", "--protocol", runner.folder / "study")
    runner("build-prompts")
    yield runner
    runner.stop_servers()


def measured(ec, arm, *flags):
    findings = ec("block-t", arm, "--json", *flags).json["findings"]
    receipt = read(ec.run / f"t/{arm}-block-t.json")
    requests = [r for batch in receipt["batches"] if batch["kind"] == "measured" for g in batch["groups"] for r in g]
    assert all(r["prompt_tokens"] == r["expected_prompt_tokens"] and r["decode_tok_s"] > 0 for r in requests)
    return receipt, requests, {finding["id"].partition(":")[0] for finding in findings}


def test_llama_cpp_python_has_its_tokens_counted_for_it(ec):
    receipt, requests, findings = measured(ec, "Q8_0", *ONE_CELL)
    assert [lack.partition(":")[0] for lack in receipt["probe"]["lacks"]] == ["usage"] and "t-token-counts" in findings
    assert all(request["completion_tokens"] == pytest.approx(12, abs=2) for request in requests)


def test_transformers_samples_in_our_dialect(ec):
    receipt, requests, _ = measured(ec, "HF-F32", *ONE_CELL)
    # Nothing lacking: one seed gave one reply twice, and another seed another.
    assert receipt["probe"]["lacks"] == [] and receipt["probe"]["dialect"]["needs_do_sample"]
    assert {(request["completion_tokens"], request["token_source"]) for request in requests} == {(12, "usage")}


@needs_llama_server
def test_llama_server_agrees_with_its_own_timings(ec):
    receipt, requests, findings = measured(ec, "server", "--levels", 1, "--lengths", 384, "--replicates", 2)
    timings = [request["server_timings"] for request in requests]
    # Its decode clock starts at the first token, as ours does, but it divides all the tokens by that time.
    decode = [
        r["decode_tok_s"] / (1000 * (t["predicted_n"] - 1) / t["predicted_ms"])
        for r, t in zip(requests, timings, strict=True)
    ]
    # Its prompt clock leaves out HTTP, template and tokenizer, which weigh too much beside a shorter prompt.
    first = [1000 * r["ttft_s"] / t["prompt_ms"] for r, t in zip(requests, timings, strict=True)]
    print("ours over its own: decode", decode, "first token", first)
    assert (median(decode), median(first)) == pytest.approx((1, 1), rel=0.03)
    assert receipt["probe"]["lacks"] == [] and not findings & {"t-cache", "t-cached-cell", "t-output-limit"}


@needs_llama_server
def test_llama_servers_cache_is_found_by_the_probe(ec):
    for entry in ec("block-t", "server", "--cache-probe", "--json").json["lengths"]:
        cold, warm = (send["cached_tokens"] for send in entry["sends"])
        assert cold < 12 and warm >= entry["length"] - 1
