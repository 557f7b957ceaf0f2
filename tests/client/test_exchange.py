"""Ways to misread a stream, each through `ec block-t`. Every stream of one group follows a script of its own."""

import json
import time

import pytest
from scripted_server import ScriptedServer
from serving_support import measure, one_group, with_grid
from support import Ec

# Steps are far enough apart that a busy machine cannot blur them.
STEP_S = 0.4
USAGE = {"prompt_tokens": 200, "completion_tokens": 9}
SCRIPTS = []


def scripted(script):
    SCRIPTS.append(script)
    return script


def at_step(call, step, **delta):
    call.at(step * STEP_S)
    call.delta(**delta)


def around(steps):
    return pytest.approx(steps * STEP_S, abs=STEP_S / 2)


@scripted
def spellings(call):
    call.raw(b'data:{"choices":\r')
    call.at(0.05)
    call.raw(b'\ndata: [{"delta":{"content":"fig"}}]}\r\n\r\n')
    call.raw(b'data: {"choices":[{"delta":{},"finish_reason":"stop"}]}\r\r')


@scripted
def comments(call):
    call.raw(b": busy\n\n")
    call.raw(b":\n\n")
    at_step(call, 1, content="Oak")
    call.finish_reply(**USAGE)


@scripted
def bytewise(call):
    for byte in 'data: {"choices":[{"delta":{"content":"ß→"}}]}\n\n'.encode():
        call.raw(bytes([byte]))
        time.sleep(0.002)
    call.finish_reply()


@scripted
def role_first(call):
    call.delta(role="assistant", content="")
    at_step(call, 1, content="Oak")
    at_step(call, 2, content="")
    call.finish_reply(**USAGE)


@scripted
def thinks(call):
    at_step(call, 1, reasoning="hmm", reasoning_content="hmm")
    at_step(call, 2, reasoning="so")
    at_step(call, 3, content="Oak")
    call.finish_reply(**USAGE)


@scripted
def only_thinks(call):
    at_step(call, 1, reasoning_content="hmm")
    call.finish_reply("length", **USAGE)


@scripted
def thinks_in_content(call):
    for step, text in enumerate(["hmm</th", "ink>\n", "Oak"]):
        at_step(call, step, content=text)
    call.finish_reply(**USAGE)


@scripted
def several_tokens_a_chunk(call):
    for step, text in enumerate(["a", "b c d e", "f g h i"]):
        at_step(call, 1 + step, content=text)
    call.finish_reply(**USAGE)


@scripted
def no_usage(call):
    for _ in range(5):
        call.delta(content="123")
    call.finish_reply()


@scripted
def error_event(call):
    call.delta(content="a")
    call.delta(content="b")
    call.event({"error": {"message": "worker lost"}})
    call.raw(b"data: [DONE]\n\n")


@scripted
def error_object(call):
    call.delta(content="a")
    call.event({"object": "error", "message": "worker lost"})
    call.raw(b"data: [DONE]\n\n")


@scripted
def aborted(call):
    call.delta(content="a")
    call.finish_reply("abort", **USAGE)


@scripted
def closes_early(call):
    call.delta(content="a")


@scripted
def drops_the_connection(call):
    call.delta(content="a")
    call.streaming, call.close_connection = False, True


@scripted
def ends_by_closing(call):
    call.close_connection = True
    call.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
    for step, finish in ((1, None), (2, "stop")):
        call.at(step * STEP_S)
        choice = {"delta": {"content": "a"}, "finish_reason": finish}
        call.wfile.write(b"data: %s\n\n" % json.dumps({"choices": [choice]}).encode())


@scripted
def bad_json(call):
    call.raw(b"data: {oak\n\n")


@scripted
def refused(call):
    call.answer(500, {"detail": "out of memory"})


@scripted
def stalls(call):
    call.delta(content="a")
    call.at(60)


@scripted
def only_keeps_alive(call):
    for step in range(150):
        call.at(step * STEP_S)
        call.raw(b": busy\n\n")


