"""Real llama-servers, known only by their URLs, against a float32 teacher."""

import shutil
from contextlib import ExitStack

import platformdirs
import pytest
from generated_support import findings, gate_checks, scores_of, statuses
from meddling_proxy import accepting_wrong_drafts, ignoring, opaque, text_alone
from real_support import SMOL, llama_server, write_smol_ggufs
from scripted_server import ScriptedServer
from support import Ec, edit, needs_program, read

pytestmark = [pytest.mark.lengthy, needs_program("llama-quantize", "conda-forge's llama.cpp")]


@pytest.fixture(scope="module")
def quants(tmp_path_factory):
    write_smol_ggufs(folder := tmp_path_factory.mktemp("ggufs"))
    yield folder / "quants"
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def q8(quants):
    with llama_server(quants / "Q8_0.gguf") as url:
        yield url


@pytest.fixture
def ec(tmp_path):
    return Ec(tmp_path, cache=platformdirs.user_cache_path("enginecompare"))


def init(ec, *flags, **urls):
    arms = [word for name, url in urls.items() for word in ("--arm", f"{name}={url}")]
    ec("init", "study", "--model", SMOL, "--blocks", "q", *arms, *flags)
    return ec.folder / "study/protocol.toml"


def test_q4_under_the_name_of_q8_fails_from_its_text_alone(ec, quants, q8):
    with llama_server(quants / "Q4_0.gguf") as q4, ScriptedServer(text_alone(q4)) as theirs:
        ec("run", "--protocol", init(ec, mine=q8, theirs=theirs.url))
    assert (
        list(statuses(gate_checks(ec, "--measures", "gen.regret,gen.blunders", status=1)).values())
        == ["regression"] * 2
    )
    mine, theirs = ([score["evidence"] for score in scores_of(ec, arm).values()] for arm in ("mine", "theirs"))
    assert mine.count("ids") > 0.9 * len(mine) and set(theirs) == {"text"}
    assert not [name for name in findings(ec) if name.startswith("gen-sampler")]
    assert "replies scored again" in ec("verify", "--deep").out


def test_each_cheaper_explanation_is_named(ec, quants, q8):
    with (
        llama_server(quants / "Q8_0.gguf", "--chat-template", "chatml") as template,
        llama_server(quants / "Q8_0.gguf", "--repeat-penalty", 1.1) as penalising,
        ScriptedServer(ignoring(penalising, "repeat_penalty", "logprobs", "top_logprobs")) as penalty,
        ScriptedServer(ignoring(q8, "temperature")) as hot,
    ):
        protocol = init(ec, "--take", 8, template=template, penalty=penalty.url, hot=hot.url)
        edit(protocol, "max_tokens = 64", "max_tokens = 32")
        ec("run", "--protocol", protocol)
    assert findings(ec).keys() >= {"gen-route:template", "gen-penalty:penalty", "gen-temperature:hot"}
    assert gate_checks(ec, status=1)["hot", "gen.regret"]["verdict"] == "not checked"


def test_behind_a_proxy_each_hidden_fault_fails_the_gate_under_its_name(ec, quants, q8):
    with ExitStack() as stack:
        comma = stack.enter_context(
            llama_server(quants / "Q8_0.gguf", "--override-kv", "tokenizer.ggml.eos_token_id=int:28")
        )
        scripts = {
            "honest": opaque(q8),
            "comma": opaque(comma),
            "hot": opaque(q8, lambda body: body | {"temperature": 1.0} if body["temperature"] == 0.7 else body),
            "top-k": opaque(q8, lambda body: body | {"top_k": 40}),
            "min-p": opaque(q8, lambda body: body | {"min_p": 0.05}),
            "garbles": opaque(q8, garbles_under_load=True),
        }
        urls = {name: stack.enter_context(ScriptedServer(script)).url for name, script in scripts.items()}
        ec("run", "--protocol", init(ec, **urls))
    failed = {key for key, status in statuses(gate_checks(ec, status=1)).items() if status == "regression"}
    assert {("comma", "path.stopping"), ("hot", "gen.temperature"), ("garbles", "gen.regret-load")} <= failed
    assert "hidden top-k" in findings(ec)["gen-sampler-tail:top-k"] and "honest" not in dict(failed)
    assert "hidden min-p" in findings(ec)["gen-sampler-tail:min-p"]


def test_real_drafting_is_lossless_also_under_load(ec, quants, q8):
    drafting = "--model-draft", quants / "Q8_0.gguf", "--spec-type", "draft-simple", "--spec-draft-n-max", 4
    # With its keys in four bits, the drafter is often wrong.
    with llama_server(
        quants / "Q8_0.gguf", *drafting, "--cache-type-k-draft", "q4_0", "--spec-draft-p-min", 0
    ) as drafts:
        protocol = init(ec, "--conditions", "load", "--take", 32, plain=q8, drafts=drafts)
        edit(protocol, "stop_early = true", "stop_early = false")
        ec("run", "--protocol", protocol)
    assert len(gate_checks(ec, status=0)) >= 6 and not {"gen-load:plain", "gen-load:drafts"} & findings(ec).keys()
    timings = [reply["server_timings"] for reply in read(ec.run / "gen/drafts-replies.json")["replies"]]
    drafted, accepted = (sum(one.get(name, 0) for one in timings) for name in ("draft_n", "draft_n_accepted"))
    assert 500 < accepted < 0.95 * drafted


def test_wrong_drafts_are_caught(ec, q8):
    with ScriptedServer(accepting_wrong_drafts(q8, 0.02)) as drafts:
        protocol = init(ec, "--take", 40, plain=q8, drafts=drafts.url)
        edit(protocol, "stop_early = true", "stop_early = false")
        ec("run", "--protocol", protocol)
    assert gate_checks(ec, status=1)["drafts", "gen.blunders"]["status"] == "regression"
