"""The driver and the stock adapter, with the stand-in for vLLM as their server."""

import ast
import json
import sys
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
from fake_vllm import V2_MODULE, fake_logits
from safetensors.numpy import load_file
from scipy.special import log_softmax
from support import STANDINS, edit, free_port, needs, read, toy_study, wait_for

from enginecompare.base.errors import MachineError
from enginecompare.base.tensors import widen
from enginecompare.base.windows import Window, last_rows
from enginecompare.engines.adapter import ArmSetup, CaptureJob
from enginecompare.engines.vllm import capture as vllm_capture
from enginecompare.engines.vllm.capture import CaptureFolders
from enginecompare.engines.vllm.upstream import VllmEngine
from enginecompare.protocol.model import Arm
from enginecompare.protocol.sources import ImageSource
from enginecompare.runs.settings import Settings

COMMAND = [sys.executable, str(STANDINS / "fake_vllm.py")]
VOCAB = 400
WINDOW = Window("w", np.random.default_rng(0).integers(VOCAB, size=100), last_rows(100, 70))
LOGITS = fake_logits(WINDOW.tokens, VOCAB)[WINDOW.rows]


def engine(folder, settings=None, *, full_rows=True, **arm):
    setup = ArmSetup(
        name="V",
        arm=Arm(**{"engine": "vllm", "command": COMMAND, "settings": settings or {}, **arm}),
        machine=Settings(port=free_port()),
        work=folder,
        paths={"model": folder / "model", "drafter": folder / "drafter"},
        gives_full_rows=full_rows,
    )
    return VllmEngine(setup)


@contextmanager
def scoring(adapter, capture=True):
    server = adapter.server(capture and adapter.has_capture_mode)
    handle = server.start()
    try:
        wait_for(lambda: server.is_ready(handle) or server.failure(handle))
        assert not server.failure(handle), server.log(handle)
        with adapter.scorer(server.endpoint) as scorer:
            yield scorer
    finally:
        server.stop(handle)


def captured(scorer):
    return np.concatenate(list(scorer.rows(WINDOW)))


@pytest.mark.parametrize("runner", ["v1", "v2"])
def test_rows_and_what_is_recorded_of_them(tmp_path, runner):
    adapter = engine(
        tmp_path, {"runner": runner, "max-num-batched-tokens": 48, "decodes": 2, "tensor-parallel-size": 2}
    )
    with scoring(adapter) as scorer:
        assert np.array_equal(captured(scorer), LOGITS) and np.array_equal(captured(scorer), LOGITS)
        facts = scorer.window_facts(WINDOW)
    assert (facts["chunk_lens"], facts["steps_with_other_requests"]) == ([40, 40, 20], 3)
    assert facts["chosen_max_abs_diff"] < 1e-6 and facts["receipt"]["tokens_sha256"] == WINDOW.sha256
    rows, values = np.array(facts["own_logprobs"]).T
    expected = log_softmax(fake_logits(WINDOW.tokens, VOCAB), axis=1)[
        rows.astype(int), WINDOW.tokens[rows.astype(int) + 1]
    ]
    assert (rows[0], rows[-1], len(rows)) == (29, 98, 8) and values == pytest.approx(expected, abs=1e-5)
    assert [path.name for path in adapter.folders.out.iterdir()] == ["events.jsonl"]
    assert not list(adapter.folders.registry.iterdir())


