"""Hosted APIs as their documentation describes them, each played by a scripted server."""

import json
import ssl
import subprocess
import time
from types import SimpleNamespace

import pytest
from scripted_server import Call, ScriptedServer, rate_limited, steady
from serving_support import measure, one_group
from support import needs_program, prepared, read

from enginecompare.base.errors import MachineError
from enginecompare.base.urls import parse_server_url
from enginecompare.blocks.long_output.findings import server_findings
from enginecompare.blocks.long_output.records import StagesReceipt
from enginecompare.client import probe
from enginecompare.client.reply import Reply
from enginecompare.drafts.arm_forms import parse_arms
from enginecompare.engines.http import retry_after_s

PROBED = one_group(1)[:-1]
KEY = "0123456789abcdefkey"


def refused(grid, url, *flags, status=2):
    return " ".join(grid("block-t", "--base-url", url, "--label", "A", *PROBED, *flags, status=status).err.split())


def api_at(base, query="", lists=True):
    """A server whose API is below `base` and nowhere else."""

    class Moved(Call):
        def parse_request(self):
            is_sound = super().parse_request()
            path, _, self.query = self.path.partition("?")
            route = path.removeprefix(base)
            is_known = path.startswith(base) and self.query == query and route in ("/models", "/chat/completions")
            self.path = f"/v1{route}" if is_known else "/elsewhere"
            return is_sound

    server = ScriptedServer()
    server.RequestHandlerClass, server.pages = Moved, server.pages if lists else {}
    return server


@pytest.mark.parametrize(
    ("typed", "base", "lists"),
    [
        ("/api/paas/v4", "/api/paas/v4", True),
        ("/v1beta/openai/#scripted", "/v1beta/openai", False),
        ("/chat/completions#scripted", "", False),
        ("/inference#scripted", "/inference", False),
        ("/east", "/east/v1", True),
        ("/east/chat/completions", "/east/v1", True),
        ("/api/v2#scripted", "/api/v2/v1", False),
    ],
)
@pytest.mark.thorough
def test_a_base_url_is_taken_as_typed(grid, typed, base, lists):
    with api_at(base, lists=lists) as server:
        assert measure(grid, server.url + typed, *one_group(1)).receipt["model"] == "scripted"


@pytest.mark.parametrize(
    "url", ["h:1/v1", "https://h/a/v1/chat/completions?b=c#d/e:f", "h:1/chat/completions", "h:1#m"]
)
def test_an_arm_keeps_all_that_its_url_means(url):
    assert parse_server_url(parse_arms([url])[0].value) == parse_server_url(url)


def test_azure_gets_its_query_and_header_and_no_key_enters_the_run(grid, tmp_path):
    query, base = "api-version=2024-10-21&subscription-key=swordfish12345", "/openai/deployments/mine"
    (tmp_path / "key").write_text(KEY)
    with api_at(base, query, lists=False) as server:
        measure(grid, f"{server.url}{base}?{query}", *PROBED, "--api-key-file", tmp_path / "key")
    assert {(call.headers["api-key"], call.body["model"]) for call in server.calls} == {(KEY, "mine")}
    stored = b"".join(path.read_bytes() for path in grid.run.rglob("*") if path.is_file())
    assert b"swordfish" not in stored and KEY.encode() not in stored


def test_the_model_is_never_guessed(grid):
    with ScriptedServer() as server:
        server.pages["/v1/models"] = [{"id": name} for name in ("first", "org/wanted", "third")]
        assert "first, org/wanted, third" in refused(grid, server.url) and not server.calls
        assert "named twice" in refused(grid, f"{server.url}#first", "--model", "third")
        server.in_every_event = {"model": "wanted-0613"}
        measure(grid, f"{server.url}/v1#org/wanted", *PROBED)
    assert {call.body["model"] for call in server.calls} == {"org/wanted"}
    assert "wanted-0613" in grid("summarize").out
    assert "org/wanted (answers as wanted-0613)" in (grid.run / "SUMMARY.md").read_text()


