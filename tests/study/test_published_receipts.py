"""The study's own receipts, and raw replies of real servers."""

import json

import pytest
from scripted_server import ScriptedServer
from serving_support import measure, one_group
from support import SHARED, needs_shared, read

from enginecompare.prompts.nonces import Nonces

pytestmark = needs_shared
SAMPLE = SHARED / "published/block-t-sample.json"
SERVERS = ["llama-cpp-python", "llama-server", "transformers-serve", "vllm"]


def test_the_sample_summarises_to_its_published_figures(ec):
    found = ec("summarize", SAMPLE, "--json").json
    rows = {table["id"]: [cell["text"] for cell in table["rows"][0][3:]] for table in found["tables"]}
    names = {"decode": "decode", "aggregate": "aggregate", "ttft": "TTFT s", "prefill": "prefill tok/s"}
    for (metric, name), ratio in zip(names.items(), rows["t-ratio-V1-r1-vs-C1-r1"], strict=True):
        published = read(SAMPLE)["published_summary"][name]
        assert [*rows[f"t-{metric}"], ratio.split()[0]] == [published[key] for key in ("V1-r1", "C1-r1", "ratio")]
    assert found["disagreements"] == []
    ids = {finding["id"] for finding in found["findings"]}
    assert ids == {"t-telemetry:V1-r1", "t-telemetry:C1-r1", "t-pairing:V1-r1-vs-C1-r1", "t-no-drift:V1-r1-vs-C1-r1"}


def test_a_stored_figure_that_does_not_follow_is_reported_and_not_used(ec):
    receipt = read(SAMPLE)["runs"]["V1-r1"]
    receipt["batches"][0]["summary"]["decode_tok_s_per_stream_median"] = 999.0
    (ec.folder / "receipt.json").write_text(json.dumps(receipt))
    result = ec("summarize", "receipt.json", status=1)
    assert "stored as 999.0" in result.err and "120.7 (104.2-122.0)" in result.out


def test_nonces_are_the_studys():
    nonces = Nonces("{nonce}", read(SHARED / "published/sources.json")["nonce_groups"])
    assert nonces.nonce("V1-r1:1793064953235561649", 739000000) == "205178160450"
    assert nonces.nonce("V1-r1:1793064953235561649", "cached-cell") == "151195187125"
    assert nonces.reference == "000000000000"


def replay(grid, name):
    with ScriptedServer(lambda call: call.raw((SHARED / f"samples/{name}-stream.sse").read_bytes())) as server:
        return measure(grid, server.url, *one_group(1), label=name).requests[0]


def test_the_streams_of_four_real_servers_are_read(grid):
    requests = [replay(grid, name) for name in SERVERS]
    assert [request["finish_reason"] for request in requests] == ["stop", "length", "stop", "stop"]
    assert [request["token_source"] for request in requests] == ["tokenizer:tokenizer", "usage", "usage", "usage"]
    assert [request["completion_tokens"] for request in requests[1:]] == [12, 8, 8]
    assert [request["chunks"] for request in requests] == [7, 12, 7, 7]
    assert [request["cached_tokens"] for request in requests] == [None, 0, None, 0]
    assert requests[1]["server_timings"]["predicted_ms"] == pytest.approx(211.103)
    assert [request.get("system_fingerprint") for request in requests] == [
        None,
        "b1-3c585b3",
        None,
        "vllm-0.32.0-be436428",
    ]


def test_their_refusals_keep_the_reason(grid):
    def refusal(name):
        return (SHARED / f"samples/{name}-overflow.json").read_text().strip()

    with ScriptedServer(lambda call: call.answer(400, refusal(SERVERS[call.body["seed"] % 1000]))) as server:
        measured = measure(grid, server.url, *one_group(len(SERVERS)), status=1)
    assert {request["error"] for request in measured.requests} == {"HTTP 400: the context is too short"}
    assert list(map(measured.words_of, measured.requests)) == list(map(refusal, SERVERS))
