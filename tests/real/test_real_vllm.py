"""The capture plugin and the top-k capture in a real vLLM, against transformers.

Opt in with EC_TEST_VLLM_PYTHON, the interpreter of an environment that holds a CPU build of vLLM.
"""

import json
import os
import shutil
import subprocess
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import platformdirs
import pytest
from docker_support import needs_docker
from safetensors.numpy import load_file
from scipy.special import log_softmax
from support import Ec, needs, read

from enginecompare.engines.adapter import Endpoint
from enginecompare.engines.http import call

PYTHON = os.environ.get("EC_TEST_VLLM_PYTHON")
pytestmark = [pytest.mark.vllm, needs(PYTHON, "needs EC_TEST_VLLM_PYTHON")]

PROTOCOL = """
extends = "cpu-demo"
without = ["block_t", "block_l", "comparisons", "panels.pb", "panels.q2", "panels.decode", "panels.pa.passes"]
panels.pa = { arms = ["V"], documents = ["pep287", "policies", "nodes", "references"], lengths = [256] }
panels.top20 = { arms = ["V"], documents = ["pep287", "policies", "nodes", "references"], lengths = [256] }

[arms.V]
engine = "vllm"
model = "smollm2"
command = [PYTHON, "-m", "vllm.entrypoints.openai.api_server", "--model", "{model}"]
ready_timeout_s = 900

[arms.V.settings]
dtype = "float32"
enforce-eager = true
max-model-len = 512
max-num-seqs = 4
max-num-batched-tokens = 160
long-prefill-token-threshold = 60

[arms.V.env]
VLLM_NO_USAGE_STATS = "1"
VLLM_HOST_IP = "127.0.0.1"
GLOO_SOCKET_IFNAME = "lo"
VLLM_CPU_KVCACHE_SPACE = "1"
VLLM_CPU_OMP_THREADS_BIND = "nobind"
"""
SYSTEM_FOLDERS = (
    "/bin",
    "/lib",
    "/lib64",
    "/usr/bin",
    "/usr/lib64",
    f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}",
)
HOOKS = {"v1": "GPUModelRunner._get_prompt_logprobs_dict", "v2": "PromptLogprobsWorker.compute_prompt_logprobs"}
# The V2 runner is written in Triton. Where Triton has no CPU backend, its interpreter can run those kernels, once vLLM
# has been told that there is one.
AS_CPU_BACKEND = """
from types import SimpleNamespace
from triton.backends import backends
backends["cpu"] = SimpleNamespace(driver=SimpleNamespace(is_active=lambda: False), compiler=None)
"""


def runner_environment(runner, folder):
    if runner == "v1":
        return {"VLLM_USE_V2_MODEL_RUNNER": "0"}
    asked = [PYTHON, "-c", "from triton.backends import backends; print(*backends)"]
    backends = subprocess.run(asked, capture_output=True, text=True, check=False).stdout.split()
    if not backends:
        pytest.skip("the V2 runner needs Triton beside vLLM")
    if "cpu" in backends:
        return {"VLLM_USE_V2_MODEL_RUNNER": "1"}
    (folder / "sitecustomize.py").write_text(AS_CPU_BACKEND)
    return {"VLLM_USE_V2_MODEL_RUNNER": "1", "TRITON_INTERPRET": "1", "PYTHONPATH": str(folder)}


@contextmanager
def other_requests(ec):
    """Whenever a window is registered, a request that decodes and one that wants prompt log-probs join it."""
    endpoint, registry = Endpoint(url=f"http://127.0.0.1:{ec.env['EC_PORT']}"), ec.data / "engines/V/capture/registry"
    bodies = [
        {"prompt": [7, 8, 9], "max_tokens": 5, "ignore_eos": True},
        {"prompt": list(range(100, 190)), "max_tokens": 1, "prompt_logprobs": 2},
    ]
    done, seen, sent = threading.Event(), set(), []

    def watch():
        while not done.wait(0.001):
            if new := set(registry.glob("*.json")) - seen:
                seen.update(new)
                for body in bodies:
                    request = body | {"model": "V", "temperature": 0}
                    sent.append(pool.submit(call, endpoint, "/v1/completions", request, 600))

    with ThreadPoolExecutor(5) as pool:
        watcher = pool.submit(watch)
        try:
            yield
        finally:
            done.set()
        for future in [watcher, *sent]:
            future.result()