@scripted
def slow_but_alive(call):
    for step in range(8):
        at_step(call, step, content="a")
    call.finish_reply(**USAGE)


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    ec = with_grid(Ec(tmp_path_factory.mktemp("streams")))
    with ScriptedServer(lambda call: SCRIPTS[call.body["seed"] % 1000](call)) as server:
        return measure(ec, server.url, *one_group(len(SCRIPTS)), "--idle-timeout", 2, "--max-tokens", 300, status=1)


@pytest.fixture
def record(measured):
    return dict(zip(SCRIPTS, measured.requests, strict=True))


def test_every_spelling_of_an_event_parses_alike(record):
    assert [record[spellings][key] for key in ("error", "chunks", "content_chars")] == [None, 1, 3]


def test_a_body_need_not_be_chunked(record):
    assert [record[ends_by_closing][key] for key in ("error", "ttft_s", "latency_s")] == [None, around(1), around(2)]


def test_comments_mean_nothing(record):
    assert record[comments]["error"] is None and record[comments]["ttft_s"] == around(1)


def test_read_boundaries_do_not_change_text(record):
    assert record[bytewise]["content_chars"] == 2
    assert record[bytewise]["completion_tokens"] == len("ß→".encode())  # the toy tokenizer has a token for each byte


def test_the_first_token_is_the_first_text(record):
    request = record[role_first]
    assert request["ttft_s"] == around(1) and request["chunk_gap_max_s"] is None and "decode_tok_s" not in request


def test_thinking_is_output_and_counts_once(record):
    request = record[thinks]
    assert (request["ttft_s"], request["time_to_answer_s"]) == (around(1), around(3))
    assert (request["reasoning_chars"], request["content_chars"]) == (5, 3)
    assert record[only_thinks]["ttft_s"] == around(1) and "time_to_answer_s" not in record[only_thinks]


def test_reasoning_sent_as_content_is_not_the_answer(record, measured):
    assert record[thinks_in_content]["time_to_answer_s"] == around(2) and "t-think-tags:A" in measured.findings


def test_a_chunk_is_not_a_token(record):
    request = record[several_tokens_a_chunk]
    seconds = request["t_last"] - request["t_first"]
    assert (request["chunks"], request["completion_tokens"], seconds) == (3, 9, around(2))
    assert (request["decode_tok_s"], request["time_per_token_s"]) == pytest.approx((8 / seconds, seconds / 8))
    assert request["chunk_gap_median_s"] == around(1)


def test_without_usage_a_named_tokenizer_counts(record):
    assert (record[no_usage]["completion_tokens"], record[no_usage]["token_source"]) == (15, "tokenizer:tokenizer")


FAILURES = {
    error_event: "stream error",
    error_object: "stream error",
    aborted: "abort",
    closes_early: "stream closed",
    drops_the_connection: "closed before the end",
    bad_json: "JSONDecodeError",
    refused: "HTTP 500: out of memory",
    stalls: "timeout",
    only_keeps_alive: "timeout",
}


@pytest.mark.parametrize("script", FAILURES)
def test_a_failure_is_recorded_with_its_reason(record, script):
    assert FAILURES[script] in record[script]["error"]


@pytest.mark.parametrize("script", [error_event, error_object])
def test_the_servers_own_words_are_in_the_data_folder(record, measured, script):
    assert "worker lost" in measured.words_of(record[script]) and "worker lost" not in json.dumps(measured.receipt)


def test_failures_add_nothing_and_are_counted_beside_the_figures(measured):
    cell = measured.result.json["throughput"]["runs"]["A"]["cells"][0]
    assert (cell["errors"], cell["ttft_s"]["n"]) == (len(FAILURES), len(SCRIPTS) - len(FAILURES))
    assert cell["aggregate"] is None
    assert f"{len(FAILURES)} of {len(SCRIPTS)} failed" in json.dumps(measured.result.json["tables"][0])


def test_a_stalled_request_cannot_hold_the_run(record):
    for script in (stalls, only_keeps_alive):
        assert 2 <= record[script]["t_end"] - record[script]["t_send"] < 5
    assert record[slow_but_alive]["error"] is None and record[slow_but_alive]["latency_s"] > 2


def test_the_receipt_holds_no_reply_text(measured):
    assert "Oak" not in json.dumps(measured.receipt)
