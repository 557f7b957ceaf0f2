"""Rows under any flag of llama-server, on the build that is on PATH and on conda-forge's."""

import shutil

import pytest
from real_support import engine_of, mean_kl, study
from support import edit, needs_program, read
from tiny_model import rewritten

pytestmark = needs_program("llama-quantize", "conda-forge's llama.cpp")


@pytest.fixture(params=["llama-server", "llama-server@9222"])
def server(request):
    return request.param


def test_a_rope_base_gives_one_kl_wherever_it_comes_from_and_any_flag_is_on_the_card(tiny, server):
    rewritten(tiny.folder / "Q8_0.gguf", tiny.folder / "header.gguf", {"llama.rope.freq_base": 500.0})
    flags = {
        "base": "",
        "flag": "--rope-freq-base 500",
        "override": "--override-kv llama.rope.freq_base=float:500",
        "lora": "--lora lora.gguf",
        "ot": "-ot ffn_up=CPU -ot ffn_down=CPU --no-repack",
    }
    arms = {name: f"{server}:Q8_0.gguf {words}" for name, words in flags.items()}
    study(tiny, arms | {"header": f"{server}:header.gguf"})
    kl = {name: mean_kl(tiny, name) for name in [*arms, "header"]}
    assert kl["flag"] == kl["override"] == kl["header"] > 20 * kl["base"]
    assert kl["lora"] > 20 * kl["base"] and kl["ot"] == pytest.approx(kl["base"], rel=0.3)
    assert "lora.gguf" in engine_of(tiny, "lora")["settings"]["files"]
    card = (tiny.run / "CARD.md").read_text()
    assert "| lora |" in card and "| ot |" in card


def test_config_ini_reaches_both_the_server_and_the_rows_or_neither(tiny, server):
    (folder := tiny.folder / "config/llama.cpp").mkdir(parents=True)
    (folder / "config.ini").write_text("[*]\ncache-type-k = q4_0\n")
    study(tiny, {"arm": f"{server}:Q8_0.gguf"})
    tiny("serve", "arm")
    served = read(tiny.run / "launches/arm-1.json")["observed"]
    assert engine_of(tiny, "arm")["settings"]["cache_type_k"] == served["settings"]["cache_type_k"]
    assert served["placement"]["devices"] == [] and served["cpu_features"]


def test_a_flag_that_the_build_does_not_know_is_refused_by_name(tiny, server):
    def refusal(flags):
        return tiny("init", "study", "--model", "F16.gguf", "--arm", f"{server}:Q8_0.gguf {flags}", status=2).err

    assert "Unknown flag '--cache-typ-k'. Did you mean '--cache-type-k'?" in refusal("--cache-typ-k q4_0")
    assert "Unsupported cache type: q4" in refusal("-ctk q4")
    assert not (tiny.folder / "study").exists()


@pytest.mark.parametrize("unseen", [["--cache-type-k", "q8_0"], ["--rope-freq-base", "9000"]])
def test_rows_that_are_not_the_servers_give_no_figure(tiny, unseen):
    """The server is given a flag that the library is not, as by a default of a later build."""
    (hook := tiny.folder / "hook").mkdir()
    (hook / "sitecustomize.py").write_text(
        "from enginecompare.engines.llama_cpp.server import _LlamaServer as Server\n"
        "plain = Server.as_started\n"
        f"Server.as_started = lambda self: plain(self) + {unseen} * (self.setup.name == 'arm')"
    )
    tiny.env["PYTHONPATH"], tiny.starts_afresh = str(hook), True
    result = study(tiny, {"arm": "llama-server:Q8_0.gguf --no-repack"}, status=3)
    assert "does not give the rows of its server" in result.err and not (tiny.run / "q/pa/pa-arm.json").exists()


def test_a_script_gives_no_rows_and_init_says_what_it_does_instead(tiny):
    (folder := tiny.folder / "bin").mkdir()
    (folder / "llama-server").write_text(f'#!/bin/sh\nexec {shutil.which("llama-server")} "$@"\n')
    (folder / "llama-server").chmod(0o755)
    said = tiny("init", "one", "--model", "F16.gguf", "--teacher", "F16.gguf", "--arm=a=llama-server@bin:Q8_0.gguf").err
    assert "a gives no full rows: llama-server is a script" in said and "judged by the text that it generates" in said

    arms = "--arm=library=Q8_0.gguf", "--text", "text.txt", "--windows", 1
    tiny("init", "study", "--model", "F16.gguf", *arms)
    protocol = tiny.folder / "study/protocol.toml"
    edit(protocol, 'arms = ["library"]', 'arms = ["library", "http"]\nengine_top_k = 20\nscored_rows = 60')
    edit(protocol, "[arms.library]", '[arms.library]\nshape = "decode"')
    edit(protocol, "[panels.pa]", '[arms.http]\nlike = "library"\ncommand = ["bin/llama-server"]\n[panels.pa]')
    tiny("run", "--protocol", "study")
    assert engine_of(tiny, "http")["route"] == "completion"
    assert mean_kl(tiny, "http") == pytest.approx(mean_kl(tiny, "library"), rel=0.01)


def test_a_fetched_build_without_vector_instructions_is_not_timed_and_its_kl_is_withheld_from_blas(tiny):
    arms = {"short": "llama-server@9222:Q8_0.gguf", "long": "llama-server@9222:Q8_0.gguf -ub 512"}
    study(tiny, arms, "--blocks", "q,t")
    assert "block_t" not in (tiny.folder / "study/protocol.toml").read_text()
    assert [engine_of(tiny, arm)["settings"]["ubatch"] for arm in ("teacher", *arms)] == [512, 16, 512]
    assert [mark["mark"] for mark in read(tiny.run / "answer.json")["marks"]] == ["not checked"]
