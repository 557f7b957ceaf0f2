"""A real llama-server in a container, on SmolLM2 from a Hub cache with shared blobs."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from docker_support import libraries_of, needs_docker
from gpu_study_support import as_the_hub_stores_it
from precision_support import sha256
from support import Ec, needs_cpu_extra, needs_program, read, wait_for

from enginecompare.runs.settings import hub_cache, load_settings
from enginecompare.sources.places import model_path
from enginecompare.workflow.opening import RunChoice, planned_run

pytestmark = [needs_docker, needs_cpu_extra, needs_program("llama-server", "conda-forge's llama.cpp")]
REVISION = "1" * 40
PROTOCOL = """
format = 1
title = "llama-server in a container"
extends = "cpu-demo"
without = ["panels", "comparisons", "block_t", "block_l"]
sources.image = {{ kind = "image", reference = "{image}" }}
sources.weights = {{ kind = "hf-model", repo = "local/smol", revision = "{revision}", sha256."q8.gguf" = "{sha256}" }}

[arms.boxed]
engine = "container"
image = "image"
model = "weights"
gpus = "none"
command = ["--model", "{{model}}", "--host", "{{host}}", "--port", "{{port}}"]
# Batches this small need no BLAS library, which would make the image five times as large.
settings = {{ ubatch-size = 16, parallel = 2, ctx-size = 4096, alias = "smol" }}

[block_t]
arms = ["boxed"]
lengths = [128]
levels = [1, 2]
replicates = 1
max_tokens = 8
contents.prose = {{ tasks = ["t-prose"] }}

[block_l]
arms = ["boxed"]
contents.prose = {{ tasks = ["t-prose"] }}
stages.L1 = {{ cap = 32, workers = 2, prompts = 2 }}
"""


@pytest.fixture(scope="module")
def study(daemon, tmp_path_factory):
    folder, program = tmp_path_factory.mktemp("llama"), Path(shutil.which("llama-server")).resolve()
    Ec(folder, cache=load_settings({}).cache_dir)("fetch", "--only", "gguf-q8,smollm2-tokenizer")
    snapshot = folder / "hf/hub/models--local--smol/snapshots" / REVISION
    snapshot.mkdir(parents=True)
    shutil.copy(model_path(planned_run(RunChoice(folder / "run")), "gguf-q8"), snapshot / "q8.gguf")
    as_the_hub_stores_it(snapshot / "q8.gguf")
    tokenizer = "models--HuggingFaceTB--SmolLM2-135M-Instruct"
    (folder / "hf/hub" / tokenizer).symlink_to(hub_cache() / tokenizer)
    files = {str(program): program} | libraries_of([program])
    image = daemon.image(files, f"ENTRYPOINT {json.dumps([str(program)])}")
    pins = {"image": image, "revision": REVISION, "sha256": sha256(snapshot / "q8.gguf")}
    (folder / "protocol.toml").write_text(PROTOCOL.format_map(pins))
    return folder


@pytest.fixture
def ec(study, daemon, started, tmp_path):
    runner = daemon.admit(Ec(tmp_path, cache=load_settings({}).cache_dir))
    runner.env["HF_HOME"] = str(study / "hf")
    return runner


def test_blocks_t_and_l_share_one_container_which_is_gone_afterwards(ec, study, daemon, started):
    assert ec("run", "--protocol", study, "--json").json["failures"] == []
    assert len(started()) == 1 and daemon.present == []
    batches = read(ec.run / "t/boxed-block-t.json")["batches"]
    requests = [request for batch in batches for group in batch["groups"] for request in group]
    assert {request["prompt_tokens"] for request in requests} == {128}
    assert all(request["decode_tok_s"] > 0 for request in requests)
    assert len(read(ec.run / "l/boxed-analysis.json")["results"]) == 2
    assert "model loaded" in (ec.data / "engines/boxed/server-1.log").read_text()


def test_it_listens_on_loopback_alone_and_a_killed_run_goes_on_with_it(ec, study, daemon, started):
    with ec.start("run", "--protocol", study) as killed:
        wait_for(lambda: list(ec.run.glob("t/boxed-block-t.json*")))
        killed.send_signal(signal.SIGKILL)
    [container] = daemon.present
    assert container.ports == {"8000/tcp": [{"HostIp": "127.0.0.1", "HostPort": ec.env["EC_PORT"]}]}
    assert "Using the server of arm boxed" in ec("run").err
    assert len(started()) == 1 and daemon.present == []
