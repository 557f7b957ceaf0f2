"""Servers that all make tokens at one pace, and deliver them in different ways."""

import random

import pytest
from scripted_server import ScriptedServer
from serving_support import made_receipt, measure, one_group, with_grid
from support import Ec, runnable

from enginecompare.blocks.long_output.analysis import analyse_reply
from enginecompare.blocks.long_output.records import ReplyText
from enginecompare.blocks.throughput.request_checks import server_findings
from enginecompare.client.reply import Reply
from enginecompare.client.request import Request
from enginecompare.client.targets import Target
from enginecompare.prompts.tokenizer import Tokenizer
from enginecompare.protocol.bundle import builtin_names
from enginecompare.protocol.stages import AnalysisSizes
from enginecompare.workflow.opening import RunChoice, planned_run

pytestmark = pytest.mark.thorough

# Slow enough that a busy machine cannot blur it.
GAP_S = 0.05
PACE = pytest.approx(1 / GAP_S, rel=0.2)
WORDS = "the of a cat river mountain understanding , . walked quietly over seven bridges".split()  # noqa: SIM905


def streams(tokens=32, hidden=0, bundle=1, first_s=0.1, running=False, held=0, delta=None, **usage):
    """`held` tokens wait in a buffer, and then come one to a chunk."""

    def script(call):
        for start in range(hidden, tokens, bundle):
            made = min(tokens, start + bundle)
            call.at(first_s + GAP_S * (max(made, held) - 1))
            choice = {"delta": delta or {"content": " oak" * (made - start)}}
            call.event({"choices": [choice]} | ({"usage": {"completion_tokens": made}} if running else {}))
        call.finish_reply("length", **{"prompt_tokens": 170, "completion_tokens": tokens} | usage)

    return script


def closes_halfway(call):
    for made in range(1, 5):
        call.event({"choices": [{"delta": {"content": "a"}}], "usage": {"completion_tokens": made}})


PARTS = [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}, {"type": "text", "text": "oak"}]
SERVERS = {
    "honest": streams(),
    "long prefill": streams(tokens=8, first_s=4),
    "hides and says so": streams(hidden=24, completion_tokens_details={"reasoning_tokens": 24}),
    "hides in the total": streams(hidden=24, completion_tokens=8, total_tokens=202),
    "hides and counts along": streams(hidden=24, running=True),
    "hides in silence": streams(hidden=24),
    "bundles a short reply": streams(bundle=20),
    "bundles and counts along": streams(bundle=20, running=True),
    "bundles a long reply": streams(tokens=80, bundle=10),
    "holds the start back": streams(held=16),
    "holds all back": streams(held=32),
    "sends parts": streams(delta={"content": PARTS}),
    "calls a tool": streams(delta={"tool_calls": [{"index": 0, "function": {"arguments": "oak"}}]}),
    "closes halfway": closes_halfway,
}


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    ec, scripts = with_grid(Ec(tmp_path_factory.mktemp("rates"))), list(SERVERS.values())
    with ScriptedServer(lambda call: scripts[call.body["seed"] % 1000](call)) as server:
        requests = measure(ec, server.url, *one_group(len(scripts)), "--max-tokens", 80, status=1).requests
    findings = {finding["id"]: finding for finding in ec("summarize", "--json").json["findings"]}
    return dict(zip(SERVERS, requests, strict=True)), findings


ABSENT = {"hides in silence": "unseen", "bundles a short reply": "bundled", "holds all back": "at-once"}


@pytest.mark.parametrize("name", [name for name in SERVERS if name != "closes halfway"])
def test_a_rate_is_right_or_absent_with_its_reason(measured, name):
    request = measured[0][name]
    if name in ABSENT:
        assert request["no_rate"] == ABSENT[name] and not request.keys() & {"decode_tok_s", "time_per_token_s"}
    else:
        assert request["decode_tok_s"] == PACE and 1 / request["time_per_token_s"] == PACE


def test_hidden_reasoning_leaves_no_first_token_or_prefill(measured):
    for name, request in measured[0].items():
        assert ("ttft_s" not in request) == name.startswith("hides"), name
        assert "time_to_answer_s" in request
        assert "prefill_tok_s" not in request or not name.startswith(("hides", "bundles", "holds"))


def test_the_summary_says_why(measured):
    findings = measured[1]
    assert findings["t-no-rate:A"]["figures"] == {"requests": 3} and "buffers" in findings["t-no-rate:A"]["text"]
    assert findings["t-hidden-tokens:A"]["figures"] == {"requests": 4}


def test_running_usage_is_no_sign_of_completion(measured):
    assert measured[0]["closes halfway"]["error"].startswith("stream closed")


