"""`ec doctor`: each failure comes with its remedy."""

import shutil
import socket

import pytest
from docker_api import IMAGE_IS_THERE, FakeDocker
from gpu_study_support import as_the_hub_stores_it
from support import STANDINS, TOY_BLOCK_T, edit, runnable, toy_study

from enginecompare.workflow import doctor
from enginecompare.workflow.opening import RunChoice, planned_run


def remedies(result):
    return {check["needs"]: check["remedy"] for check in result.json["checks"] if not check["ok"]}


def test_a_bare_host(ec, world, toy_k325):
    protocol = world.protocol("too-large", toy_k325, sources={"k325-v1": {"size_bytes": 10**18}})
    env = {"HF_HOME": str(ec.folder / "hf"), "PATH": str(ec.folder), "PYTHONPATH": str(STANDINS / "nvml")}
    with socket.create_server(("127.0.0.1", int(ec.env["EC_PORT"]))):
        failed = remedies(ec("doctor", "--protocol", protocol, "--json", status=1, env=env))
    expected = {
        "2 GPUs of 90 GB": "Stand-in GPU",
        "nothing else on GPU 0": "a graphics client with 300 MiB",
        "a Docker daemon": "Start the daemon",
        **{f"the program {name}": "PATH" for name in ("git", "bash", "docker", "python3", "curl", "nvidia-smi")},
        "port ": "EC_PORT",
        " sources": "ec fetch",
        "for downloads in": "HF_HOME",
        "disk for vllm-image": "No size is stated",
        "a sandbox": "bubblewrap",
    }
    for what, remedy in expected.items():
        assert [remedy in found for need, found in failed.items() if what in need] == [True], what
    assert len(failed) == len(expected) and not ec.run.exists()


def test_a_missing_llama_server_is_found_before_any_launch(ec):
    protocol = toy_study(ec, TOY_BLOCK_T)
    edit(protocol, 'engine = "toy", settings = { noise = 0.05, seed = 1 }', 'engine = "llama-server", model = "texts"')
    failed = remedies(ec("doctor", "--protocol", protocol, "--json", status=1, env={"PATH": str(ec.folder)}))
    assert "llama-server@" in failed["the program llama-server"]


def test_a_disk_too_small_for_k4_fails(ec, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(ec.folder / "hf"))
    monkeypatch.setenv("DOCKER_HOST", ec.env["DOCKER_HOST"])
    monkeypatch.setattr(doctor, "free_bytes", lambda folder: 80 * 10**9)

    def unmet(protocol):
        run = planned_run(RunChoice(ec.run, protocol, {"cache_dir": ec.folder, "data_dir": ec.folder}))
        return [need.what for need in doctor.examine_host(run) if not need.met]

    assert any(what.startswith("202 GB for downloads") for what in unmet("glm53-k4-r2"))
    assert any(what.startswith("disk for") and "k4" in what for what in unmet(runnable(ec.folder, "glm53-k4")))


@pytest.mark.parametrize("engine", ["container", "vllm"])
@pytest.mark.thorough
def test_a_model_whose_files_do_not_resolve_in_the_container_fails(ec, engine):
    protocol, snapshot = toy_study(ec, TOY_BLOCK_T), ec.folder / "hub/models--a--b/snapshots/1"
    snapshot.mkdir(parents=True)
    (snapshot / "model.safetensors").write_text("weights")
    as_the_hub_stores_it(snapshot / "model.safetensors")
    arm = f'engine = "{engine}", model = "weights", image = "image", gpus = "none"'
    edit(protocol, 'engine = "toy", settings = { noise = 0.05, seed = 1 }', arm)
    with protocol.open("a") as file:
        print(f'[sources.image]\nkind = "image"\nreference = "sha256:{"0" * 64}"', file=file)
        print('[sources.weights]\nkind = "local"\npath = "../hub/models--a--b/snapshots/1"', file=file)
    need = "the files of arm fine inside its container"
    assert need not in remedies(ec("doctor", "--protocol", protocol, "--json", status=1))
    for target in (protocol, "../../../../study/protocol.toml", "../../../models--a--b/snapshots/1/model.safetensors"):
        (snapshot / "extra.json").unlink(missing_ok=True)
        (snapshot / "extra.json").symlink_to(target)
        assert (snapshot / "extra.json").exists()
        assert "extra.json: a link to" in remedies(ec("doctor", "--protocol", protocol, "--json", status=1))[need]


def test_a_daemon_without_the_toolkit_or_cdi(world, toy_k325, tmp_path):
    with FakeDocker({"GET /info": (200, {"Runtimes": {"runc": {}}})}) as docker:
        env = {"PATH": str(tmp_path), "DOCKER_HOST": docker.host}
        failed = remedies(world.ec(tmp_path)("doctor", "--protocol", toy_k325, "--json", status=1, env=env))
    assert "nvidia-ctk runtime configure" in failed["the NVIDIA container toolkit"]
    assert "--cdi.enabled" in failed["NVIDIA CDI specifications"] and "a Docker daemon" not in failed


@pytest.mark.thorough
def test_a_host_passes_once_the_remedy_is_applied(world, toy_k325, tmp_path):
    protocol = world.protocol("no-gpu", toy_k325, ["block_t", "block_l", "panels.q2"], gpus=0, comparisons=[])
    info = {"Runtimes": {"runc": {}, "nvidia": {}}, "CDISpecDirs": [str(tmp_path)]}
    (tmp_path / "docker").symlink_to(shutil.which("false"))
    with FakeDocker({"GET /info": (200, info), **IMAGE_IS_THERE}) as docker:
        ec = world.ec(tmp_path)
        ec.env |= {"DOCKER_HOST": docker.host, "PATH": f"{tmp_path}:{ec.env['PATH']}"}
        ec("fetch", "--protocol", protocol)
        ec("build-prompts")
        assert remedies(ec("doctor", "--json", status=1)) == {
            "NVIDIA CDI specifications": f"Run `nvidia-ctk cdi generate --output={tmp_path}/nvidia.yaml` as root."
        }
        (tmp_path / "nvidia.yaml").touch()
        assert "for rows, or" in (out := ec("doctor").out) and "jq" not in out
        [launcher] = tmp_path.glob("cache/git/*/run.sh")
        launcher.write_text("jq .plan")
        assert "the program jq" in ec("doctor", status=None).out
