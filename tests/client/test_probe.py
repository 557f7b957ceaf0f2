"""The dialect probe and the prefix-cache probe."""

import json
import random

import pytest
from scripted_server import WORDS, ScriptedServer, steady
from serving_support import measure, one_group
from support import read

from enginecompare.client.conversation import Conversation
from enginecompare.client.probe import RateLimit, probe_server
from enginecompare.engines.adapter import Dialect, Endpoint
from enginecompare.prompts.tokenizer import Tokenizer
from enginecompare.protocol.tasks import Sampling


def server_with(
    *, refuses=(), names_it=True, limit="max_tokens", seed=lambda body: body.get("seed"), usage=True, thinks="well"
):
    def script(call):
        body = call.body
        if refused := [name for name in refuses if name in body]:
            call.answer(422, {"detail": f"unexpected {refused[0]}, use {limit}" if names_it else "bad request"})
            return
        thinking = body.get("chat_template_kwargs", {}).get("enable_thinking") and thinks != "never"
        words, tokens = random.Random(seed(body)), body.get(limit, 100)
        for _ in range(tokens):
            call.delta(**{"reasoning" if thinking else "content": words.choice(WORDS)})
        counts = {"prompt_tokens": 20 + (thinks == "well" and not thinking), "completion_tokens": tokens}
        call.finish_reply("length", **counts if usage else {})

    return script


NEW_LIMIT = {"limit_field": "max_completion_tokens"}
SERVERS = [
    ({}, {}, []),
    ({"usage": False}, {}, ["usage"]),
    ({"refuses": ["stream_options"], "usage": False}, {"rejected_fields": ("stream_options",)}, ["usage"]),
    ({"refuses": ["seed"], "names_it": False}, {"rejected_fields": ("seed",)}, ["seed"]),
    ({"refuses": ["chat_template_kwargs"]}, {"rejected_fields": ("chat_template_kwargs",)}, ["thinking switch"]),
    ({"refuses": ["max_tokens"], "limit": "max_completion_tokens"}, NEW_LIMIT, []),
    ({"limit": "max_completion_tokens"}, NEW_LIMIT, []),
    ({"limit": "none"}, {}, ["output limit"]),
    ({"seed": lambda body: None}, {}, ["seed"]),
    ({"seed": lambda body: 0}, {}, ["sampling"]),
    ({"seed": lambda body: body["seed"] * (body["temperature"] > 1)}, {}, []),
    ({"seed": lambda body: body["seed"] * ("generation_config" in body)}, {"needs_do_sample": True}, []),
    ({"thinks": "never"}, {}, ["thinking switch"]),
    ({"thinks": "whatever it is told"}, {}, ["thinking switch"]),
]


@pytest.mark.parametrize(("habits", "dialect", "lacks"), SERVERS)
def test_the_probe_finds_the_dialect_and_what_is_lacking(habits, dialect, lacks):
    with ScriptedServer(server_with(**habits)) as server:
        start = Conversation(Endpoint(url=server.url), "m", Dialect(), Sampling(thinking=True), {}, Tokenizer())
        conversation, probe = probe_server(start, RateLimit("A"))
    assert conversation.dialect == Dialect(**dialect) and conversation.sampling == start.sampling
    assert [lack.partition(":")[0] for lack in probe.lacks] == lacks


def test_the_grid_is_sent_in_the_dialect_found(grid):
    with ScriptedServer(server_with(refuses=["seed"], limit="max_completion_tokens")) as server:
        measured = measure(grid, server.url, *one_group(2)[:-1])
    assert {request["completion_tokens"] for request in measured.requests} == {8}
    assert "lacks seed" in measured.findings["t-probe:A"]["text"]


@pytest.mark.parametrize("takes_ids", [True, False])
def test_the_cache_probe_starts_each_length_cold(grid, takes_ids):
    seen, hits = set(), [0]

    def script(call):
        prompt = call.body["prompt"]
        if isinstance(prompt, list) and not takes_ids:
            call.answer(400, "text only")
            return
        opening = json.dumps(prompt[:14])
        cached = 16 * (opening in seen)
        seen.add(opening)
        hits[0] += cached
        call.event({"choices": [{"text": "a"}]})
        call.finish_reply(prompt_tokens=len(prompt), completion_tokens=1, prompt_cache_hit_tokens=cached)

    with ScriptedServer(script) as server:
        server.pages["/metrics"] = lambda: f'vllm:prefix_cache_hits_total{{engine="0"}} {hits[0]}\n'
        result = grid("block-t", "--base-url", server.url, "--label", "A", "--cache-probe", "--no-probe")
    lengths = read(grid.run / "t/A-cache-probe.json")["lengths"]
    for entry, length in zip(lengths, (32, 128), strict=True):
        assert [send["cached_tokens"] for send in entry["sends"]] == [0, 16]
        assert [send["counters"]["vllm:prefix_cache_hits_total"] for send in entry["sends"]] == [0, 16]
        assert entry["sent_as"] == "text" or entry["sends"][0]["prompt_tokens"] == length
        assert (entry["sent_as"] == "ids") == takes_ids
    assert "vllm:prefix_cache_hits_total +16" in result.out


def test_draft_counters_are_summed_over_labels_and_read_around_each_batch(grid):
    with ScriptedServer(steady()) as server:
        steps = {"drafts": 10, "draft_tokens": 30, "accepted_tokens": 15}
        server.pages["/metrics"] = lambda: "".join(
            f"# TYPE vllm:spec_decode_num_{name} counter\n"
            f'vllm:spec_decode_num_{name}_total{{engine="{engine}",model="a b"}} {1e6 + step * len(server.calls):e}\n'
            f"vllm:spec_decode_num_{name}_created 1.7e9\n"
            for name, step in steps.items()
            for engine in range(2)
        )
        measured = measure(grid, server.url, *one_group(4))
    counters = measured.receipt["batches"][0]["telemetry"]["counters"]
    assert counters == {f"vllm:spec_decode_num_{name}_total": 8 * step for name, step in steps.items()}
    assert measured.result.json["throughput"]["runs"]["A"]["draft"] == {"accepted_per_step": 1.5, "accepted_share": 0.5}
