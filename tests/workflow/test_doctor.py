"""`ec doctor`: each failure comes with its remedy."""

import socket

from support import STANDINS, TOY_BLOCK_T, edit, toy_study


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
        "a sandbox": "bubblewrap",
    }
    for what, remedy in expected.items():
        assert [remedy in found for need, found in failed.items() if what in need] == [True], what
    assert len(failed) == len(expected) and not ec.run.exists()


def test_a_missing_llama_server_is_found_before_any_launch(ec):
    protocol = toy_study(ec, TOY_BLOCK_T)
    edit(protocol, 'engine = "toy", settings = { noise = 0.05, seed = 1 }', 'engine = "llama-server", model = "texts"')
    failed = remedies(ec("doctor", "--protocol", protocol, "--json", status=1, env={"PATH": str(ec.folder)}))
    assert "conda-forge" in failed["the program llama-server"]


def test_a_daemon_without_the_toolkit_or_cdi(world, toy_k325, tmp_path):
    with world.docker() as docker:
        docker.info = {"Runtimes": {"runc": {}}}
        ec = world.ec(tmp_path, docker)
        failed = remedies(ec("doctor", "--protocol", toy_k325, "--json", status=1, env={"PATH": str(tmp_path)}))
    assert "nvidia-ctk runtime configure" in failed["the NVIDIA container toolkit"]
    assert "--cdi.enabled" in failed["NVIDIA CDI specifications"] and "a Docker daemon" not in failed


def test_a_host_passes_once_the_remedy_is_applied(world, toy_k325, tmp_path):
    protocol = world.protocol("no-gpu", toy_k325, ["block_t", "block_l"], gpus=0, comparisons=[])
    with world.docker() as docker:
        docker.info["CDISpecDirs"] = [str(tmp_path)]
        ec = world.ec(tmp_path, docker)
        ec("fetch", "--protocol", protocol)
        ec("build-prompts")
        assert remedies(ec("doctor", "--json", status=1)) == {
            "NVIDIA CDI specifications": f"Run `nvidia-ctk cdi generate --output={tmp_path}/nvidia.yaml` as root."
        }
        (tmp_path / "nvidia.yaml").touch()
        assert "for rows, or" in ec("doctor").out