@needs(find_spec("torch"), "needs torch")
def test_bfloat16_logits_keep_their_bits(tmp_path):
    with scoring(engine(tmp_path, {"dtype": "bfloat16"})) as scorer:
        rows = captured(scorer)
    bits = LOGITS.view(np.uint32)
    to_nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    assert rows.dtype == np.uint16 and np.array_equal(rows, to_nearest_even)
    assert np.abs(widen(rows) - LOGITS).max() < 0.04


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no-plugins", "probe: .* The plugin was not loaded"),
        ("bypass", "probe: .* No hook fired. The plugin wrapped vllm.*compute_prompt_logprobs"),
        ("new-parameter", r"No hook fired. The plugin wrapped nothing. It refused .*, more\)"),
        ("new-batch", "The plugin failed with AttributeError.*prefill_len_np"),
        ("shifted", "row 0 gives the next token a log-prob of"),
        ("logits-mode", "logprobs-mode"),
        ("cache-hit", "16 tokens came from the server's cache"),
        ("silent-cache-hit", "first chunk seen starts at token 16"),
        ("nan", "row 5 holds NaN"),
    ],
)
@pytest.mark.thorough
def test_a_fault_gives_no_rows(tmp_path, fault, message):
    window = Window("w", WINDOW.tokens, last_rows(100))
    with (
        scoring(engine(tmp_path, {"fault": fault, "decodes": 1})) as scorer,
        pytest.raises(MachineError, match=message),
    ):
        list(scorer.rows(window))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-4], "has 4,796 bytes, not 4,800"),
        (lambda data: bytes([data[0] ^ 1]) + data[1:], "bytes that"),
    ],
)
def test_a_damaged_file_is_noticed(tmp_path, monkeypatch, damage, message):
    adapter, complete_prompt = engine(tmp_path), vllm_capture.complete_prompt

    def complete_and_damage(*arguments):
        entries = complete_prompt(*arguments)
        (path,) = adapter.folders.out.glob("*.rows")
        path.write_bytes(damage(path.read_bytes()))
        return entries

    monkeypatch.setattr(vllm_capture, "complete_prompt", complete_and_damage)
    with scoring(adapter) as scorer, pytest.raises(MachineError, match=message):
        captured(scorer)


def test_a_normal_server_gives_no_full_rows(tmp_path):
    with scoring(engine(tmp_path), capture=False) as scorer, pytest.raises(MachineError, match="capture mode"):
        captured(scorer)


@pytest.mark.parametrize(("patience_s", "busy_polls", "shared_steps"), [(120, 3, 0), (0, 1000, 1)])
def test_capture_waits_for_an_idle_server(tmp_path, monkeypatch, patience_s, busy_polls, shared_steps):
    monkeypatch.setattr(vllm_capture, "_IDLE_WAIT_S", patience_s)
    with scoring(engine(tmp_path, {"busy-polls": busy_polls})) as scorer:
        assert np.array_equal(captured(scorer), LOGITS)
        assert scorer.window_facts(WINDOW)["steps_with_other_requests"] == shared_steps


def test_the_arm_s_own_path_and_plugins_stay(tmp_path):
    adapter = engine(tmp_path, env={"PYTHONPATH": "/opt/own", "VLLM_PLUGINS": "own"})
    env = adapter.server(True).plan()["env"]
    assert (env["PYTHONPATH"], env["VLLM_PLUGINS"]) == (f"{adapter.folders.plugin}:/opt/own", "own,ec_capture")
    assert adapter.server(False).plan()["env"]["VLLM_PLUGINS"] == "own"
    with scoring(adapter) as scorer:
        assert np.array_equal(captured(scorer), LOGITS)


def test_top_rows_need_no_plugin(tmp_path):
    adapter = engine(tmp_path, full_rows=False)
    with scoring(adapter) as scorer:
        top = scorer.top_rows(WINDOW, 5, VOCAB)
    assert not adapter.has_capture_mode and not adapter.folders.plugin.exists()
    assert np.array_equal(top.ids, np.argsort(-LOGITS)[:, :5])
    assert top.logprobs == pytest.approx(np.sort(log_softmax(LOGITS, axis=1))[:, :-6:-1], abs=1e-5)


def test_logits_are_not_taken_for_top_log_probs(tmp_path):
    adapter = engine(tmp_path, {"fault": "logits-mode"}, full_rows=False)
    with scoring(adapter) as scorer, pytest.raises(MachineError, match="add up to more than 1"):
        scorer.top_rows(WINDOW, 5, VOCAB)


def test_what_an_arm_cannot_capture_is_known_before_a_launch(tmp_path):
    assert "max-logprobs" in engine(tmp_path).cannot_capture(21)
    assert "prefill" in engine(tmp_path, shape="decode").cannot_capture(None)
    assert engine(tmp_path, {"max-logprobs": -1}).cannot_capture(21) is engine(tmp_path).cannot_capture(None) is None


