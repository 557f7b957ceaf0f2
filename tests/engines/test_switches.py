"""`false` turns a setting off, and arms that come out the same are pointed out."""

import re
import subprocess

import pytest
from docker_api import IMAGE_IS_THERE, FakeDocker
from scripted_server import ScriptedServer
from support import TOY_BLOCK_T, edit, needs_program, read, toy_study

from enginecompare.base.errors import InputError
from enginecompare.engines.adapter import Endpoint
from enginecompare.engines.arms import arm_engine
from enginecompare.engines.http import is_serving
from enginecompare.engines.launch_record import plan_serve, twins_of
from enginecompare.engines.launches import start
from enginecompare.engines.llama_cpp.server import switch
from enginecompare.workflow.opening import RunChoice, planned_run

FINE = 'engine = "toy", settings = { noise = 0.05, seed = 1 }'
ROUGH = 'engine = "toy", settings = { noise = 0.4, seed = 2, gap_s = 0.002 }'


@pytest.mark.parametrize(
    ("engine", "setting", "words"),
    [
        ("vllm", "enable-prefix-caching = false", "--no-enable-prefix-caching"),
        ("vllm", "no-enable-flashinfer-autotune = false", "--enable-flashinfer-autotune"),
        ("vllm", "disable-log-stats = false", ""),
        ("llama-server", "flash-attn = false", "--flash-attn off"),
        ("llama-server", "flash-attn = true", "--flash-attn on"),
        ("llama-server", "cont-batching = false", "--no-cont-batching"),
        ("llama-server", "mlock = false", ""),
    ],
)
@pytest.mark.thorough
def test_a_switch_is_spelt_as_the_engine_spells_it(ec, engine, setting, words):
    protocol = toy_study(ec, TOY_BLOCK_T)

    def command():
        return ec("serve", "fine", "--protocol", protocol, "--dry-run", "--json").json["plan"]["command"]

    edit(protocol, FINE, f'engine = "{engine}", model = "texts", settings = {{ }}')
    plain = command()
    edit(protocol, "{ }", f"{{ {setting} }}")
    assert [word for word in command() if word not in plain] == words.split()


def test_the_fork_takes_0_and_1_and_cuteafd_off_and_on(ec, world, toy_k325):
    switches = {"settings": {"FIRST": False, "SECOND": True}}
    protocol = world.protocol("switches", toy_k325, arms={"V1": switches, "C1": switches})
    for arm, spelt in (("V1", ["0", "1"]), ("C1", ["off", "on"])):
        settings = ec("serve", arm, "--protocol", protocol, "--dry-run", "--json").json["plan"]["settings"]
        assert [settings["FIRST"], settings["SECOND"]] == spelt


@needs_program("llama-server", "conda-forge's llama.cpp")
def test_the_real_llama_server_has_every_flag_that_false_becomes():
    usage = subprocess.run(["llama-server", "--help"], capture_output=True, text=True, check=True).stdout
    lines = re.findall(r"^(-[\w-]+(?:, +-[\w-]+)*)( \[on\|off[^ ]*)?(?:  |$)", usage, re.MULTILINE)
    flags = {flag for names, _ in lines for flag in re.split(r", +", names)}
    for names, choice in lines:
        for flag in re.findall(r"(?<!\S)--[\w-]+", names):
            spelt, negative = switch(flag, False), f"--no-{flag[2:]}"
            if choice:
                assert spelt == [flag, "off"]
            elif negative in flags:
                assert spelt == [negative]
    assert len(flags) > 80 and switch("--mlock", False) == [] and "--no-mlock" not in flags


@pytest.mark.thorough
def test_two_arms_with_one_command_are_pointed_out_before_and_after(ec):
    protocol = toy_study(ec, TOY_BLOCK_T.replace('"rough"]', '"twin"]'))
    edit(protocol, "arms.rough =", 'arms.twin = { like = "fine" }\narms.rough =')
    assert "Arms fine and twin are served by the same command" in ec("run", "--protocol", protocol).err
    assert "same-command:fine-vs-twin" in [one["id"] for one in read(ec.run / "findings.json")["findings"]]


def planned(ec, fine, rough=ROUGH):
    protocol = toy_study(ec, TOY_BLOCK_T)
    edit(protocol, FINE, fine)
    edit(protocol, ROUGH, rough)
    return planned_run(RunChoice(ec.run, str(protocol), {"data_dir": ec.folder}))


