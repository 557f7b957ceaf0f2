"""Keys and people's text stay out of a run, and what could not be published is found before anything is measured."""

import json
import sys

import pytest
from standins.scripted_server import ScriptedServer, steady
from support import STANDINS, TOY_BLOCK_T, TOY_PANEL, edit, read, toy_study

pytestmark = pytest.mark.thorough

KEY, PHRASE = "plum-4417-quince", "the merger with Hollowbrook"
PLANTED = f"{KEY} {PHRASE}"
OWN_PROMPTS = """
sources.mine = { kind = "local", path = "mine.jsonl" }
tasks.mine = { source = "mine", check = "math" }
[block_t]
arms = ["own"]
lengths = [256]
levels = [8]
replicates = 1
max_tokens = 4
contents.prose = { tasks = ["mine"] }
cache_probe = { arms = ["own"], document = "texts", lengths = [32], sends = 2, max_tokens = 2 }
[block_l]
arms = ["own"]
contents.sums = { tasks = ["mine"] }
stages.L1 = { cap = 16, replicates = 8, gates = ["log"] }
"""


def own_study(ec, arm):
    protocol = toy_study(ec, f"arms.own = {arm}", OWN_PROMPTS)
    (protocol.parent / "mine.jsonl").write_text(json.dumps({"problem": f"What will {PHRASE} cost?", "answer": PHRASE}))
    return protocol


def published(ec, *results):
    """Every file of the run, and all that the commands printed."""
    files = [path.read_bytes().decode(errors="replace") for path in ec.run.rglob("*") if path.is_file()]
    return "".join([*files, *(result.out + result.err for result in results)])


def everywhere(*names):
    return dict.fromkeys(names, PLANTED) | {PLANTED: 1}


def leaky(call):
    """Puts both wherever a server can, in replies that succeed and in each kind of failure."""
    head = everywhere("id", "object", "created", "model", "system_fingerprint", "service_tier")
    head["timings"] = everywhere("prompt_ms", "predicted_n")
    details = everywhere("cached_tokens")
    head["usage"] = everywhere("total_tokens") | {"completion_tokens": 2, "prompt_tokens_details": details}
    ending = everywhere("finish_reason", "stop_reason", "logprobs", "index")
    failures = [
        lambda: call.answer(422, {"detail": [{"input": call.body, "msg": PLANTED}]}),
        lambda: call.event({"error": everywhere("message", "type", "code")}),
        lambda: call.raw(f"data: {PLANTED}\n\n".encode()),
        lambda: call.answer(200, PLANTED),
        lambda: call.wfile.write(f"HTTP/1.1 {PLANTED}\r\n\r\n".encode()),
    ]
    print(f"ERROR {PLANTED}", flush=True)
    if PHRASE in str(call.body.get("messages")) and call.number % 8 < len(failures):
        failures[call.number % 8]()
        return
    delta = everywhere("role", "reasoning_content", "refusal") | {"content": f"\\boxed{{{PLANTED}}}"}
    call.event(head | {"choices": [{"delta": delta}]})
    call.event(head | {"choices": [ending | {"delta": {}}]})
    call.raw(b"data: [DONE]\n\n")


def leaky_server(**options):
    server = ScriptedServer(leaky, **options)
    model = everywhere("id", "root", "owned_by", "max_model_len") | {"meta": everywhere("n_params", "size")}
    server.pages = {
        "/v1/models": {"data": [model]},
        "/props": everywhere("build_info", "model_path", "total_slots", "chat_template"),
        "/version": everywhere("version"),
        "/metrics": f'prefix_cache_hits{{model="{PLANTED}"}} 1\n',
    }
    return server


def every_command(ec, protocol, env):
    results = [ec("run", "--protocol", protocol, status=1, env=env)]
    for words in (["status"], ["doctor"], ["summarize", "--all"], ["verify", "--deep"], ["serve", "own", "--dry-run"]):
        results += [ec(*words, *more, status=None, env=env) for more in ([], ["--json"])[: 1 + (words[0] == "serve")]]
    assert results[-3].out.splitlines()[-1].startswith("OK")
    return published(ec, *results)