def test_the_probe_leaves_out_what_is_refused_and_says_so(grid):
    def script(call):
        body = call.body
        if "max_tokens" in body:
            call.answer(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
        elif body["max_completion_tokens"] < 20:
            call.answer(400, "max_completion_tokens is below its minimum")
        elif "top_p" in body and "temperature" in body:
            call.answer(400, "temperature and top_p cannot both be specified")
        elif "min_p" in body:
            call.answer(422, "extra inputs are not permitted")
        else:
            body["max_tokens"] = body["max_completion_tokens"]
            steady()(call)

    with ScriptedServer(script) as server:
        measured = measure(grid, server.url, *PROBED, "--max-tokens", 20)
    assert set(measured.receipt["probe"]["dialect"]["rejected_fields"]) == {"top_p", "min_p"}
    assert "top_p: the field is refused" in measured.findings["t-probe:A"]["text"] and "min_p" in measured.result.err


def test_the_probe_reports_the_last_error(grid):
    with ScriptedServer(lambda call: call.answer(400, "no seed" if "seed" in call.body else "no credit")) as server:
        assert "no credit" in refused(grid, server.url)


@pytest.mark.parametrize(
    ("answer", "status", "words"),
    [
        ((308, "", {"Location": "/moved/v1/chat/completions"}), 2, "/moved/v1/chat/completions (HTTP 308)"),
        ((429, {"error": {"code": "insufficient_quota"}}), 3, "quota is used up"),
        ((429, "", {"Retry-After": "86400"}), 3, "asks for a wait"),
    ],
)
def test_a_redirect_or_a_lasting_limit_is_explained_at_the_probe(grid, answer, status, words):
    with ScriptedServer(lambda call: call.answer(*answer)) as server:
        assert words in refused(grid, server.url, status=status) and len(server.calls) == 1


LONG = """
[block_l]
arms = ["fine"]
contents.prose = { tasks = ["short"] }
stages.one = { cap = 8, replicates = 2, workers = 2 }
"""


@pytest.mark.thorough
def test_the_probe_and_long_replies_wait_out_a_rate_limit(ec):
    prepared(ec, LONG)
    with ScriptedServer(rate_limited(steady(), 3, 1)) as server:
        result = ec("block-l", "--base-url", server.url, "--label", "A")
    receipt = StagesReceipt.parse(read(ec.run / "l/A-block-l.json"), "the receipt")
    assert "rate limit" in result.err and not receipt.probe.error and not receipt.abandoned and receipt.is_complete
    assert {(request.error, request.attempt) for request in receipt.requests} == {(None, 1)}
    assert "l-rate-limit:A" in [finding.id for finding in server_findings("A", receipt)]


def test_waits_grow_and_end_for_a_group_that_cannot_fit(monkeypatch):
    waits, limit = [], probe.RateLimit("A")
    monkeypatch.setattr(probe, "time", SimpleNamespace(sleep=waits.append, monotonic=time.monotonic))

    def group():
        return [Reply(http_status=200)] * 8 + [Reply(http_status=429, retry_after_s=4, t_end=time.monotonic())] * 2

    assert limit.wait_out(group()) and limit.wait_out([Reply(http_status=200)]) is None
    for _ in range(3):
        limit.wait_out(group())
    with pytest.raises(MachineError, match="at most 8 of a group of 10"):
        limit.wait_out(group())
    assert list(map(round, waits)) == [4, 4, 8, 16]


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after": "7", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:30 GMT", "date": "Wed, 21 Oct 2015 07:28:00 GMT"}, 30),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:30 GMT"}, 0),
        ({"retry-after": "nan"}, None),
        ({}, None),
    ],
)
def test_retry_after_is_seconds_or_a_date(headers, seconds):
    assert retry_after_s(headers) == seconds


@pytest.mark.parametrize(
    ("pages", "sent", "is_known"),
    [
        ({"/props": {"total_slots": 1}}, {"top_k": 0, "min_p": 0, "repeat_penalty": 1}, True),
        ({"/v1/models": {"data": [{"id": "m", "max_model_len": 999}]}}, {"top_k": -1, "repetition_penalty": 1}, True),
        ({}, {"top_k": 0, "repeat_penalty": 1, "repetition_penalty": 1}, False),
    ],
)
@pytest.mark.thorough
def test_arms_sample_alike_or_a_caveat_says_that_it_is_unknown(grid, pages, sent, is_known):
    with ScriptedServer() as server:
        server.pages |= pages
        measure(grid, server.url, *PROBED)
    assert server.calls[-1].body.items() >= sent.items()
    assert ("t-samplers:A" not in json.dumps(grid("summarize", "--json").json)) == is_known


@needs_program("openssl", "openssl")
def test_a_private_certificate_works_on_loopback(grid, tmp_path):
    request = (
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1 -keyout - -out -"
    )
    (both := tmp_path / "both.pem").write_bytes(subprocess.run(request.split(), check=True, capture_output=True).stdout)
    server, context = ScriptedServer(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(both)
    server.socket, url = context.wrap_socket(server.socket, server_side=True), server.url.replace("http", "https")
    with server:
        assert "name its file in REQUESTS_CA_BUNDLE" in refused(grid, url, status=3)
        grid.env["REQUESTS_CA_BUNDLE"] = str(both)
        assert measure(grid, url, *PROBED).requests[0]["completion_tokens"] == 8