def test_scratch_space_is_one_window(tmp_path):
    def scratch(settings, kind, top_k):
        job = CaptureJob(panel="p", kind=kind, label="V", vocab=VOCAB, top_k=top_k, windows=[WINDOW, WINDOW])
        return engine(tmp_path, settings).scratch_bytes(job)

    assert scratch({}, "teacher", None) == scratch({}, "reference", 32) == 70 * VOCAB * 2
    assert (scratch({"dtype": "float32"}, "pair", None), scratch({}, "teacher", 20)) == (70 * VOCAB * 4, 0)


def test_settings_become_flags(tmp_path):
    adapter = engine(tmp_path, {"enforce-eager": True, "speculative-config": '{"model": "{drafter}"}'}, command=[])
    assert adapter.server(False).plan()["command"] == [
        *("vllm", "serve", str(tmp_path / "model"), "--served-model-name", "V", "--enable-prompt-tokens-details"),
        *(
            "--max-model-len",
            "4096",
            "--enforce-eager",
            "--speculative-config",
            json.dumps({"model": str(tmp_path / "drafter")}),
        ),
        *("--host", "127.0.0.1", "--port", str(adapter.setup.machine.port)),
    ]


def test_an_image_gets_the_plugin_by_mounts(tmp_path):
    image = ImageSource(kind="image", reference=f"vllm/vllm-openai@sha256:{'0' * 64}")
    adapter = VllmEngine(replace(engine(tmp_path, image="image", command=[]).setup, sources={"image": image}))
    normal, capture = (adapter.server(mode).plan() for mode in (False, True))
    assert capture["arguments"] == normal["arguments"]
    assert (normal["arguments"][0], *normal["arguments"][-4:]) == ("/model", "--host", "0.0.0.0", "--port", "8000")
    assert capture["mounts"] == normal["mounts"] + adapter.folders.mounts()
    assert capture["env"] == normal["env"] | adapter.folders.environment(in_container=True)


def test_prepare_clears_an_earlier_launch_and_copies_a_plugin_that_stands_alone(tmp_path):
    folders = CaptureFolders(tmp_path)
    folders.prepare()
    (folders.out / "events.jsonl").write_text('{"event": "loaded"}\n')
    folders.prepare()
    assert not folders.events("loaded")
    assert [mount.partition(":")[2] for mount in folders.mounts()] == ["/kld-plugin:ro", "/kld-registry:ro", "/kld-out"]
    assert set(folders.environment(in_container=True).values()) == {"/kld-plugin", "/kld-registry", "/kld-out"}
    nodes = [node for path in folders.plugin.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"numpy", "torch", "vllm"}


STUDY = """
arms.V = { engine = "vllm", model = "tokenizer", command = COMMAND, settings = { vocab = VOCAB, decodes = 1 } }
arms.K = { like = "V" }
panels.pa = { kind = "teacher", teacher = "exact", arms = ["V"], documents = ["texts"], lengths = [48] }

[panels.top]
kind = "teacher"
teacher = "exact"
arms = ["K"]
documents = ["texts"]
lengths = [48]
engine_top_k = 5
"""


@pytest.mark.thorough
def test_ec_captures_full_rows_in_capture_mode_and_top_rows_on_the_normal_server(ec):
    protocol = toy_study(ec, STUDY.replace("COMMAND", json.dumps(COMMAND)))
    edit(protocol, "VOCAB", str(len(read(protocol.parent / "tokenizer" / "tokenizer.json")["model"]["vocab"])))
    ec("fetch", "--protocol", protocol)
    ec("build-prompts")
    for arm in ("exact", "V", "K"):
        ec("capture", arm)
    windows = read(ec.run / "q/captures/pa/V.json")["windows"]
    assert len(windows) == 5
    for name, window in windows.items():
        teacher, ours = (load_file(ec.data / "rows/pa" / label / f"{name}.safetensors") for label in ("teacher", "V"))
        assert np.array_equal(teacher["logits"], ours["logits"]) and len(window["own_logprobs"]) == 8
    full, top = (read(ec.run / f"launches/{arm}-1.json") for arm in "VK")
    assert (full["mode"], top["mode"], top["observed"]["version"]) == ("capture", "serve", "vLLM 0.0.fake")
    assert list(full["observed"]["capture_hooks"]["patched"]) == [
        f"{V2_MODULE}.PromptLogprobsWorker.compute_prompt_logprobs"
    ]
    assert read(ec.run / "q/captures/top/K.json")["complete"]