def test_nothing_that_a_server_sends_and_no_url_brings_a_key_or_a_prompt_into_the_run(ec):
    protocol, path = own_study(ec, '{ engine = "url" }'), f"/{KEY}/{PHRASE.replace(' ', '%20')}"
    with leaky_server(prefix=path) as server:
        (ec.folder / "ec.toml").write_text(f'urls.own = "{server.url}{path}"')
        shown = every_command(ec, protocol, {"EC_API_KEY": KEY})
    assert KEY not in shown and "Hollowbrook" not in shown
    errors = {request["error"] for request in read(ec.run / "t/own-block-t.json")["batches"][0]["groups"][0]}
    assert {"HTTP 422", "stream error", "stream error: the finish reason is other"} <= errors
    kept = "".join(path.read_text() for path in ec.data.glob("errors/*"))
    assert f"What will {PHRASE} cost?" in kept and KEY not in kept


LEAKY_PROGRAM = f"""
import os, sys
sys.path[:0] = ["{STANDINS.parent}", "{STANDINS.parent / "workflow"}"]
from test_publishing import PLANTED, leaky_server
assert sys.argv[3] == os.environ["SERVER_API_KEY"] == PLANTED
leaky_server(port=int(sys.argv[1])).serve_forever()
"""


@pytest.mark.slow
def test_a_named_secret_reaches_the_launched_server_and_nothing_else(ec):
    (ec.folder / "engine.py").write_text(LEAKY_PROGRAM)
    (ec.folder / "ec.toml").write_text('paths.engine = "engine.py"')
    command = [sys.executable, "{path:engine}", "{port}", "--api-key", "{secret:MINE}"]
    protocol = own_study(ec, f'{{ engine = "command", command = {command}, env.SERVER_API_KEY = "{{secret:MINE}}" }}')
    assert (
        "set the environment variable MINE" in ec("run", "--protocol", protocol, status=2).err and not ec.run.exists()
    )
    shown = every_command(ec, protocol, {"MINE": PLANTED, "EC_API_KEY": KEY})
    assert KEY not in shown and "Hollowbrook" not in shown
    assert "error lines, in <data>/errors/" in (ec.run / "l/own-block-l.json").read_text()


@pytest.mark.parametrize(
    "arm",
    [
        f'engine = "command", command = ["serve", "{{port}}", "--api-key", "{KEY}"]',
        f'engine = "command", command = ["sh", "-c", "HF_TOKEN={KEY} serve {{port}}"]',
        f'engine = "vllm", model = "texts", env.VLLM_API_KEY = "{KEY}"',
        f'engine = "vllm", model = "texts", settings.api-key = "{KEY}"',
        f'engine = "url", url = "http://127.0.0.1:1/v1?key={KEY}"',
        f'engine = "url", url = "http://127.0.0.1:1/v1?code={KEY}"',
        f'engine = "url", url = "http://127.0.0.1:1/v1?x-auth={KEY}"',
        f'engine = "url", url = "http://127.0.0.1:1/v1?invite_code={KEY}"',
        f'engine = "url", url = "http://127.0.0.1:1/{KEY.replace("-", "0")}a1b2c3/v1"',
    ],
)
def test_a_protocol_that_holds_a_key_is_refused_before_anything_is_written(ec, arm):
    protocol = own_study(ec, f"{{ {arm} }}")
    refusal = ec("fetch", "--protocol", protocol, status=2).err
    assert "{secret:NAME}" in refusal and "quince" not in refusal
    assert not ec.run.exists() and not (protocol.parent / "FROZEN.json").exists()


