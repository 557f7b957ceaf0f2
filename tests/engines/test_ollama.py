"""What Ollama does without saying so. The real program runs in the slow tier."""

import json

import pytest
from gguf_support import write_gguf
from scripted_server import ScriptedServer
from support import TOY_BLOCK_L, edit, needs_shared, read, recorded_exchange, toy_study

from enginecompare.client.exchange import CHAT_ROUTE, Exchange
from enginecompare.engines.adapter import Endpoint
from enginecompare.engines.ollama.server import template_of


@needs_shared
def test_a_real_stream_that_ollama_broke_off_is_a_loop_and_no_failure():
    _, stream = recorded_exchange("ollama-repeat-limit-stream")
    with ScriptedServer(lambda call: call.raw(stream.encode())) as server:
        reply = Exchange(Endpoint(url=server.url), CHAT_ROUTE, {}, 30).send()
    assert (reply.finish_reason, reply.error) == ("repeat_limit", None)


def looping(call):
    if call.body.get("_debug_render_only"):
        call.answer(200, {"_debug_info": {"rendered_template": f"User: {call.message}"}})
        return
    for word in [" ash", " elm", *[" oak"] * 31]:
        call.delta(content=word)
    call.raw(b"")


@pytest.mark.parametrize("is_ollama", [True, False])
def test_a_running_ollama_has_its_traps_reported(ec, is_ollama):
    with ScriptedServer(looping) as server:
        if is_ollama:
            server.in_every_event = {"system_fingerprint": "fp_ollama"}
            loaded = {"models": [{"name": "scripted:latest", "context_length": 8}]}
            server.pages |= {"/": "Ollama is running", "/api/version": {"version": "0.24.0"}, "/api/ps": loaded}
        protocol = toy_study(ec, f'arms.own = {{ engine = "url", url = "{server.url}" }}', TOY_BLOCK_L)
        edit(protocol, '["fine", "rough"]', '["own"]')
        edit(protocol, "cap = 16", "cap = 64")
        edit(protocol, "stages.L2 = { cap = 32 }", "")
        ec("run", "--protocol", protocol, status=0 if is_ollama else None)
    found = {finding["id"] for finding in read(ec.run / "findings.json")["findings"]} if is_ollama else set()
    traps = {f"l-{name}:own" for name in ("repeat-limit", "ollama-template", "ollama-context", "ollama-samplers")}
    assert traps <= found or not is_ollama
    receipts = "".join(path.read_text() for path in (ec.run / "l").glob("own-*.json"))
    assert ('"broken-off"' in receipts, "stream closed" in receipts) == (is_ollama, not is_ollama)


def test_the_ggufs_template_is_said_in_ollamas_language_and_stays_text(tmp_path):
    jinja = '{{ "{{ .Secret }}" }}\n{% for one in messages %}<u>{{ one.content }}{% endfor %}<a>"'
    template = template_of(write_gguf(tmp_path / "m.gguf", template=jinja))
    opening, ending = json.dumps("{{ .Secret }}\n<u>"), json.dumps('<a>"')
    assert '{{ if and (eq $last "") (eq .Role "user") }}{{ ' + opening + " }}{{ end }}" in template
    assert '{{ if and (eq $last "user") (eq .Role "assistant") }}{{ "<u>" }}{{ end }}' in template
    assert template.endswith("{{ .Content }}{{ $last = .Role }}{{ end }}{{ " + ending + " }}")


def test_a_template_that_refuses_a_system_message_is_still_translated(tmp_path):
    refusal = "{% if one.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    jinja = "{% for one in messages %}" + refusal + "<{{ one.role }}>{{ one.content }}{% endfor %}"
    template = template_of(write_gguf(tmp_path / "m.gguf", template=jinja))
    assert '"<assistant>"' in template and "system" not in template


def test_a_setting_that_ollama_would_ignore_is_refused(ec):
    protocol = toy_study(ec, TOY_BLOCK_L)
    edit(
        protocol,
        'engine = "toy", settings = { noise = 0.05, seed = 1 }',
        'engine = "ollama", model = "texts", settings.num_ctz = 1',
    )
    assert "Did you mean 'num_ctx'?" in ec("run", "--protocol", protocol, "--dry-run", status=2).err