def test_parts_and_tool_calls_are_output(measured):
    parts, call = measured[0]["sends parts"], measured[0]["calls a tool"]
    assert (parts["reasoning_chars"], parts["content_chars"], parts["chunks"]) == (64, 96, 32)
    assert (call["error"], call["tool_call_chars"]) == (None, 96)


def delivered(chunks, tokens, reason="length", **more):
    """The record of chunks that arrive at given times."""
    reply = Reply()
    for when, text in chunks:
        reply.take(b'{"choices": [{"delta": {"content": "%s"}}]}' % text.encode(), when)
    times = {"t_send": 0, "t_first": chunks[0][0], "t_last": chunks[-1][0], "t_end": chunks[-1][0]}
    counts = {"chunks": len(chunks), "content_chars": 1, "reasoning_chars": 0, "usage": {"completion_tokens": tokens}}
    request = Request(finish_reason=reason, error=None, **times, **counts, **more)
    reply.note_delivery(request, Tokenizer())
    request.derive()
    return request


def test_random_bundles_and_buffers_give_the_true_rate_or_none():
    draw, errors = random.Random(1), []
    for _ in range(300):
        words = [f" {draw.choice(WORDS)}" for _ in range(draw.choice([32, 128, 512]))]
        bundle, held, first_s = draw.choice([1, 1, 3, 8, 20]), draw.choice([0, 0, 10, 30]), draw.choice([0.05, 30])
        chunks = [
            (first_s + max(held, min(len(words), at + bundle)) / 100 + at * 1e-6, "".join(words[at : at + bundle]))
            for at in range(0, len(words), bundle)
        ]
        request = delivered(chunks, len(words))
        assert (request.decode_tok_s is None) == bool(request.no_rate)
        assert request.decode_tok_s or bundle > 1 or held
        errors += [abs(request.decode_tok_s / 100 - 1)] if request.decode_tok_s else []
    assert len(errors) > 200 and max(errors) < 0.1 and sum(errors) / len(errors) < 0.01


def test_a_pause_does_not_make_a_burst_a_rate():
    assert delivered([(1 + n / 1e4 + 0.03 * (n > 3), " oak") for n in range(32)], 32).no_rate == "at-once"


def test_the_token_that_ends_a_reply_is_not_in_its_span():
    assert delivered([(1 + n / 100, " oak") for n in range(5)], 6, "stop").decode_tok_s == pytest.approx(100)


def test_the_studys_formula_has_the_true_rate_beside_it():
    request = delivered([(n / 10, " oak" * 10) for n in range(1, 9)], 80, by_study_formula=True)
    assert (request.decode_tok_s, request.corrected_decode_tok_s) == pytest.approx((79 / 0.7, 100))
    receipt = made_receipt(streams=[request.as_json()])
    (finding,) = server_findings("A", receipt)
    assert finding.id == "t-study-formula:A" and finding.figures["corrected"] == pytest.approx(100)


@pytest.mark.parametrize("name", builtin_names())
def test_only_repeats_of_the_study_keep_its_formula(name, tmp_path):
    run = planned_run(
        RunChoice(tmp_path / "run", runnable(tmp_path, name), {"cache_dir": tmp_path, "data_dir": tmp_path})
    )
    assert Target(label="A").sampling(run).as_in_study == name.startswith("glm53")


def test_an_old_record_keeps_its_rate_and_gets_a_caveat():
    receipt = made_receipt(streams=[{"chunks": 2}])
    assert receipt.requests[0].decode_tok_s == pytest.approx(10)
    assert [finding.id for finding in server_findings("A", receipt)] == ["t-doubtful-rate:A"]
    assert not list(server_findings("A", made_receipt()))


@pytest.mark.parametrize(("timed", "rates"), [(200, {100.0}), (0, {None})])
def test_rates_by_position_allow_for_bursts_and_hidden_tokens(timed, rates):
    times = [(token // 25 + 1) / 4 for token in range(200)]
    text = ReplyText(" oak" * 200, "", times, [4] * 200, "c" * 200, timed)
    analysis = analyse_reply(text, "length", 900, Tokenizer(), AnalysisSizes(rate_bucket=64))
    assert {bucket.tok_s for bucket in analysis.position_rates.buckets} == rates


@pytest.mark.parametrize("expected", [8192, None])
@pytest.mark.parametrize(("seen", "is_cut"), [(2050, True), (7400, False)])
def test_a_cut_prompt_points_to_the_context_size(expected, seen, is_cut):
    receipt = made_receipt(
        streams=[{"prompt_tokens": seen, "expected_prompt_tokens": expected}], batch={"length": 8192}
    )
    assert ["context size" in finding.text for finding in server_findings("A", receipt)] == [True] * is_cut