def test_so_is_one_that_adds_a_key_to_the_requests_for_generated_text(ec):
    panel = f'[generated]\nteacher = "exact"\narms = ["fine"]\ntasks = ["short"]\nextra_body.api_key = "{KEY}"'
    assert "{secret:NAME}" in ec("fetch", "--protocol", toy_study(ec, panel), status=2).err and not ec.run.exists()


def test_a_key_of_this_machine_is_found_wherever_the_protocol_has_it(ec):
    protocol = toy_study(ec, f"# was {KEY}", TOY_PANEL)
    assert "one of this machine's keys" in ec("fetch", "--protocol", protocol, status=2, env={"EC_API_KEY": KEY}).err


def test_init_takes_a_key_out_of_a_command(ec):
    command = f"command:{sys.executable} {STANDINS / 'scripted_server.py'} --port {{port}} --api-key={KEY}"
    ec("init", "mine", "--arm", f"a={command}", "--arm", "b=http://127.0.0.1:1")
    assert KEY not in (ec.folder / "mine/protocol.toml").read_text() + (ec.folder / "mine/ec.toml").read_text()
    # The stand-in knows no such flag, and quotes it.
    assert "--api-key=<secret>" in ec("serve", "a", "--protocol", "mine", status=3).err


@pytest.mark.parametrize("key", ["none", "1", "lm-studio"])
def test_a_key_that_only_fills_a_field_changes_no_record(ec, key):
    protocol = toy_study(
        ec, 'arms.lm-studio = { engine = "url" }', TOY_BLOCK_T.replace('"fine", "rough"', '"lm-studio"')
    )
    with ScriptedServer(steady()) as server:
        (ec.folder / "ec.toml").write_text(f'urls.lm-studio = "{server.url}"')
        ec("run", "--protocol", protocol, env={"EC_API_KEY": key})
    assert "<secret>" not in published(ec)


@pytest.mark.slow
def test_harmless_names_do_no_harm(ec):
    protocol = toy_study(ec, TOY_PANEL, TOY_BLOCK_T)
    text = protocol.read_text().replace("arms.fine", 'arms."fine"').replace("arms.rough", 'arms."rough"')
    protocol.write_text(text.replace('"fine"', '"trt-10.0.1.6"').replace('"rough"', '"trt-10.3.0.26"'))
    texts = protocol.parent / "texts"
    (texts / "doc0.txt").rename(texts / "sk-learn-user-guide.txt")
    (texts / "doc1.txt").rename(texts / ("from ann" + "@example.org.txt"))
    assert "Verified" in ec("run", "--protocol", protocol).err
    shown = published(ec)
    assert "texts-sk-learn-user-guide" in shown and "ann-example" not in shown and "@example" not in shown
    assert read(ec.run / "q/pa/pa-trt-10.3.0.26.json")["windows"] == 5


@pytest.mark.parametrize(
    ("title", "deny", "words"),
    [
        ("On 10." + "0.0.7", [], "private address"),
        ("For Moonbase", ["moonbase"], "denied word"),
        ("A toy study", ["erdic"], "ec itself writes"),
    ],
)
def test_what_would_fail_the_scan_is_refused_before_anything_is_measured(ec, title, deny, words):
    protocol = toy_study(ec, TOY_PANEL)
    edit(protocol, "A toy study", title)
    (ec.folder / "ec.toml").write_text(f"deny = {deny}")
    assert words in ec("run", "--protocol", protocol, status=2).err and not (ec.run / "q").exists()


def test_a_denied_word_that_a_server_says_is_hidden(ec):
    protocol = toy_study(ec, 'arms.own = { engine = "url" }', TOY_BLOCK_T.replace('"fine", "rough"', '"own"'))
    with ScriptedServer(steady()) as server:
        server.pages["/v1/models"]["data"][0]["id"] = "MoonbaseLM-7b"
        (ec.folder / "ec.toml").write_text(f'urls.own = "{server.url}"\ndeny = ["moonbase"]')
        ec("run", "--protocol", protocol)
    assert read(ec.run / "t/own-block-t.json")["model"].startswith("<denied-word>LM-7b#")