@pytest.fixture(scope="module", params=HOOKS)
def captured(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    env = runner_environment(request.param, tmp_path_factory.mktemp("site"))
    (folder / "study").mkdir()
    variables = "".join(f"{name} = {json.dumps(value)}\n" for name, value in env.items())
    (folder / "study" / "protocol.toml").write_text(PROTOCOL.replace("PYTHON", json.dumps(PYTHON)) + variables)
    ec = Ec(folder, cache=platformdirs.user_cache_path("enginecompare"))
    ec.runner = request.param
    ec("fetch", "--protocol", "study")
    ec("build-prompts")
    try:
        ec("serve", "V", "--capture")
        with other_requests(ec):
            ec("capture", "V")
    finally:
        ec.stop_servers()
    ec("capture", "HF-F32")
    ec("score")
    yield ec
    shutil.rmtree(ec.data / "rows")


def record(ec, panel):
    return read(ec.run / "q" / "captures" / panel / "V.json")


def log_probs(ec, panel, label, window):
    logits = load_file(ec.data / "rows" / panel / label / f"{window}.safetensors")["logits"]
    assert logits.dtype == np.float32
    return log_softmax(logits.astype(np.float64), axis=1)


def divergences_of(ec, title):
    divergences = []
    for window in record(ec, "pa")["windows"]:
        teacher, ours = (log_probs(ec, "pa", label, window) for label in ("teacher", "V"))
        divergences += list((np.exp(teacher) * (teacher - ours)).sum(axis=1))
    print(f"{title}: KL mean {np.mean(divergences):.2g}, max {max(divergences):.2g}")
    assert len(divergences) == 4 * 255
    return divergences


def test_full_rows_match_transformers(captured):
    assert max(divergences_of(captured, captured.runner)) < 1e-8


def test_prefill_was_chunked_and_shared_its_batches(captured):
    windows = list(record(captured, "pa")["windows"].values())
    for window in windows:
        shown = ("chunk_lens", "steps_with_other_requests", "steps_behind_other_rows", "chosen_max_abs_diff")
        print(captured.runner, {key: window[key] for key in shown})
        assert window["receipt"]["hook"].endswith(HOOKS[captured.runner])
        assert len(window["chunk_lens"]) >= 3 and sum(window["chunk_lens"]) == 256
    assert all(window["steps_with_other_requests"] for window in windows)
    # V1 takes logits in the order of arrival, which the test does not control.
    assert captured.runner == "v1" or any(window["steps_behind_other_rows"] for window in windows)


def test_top_rows_match_transformers(captured):
    differences = []
    for window in record(captured, "top20")["windows"]:
        teacher = log_probs(captured, "top20", "teacher", window)
        top = load_file(captured.data / "rows" / "top20" / "V" / f"{window}.safetensors")
        assert top["top_ids"].shape == (255, 20)
        differences.append(
            np.abs(np.take_along_axis(teacher, top["top_ids"].astype(int), 1) - top["top_logprobs"]).max()
        )
        assert np.abs(np.sort(teacher)[:, :-21:-1] - top["top_logprobs"]).max() < 1e-3
    print(f"{captured.runner}: top-20 log-probs differ by at most {max(differences):.2g}")
    assert max(differences) < 1e-3


@needs_docker
def test_the_plugin_gives_the_same_rows_inside_a_container(daemon, tmp_path):
    """The image holds the interpreter, the system's libraries and the whole of vLLM's environment, but no compiler."""
    environment = Path(PYTHON).parents[1]
    asked = subprocess.run([PYTHON, "-c", "import sys; print(sys.base_prefix)"], capture_output=True, text=True)
    folders = [str(environment), asked.stdout.strip(), *filter(os.path.exists, SYSTEM_FOLDERS)]
    with subprocess.Popen(["tar", "-cP", *folders], stdout=subprocess.PIPE) as archive:
        image = daemon.image_of(
            archive.stdout, "ENV PATH=/usr/bin USER=root HOME=/tmp TORCHDYNAMO_DISABLE=1", "WORKDIR /tmp"
        )
    protocol = PROTOCOL.replace("PYTHON", json.dumps(PYTHON)).replace(
        "[arms.V]", '[arms.V]\nimage = "cpu"\ngpus = "none"'
    )
    (tmp_path / "protocol.toml").write_text(
        f'sources.cpu = {{ kind = "image", reference = "{image}" }}{protocol}VLLM_USE_V2_MODEL_RUNNER = "0"\n'
    )
    ec = daemon.admit(Ec(tmp_path, cache=platformdirs.user_cache_path("enginecompare")))
    ec("fetch", "--protocol", tmp_path)
    ec("build-prompts")
    for arm in ("V", "HF-F32"):
        ec("capture", arm, "--panel", "pa")
    assert max(divergences_of(ec, "v1, in a container")) < 1e-8
    assert daemon.present == []