@pytest.mark.parametrize(
    ("arm", "key"),
    [
        ('engine = "url", URL, settings.top = 1', "settings"),
        ('engine = "url", URL, expect.top = 1', "expect"),
        ('engine = "llama-server", URL, settings.cache-type-k = "q4_0"', "settings"),
        ('engine = "sglang", URL, capture_settings.dtype = "float32"', "capture_settings"),
        ('engine = "ollama", URL, env.OLLAMA_KV_CACHE_TYPE = "q4_0"', "env"),
        ('engine = "llama-server", URL, model = "texts"', "url"),
        ('engine = "vllm", URL, model = "texts"', "url"),
        ('engine = "transformers", model = "texts", drafter = "texts"', "drafter"),
        ('engine = "llama-cpp-python", model = "texts", command = ["other"]', "command"),
        ('engine = "llama-cpp-python", model = "texts", build = "texts"', "build"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(ec, arm, key):
    with ScriptedServer() as server:
        run = planned(ec, arm.replace("URL", f'url = "{server.url}"'))
        with pytest.raises(InputError, match=f"would ignore `{key}`"):
            arm_engine(run, "fine").check_settings()
        with pytest.raises(InputError, match=f"would ignore `{key}`"):
            arm_engine(run, "fine", starts=True) if "model" in arm else start(run, "fine", capture=False, kept=False)


@pytest.mark.parametrize("engine", ["transformers", "llama-cpp-python"])
def test_rows_that_an_arms_env_would_not_reach_are_not_captured(ec, engine):
    arm = f'engine = "{engine}", model = "texts"'
    run = planned(ec, arm, f'{arm}, env.NVIDIA_TF32_OVERRIDE = "1"')
    assert arm_engine(run, "fine").cannot_capture(None) is None
    assert all("`env` does not reach" in arm_engine(run, "rough").cannot_capture(top_k) for top_k in (None, 20))
    assert plan_serve(run, "rough", capture=False).plan["env"]["NVIDIA_TF32_OVERRIDE"] == "1"


def test_the_fork_is_given_its_capture_settings_for_the_top_k_too_and_then_no_plugin(ec, world):
    k4 = world.toy_protocol("glm53-k4-r2")
    protocol = world.protocol("eager", k4, arms={"V": {"capture_settings": {"EAGER": True}}})
    run = planned_run(RunChoice(ec.run, str(protocol), {"data_dir": ec.folder}))
    capturing, serving = (plan_serve(run, "V", capture).plan for capture in (True, False))
    assert capturing["settings"].pop("EAGER") == "1" and capturing == serving


def test_a_command_is_given_its_capture_settings(ec):
    run = planned(ec, 'engine = "command", command = ["serve"], capture_settings.max-logprobs = 64')
    assert plan_serve(run, "fine", capture=True).plan["command"] == ["serve", "--max-logprobs", "64"]
    assert plan_serve(run, "fine", capture=False).plan["command"] == ["serve"]


@pytest.mark.parametrize(("argument", "twins"), [("{drafter}", []), ("plain", ["rough"])])
def test_a_drafter_that_the_command_does_not_name_makes_no_other_arm(ec, argument, twins):
    fine = f'engine = "command", command = ["serve", "{argument}"], drafter = "texts"'
    assert twins_of(planned(ec, fine, 'like = "fine", drafter = "tokenizer"'), "fine", capture=False) == twins


def test_an_arm_that_is_never_served_is_no_twin(ec):
    assert twins_of(planned_run(RunChoice(ec.run, "cpu-demo", {"data_dir": ec.folder})), "Q8_0", capture=False) == []


def test_a_server_that_lists_its_model_while_it_loads_is_not_ready():
    with ScriptedServer() as server:
        endpoint = Endpoint(url=server.url)
        assert is_serving(endpoint, "/v1/models")
        server.RequestHandlerClass = type("Loading", (server.RequestHandlerClass,), {"do_GET": loading})
        assert not is_serving(endpoint, "/v1/models")


def loading(call):
    call.answer(503 if call.path == "/health" else 200, {"data": [{"id": "smol"}]})


@pytest.mark.parametrize(("gpus", "request_"), [("all", {"Count": -1}), ("0,1", {"DeviceIDs": ["0", "1"]})])
def test_a_container_asks_for_its_gpus(ec, gpus, request_):
    protocol = toy_study(ec, TOY_BLOCK_T, f'[sources.image]\nkind = "image"\nreference = "sha256:{"0" * 64}"\n')
    edit(protocol, FINE, f'engine = "container", image = "image", gpus = "{gpus}", env.GREETING = "hello"')
    with FakeDocker({**IMAGE_IS_THERE, "GET /containers/.+/json": (404, {"message": "No such container"})}) as docker:
        ec.env["DOCKER_HOST"] = docker.host
        ec("fetch", "--protocol", protocol)
        ec("serve", "fine", status=3)
    created = docker.bodies["POST /containers/create"]
    [asked] = created["HostConfig"]["DeviceRequests"]
    assert (request_ | {"Capabilities": [["gpu"]]}).items() <= asked.items() and created["Env"] == ["GREETING=hello"]
