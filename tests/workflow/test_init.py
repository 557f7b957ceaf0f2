import json
import shutil
import sys

import jsonschema
import pytest
from gguf_support import write_gguf
from support import ROOT, STANDINS, read, toy_text, write_toy_tokenizer

from enginecompare.base.errors import InputError
from enginecompare.drafts.arm_forms import parse_arms
from enginecompare.drafts.draft import Draft
from enginecompare.drafts.drafter import Wishes
from enginecompare.protocol.bundle import builtin_names, find_protocol, load_bundle
from enginecompare.workflow.init import init

DIGEST = "sha256:" + "ab" * 32


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "my modèle"
    write_toy_tokenizer(folder)
    config = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 400, "max_position_embeddings": 2048}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").touch()
    return folder


def written(tmp_path, arms, **wishes):
    init(tmp_path / "study", Wishes(arms=parse_arms(arms), **wishes))
    bundle = load_bundle(tmp_path / "study")
    jsonschema.validate(bundle.chain[0].values, read(tmp_path / "study/protocol.schema.json"))
    return bundle.protocol


def test_every_form_of_arm(tmp_path, model, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("enginecompare.drafts.casting.find_spec", lambda _: True)
    write_gguf(tmp_path / "mine.Q5.gguf")
    arms = [
        "q8_0, FP16",
        str(tmp_path / "mine.Q5.gguf"),
        "localhost:9000",
        f"v1.2=image:org/vllm@{DIGEST} {{model}} --port {{port}}",
        "command:serve -p {port}",
    ]
    protocol = written(tmp_path, arms, model=str(model), blocks=("Q", "t", "l"), size="Large")
    assert {name: arm.engine for name, arm in protocol.arms.items()} == {
        "float32": "transformers",
        "Q8_0": "llama-cpp-python",
        "float16": "transformers",
        "mine-Q5": "llama-cpp-python",
        "server-9000": "url",
        "v1.2": "container",
        "serve": "command",
    }
    assert sum(comparison.baseline == "Q8_0" for comparison in protocol.comparisons) == 5
    assert protocol.block_t.lengths == (1024,) and max(stage.cap for stage in protocol.block_l.stages.values()) < 2048
    assert str(tmp_path) not in (tmp_path / "study/protocol.toml").read_text()


def test_a_model_without_a_chat_template_gets_only_block_q(tmp_path, model):
    (model / "chat_template.jinja").unlink()
    protocol = written(tmp_path, ["float32", "bfloat16"], model=str(model))
    assert protocol.block_t is None and (protocol.panels["pa"].teacher, protocol.panels["pa"].arms) == (
        "float32",
        ("bfloat16",),
    )


@pytest.mark.parametrize(
    ("arms", "wishes", "message"),
    [
        (["Q4_KM"], {}, "Did you mean 'Q4_K_M'?"),
        (["Q8_0", "q8_0"], {}, "given twice"),
        (["Q8_0"], {}, "needs the model"),
        (["command:serve"], {}, "must hold {port}"),
        (["absent.gguf"], {}, "does not exist"),
        (["localhost:1"], {"size": "huge"}, "Unknown size"),
        (["localhost:1"], {"blocks": ("q",)}, "need --model"),
        (["localhost:1"], {"text": ROOT / "README.md"}, "--text is for Block Q"),
        ([], {}, "Name what to compare"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(tmp_path, arms, wishes, message):
    with pytest.raises(InputError) as raised:
        written(tmp_path, arms, **wishes)
    assert message in str(raised.value) and not (tmp_path / "study").exists()


def test_a_protocol_is_never_overwritten(ec):
    assert "roughly" in ec("init", "study", "--arm", "localhost:1").out
    assert "exists already" in ec("init", "study", "--arm", "localhost:2", status=2).err


def test_rates_and_a_limit_become_sustained_load_in_rounds(ec):
    arms = "--arm", "localhost:1", "--arm", "localhost:2"
    assert "needs --rates and a limit" in ec("init", "study", *arms, "--rates", "1", status=2).err
    assert "not '1,fast'" in ec("init", "study", *arms, "--rates", "1,fast", "--ttft-limit", 2, status=2).err
    assert "greater than 0" in ec("init", "study", *arms, "--rates", "1", "--token-limit", 0, status=2).err
    assert "16 of the 32 rounds" in ec("init", "study", *arms, "--rates", "4, 0.5,1", "--ttft-limit", 2).out
    protocol = load_bundle(ec.folder / "study").protocol
    load = protocol.block_t.sustained
    assert (protocol.block_t.rounds.cap, load.rates, load.ttft_limit_s, load.seconds) == (32, (0.5, 1, 4), 2, 20)
    assert "t.goodput" in protocol.comparisons[0].measures


@pytest.mark.thorough
def test_an_arm_that_cannot_do_a_block_is_shown_with_the_reason(ec, model):
    (ec.folder / "é texts").mkdir()
    for index in range(4):
        (ec.folder / "é texts" / f"{index}.txt").write_text(toy_text(index))
    (ec.folder / "prompts.csv").write_text('\ufeffId;Prompt\r\n\r\n1;"Name a tree; any"\r\n')
    server = f"cmd=command:{sys.executable} {shutil.copy(STANDINS / 'scripted_server.py', ec.folder)} --port {{port}}"
    (model / "chat_template.jinja").unlink()  # or its generated text would be scored
    files = "--text", "é texts", "--prompts", "prompts.csv"
    ec("init", "study", "--model", model, "--arm", "float16", "--arm", server, *files, "--blocks", "q,t")
    protocol = ec.folder / "study/protocol.toml"
    assert '["{path:command-cmd-0}", "{path:command-cmd-1}", "--port", "{port}"]' in protocol.read_text()
    protocol.write_text(
        protocol.read_text().replace('"transformers"', '"toy"').replace("cap = 32", "cap = 4, most_passes = 1")
    )
    assert "cannot: over HTTP a server gives at most its top log-probs" in ec("run", "--protocol", "study", "--all").out
    assert "Name a tree; any" in next((ec.data / "prompts/T").rglob("p0.json")).read_text()


@pytest.mark.parametrize("name", builtin_names())
@pytest.mark.thorough
def test_the_published_schema_accepts_the_built_in_protocols_and_no_misspelt_key(name):
    values, schema = load_bundle(find_protocol(name)).chain[0].values, read(ROOT / "docs/protocol.schema.json")
    jsonschema.validate(values, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(values | {"sampling": {"temprature": 1}}, schema)


@pytest.mark.parametrize(
    "arms, wishes, parts, generating",
    [
        (["a=127.0.0.1:8", "b=127.0.0.1:9"], {"blocks": ("q",)}, ["gen"], ("a", "b")),
        (["a=127.0.0.1:8", "b=127.0.0.1:9"], {}, ["gen", "t"], ("a", "b")),
        (["a=127.0.0.1:8", "b=127.0.0.1:9"], {"blocks": ("t",)}, ["t"], None),
        (["a=127.0.0.1:8"], {"teacher": "big=127.0.0.1:9", "blocks": ("q",)}, ["gen"], ("a",)),
        (["float16", "b=127.0.0.1:9"], {"blocks": ("q",)}, ["pa", "gen"], ("float16", "b")),
        (["float16", "bf16"], {"blocks": ("q",)}, ["pa"], None),
        (["float16"], {"blocks": ("q",), "conditions": ("LOAD",)}, ["pa", "gen"], ("float16",)),
    ],
)
@pytest.mark.thorough
def test_generated_text_is_chosen_for_arms_that_give_no_rows(tmp_path, model, arms, wishes, parts, generating):
    protocol = written(tmp_path, arms, model=str(model), **wishes)
    assert list(protocol.parts) == parts and (protocol.generated and protocol.generated.arms) == generating
    assert not generating or (protocol.generated.prompts == 64 and "gen.regret" in protocol.comparisons[0].measures)


def test_a_large_model_becomes_the_teacher_of_servers_only_when_asked(tmp_path, model, capsys):
    (model / "config.json").write_text(json.dumps({"hidden_size": 8192, "num_hidden_layers": 80, "vocab_size": 400}))
    assert list(written(tmp_path, ["127.0.0.1:8", "127.0.0.1:9"], model=str(model)).parts) == ["t"]
    assert "add --blocks q,t" in capsys.readouterr().err


def test_one_path_has_one_name_and_two_links_to_one_program_keep_theirs(tmp_path):
    draft, links = Draft(tmp_path), [tmp_path / "old", tmp_path / "new"]
    for link in links:
        link.symlink_to(__file__)
    words = [draft.portable_command(name, [str(link)]) for name, link in zip("abc", [*links, links[0]], strict=True)]
    assert words == [["{path:a-0}"], ["{path:b-0}"], ["{path:a-0}"]]
    assert draft.places["paths"] == {"a-0": str(links[0]), "b-0": str(links[1])}
