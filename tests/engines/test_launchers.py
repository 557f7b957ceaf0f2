"""`ec serve` and `ec capture` on the stand-in launchers, when things go wrong."""

import shutil
import stat
from pathlib import Path

import pytest
import requests
from gpu_study_support import FORK_IMAGE, OTHER_FORK_IMAGE, VLLM_IMAGE, files_holding
from support import read, wait_for

FORK = "glm53-flash-exl3-b12x-vllm"
ARMS = {
    "other-image": {"like": "V1", "env": {"IMAGE": OTHER_FORK_IMAGE}},
    "other-model": {"like": "V1", "settings": {"MODEL_PROFILE": "k4"}},
    "other-drafter": {"like": "V1", "settings": {"DRAFT_REVISION": "f" * 40}},
    "fewer-sequences": {"like": "V1", "settings": {"MAX_NUM_SEQS": 8}},
    "impatient": {"like": "V1", "ready_timeout_s": 1},
    "misspelt": {"like": "C1", "settings": {"POOL_TOKEN": 5}},
    "stock": {"engine": "vllm", "model": "k325-v1", "image": "stock-image", "gpus": "0,1"},
    "any-image": {
        "engine": "container",
        "model": "k325-v1",
        "image": "stock-image",
        "command": ["{model}", "--host", "{host}", "--port", "{port}"],
        "settings": {"served-model-name": "own"},
        "env": {"GREETING": "hello"},
    },
}


@pytest.fixture(scope="module")
def prepared(world, toy_k325, tmp_path_factory):
    protocol = world.protocol(
        "launches",
        toy_k325,
        ["panels.q2", "block_l", "block_t.contents.reasoning", "block_t.contents.json"],
        sources={"stock-image": {"kind": "image", "reference": VLLM_IMAGE}},
        arms=ARMS,
        panels={"pa": {"arms": ["C1", "V1", "stock"]}},
        comparisons=[],
    )
    (world.hub / "models--toy--dflash2" / "snapshots" / ("f" * 40)).mkdir()
    with world.docker() as docker:
        runner = world.ec(tmp_path_factory.mktemp("prepared"), docker)
        runner("fetch", "--protocol", protocol)
        runner("build-prompts")
    return runner


@pytest.fixture
def docker(world):
    with world.docker() as host:
        yield host


@pytest.fixture
def ec(world, prepared, docker, tmp_path):
    """A copy of the prepared run."""
    shutil.copytree(prepared.folder, tmp_path, symlinks=True, dirs_exist_ok=True)
    return world.ec(tmp_path, docker)


def saved_log(ec, arm):
    return (ec.data / "engines" / arm / "server-1.log").read_text()


def answers(ec):
    with requests.Session() as session:
        session.trust_env = False
        try:
            return session.get(f"http://127.0.0.1:{ec.env['EC_PORT']}/health").ok
        except requests.ConnectionError:
            return False


def test_the_fork_is_not_ready_when_http_first_answers(ec, docker):
    hold = ec.folder / "warming-up"
    hold.touch()
    docker.env["STANDIN_HOLD"] = str(hold)
    with ec.start("serve", "V1") as serve:
        wait_for(lambda: answers(ec))
        asked = docker.log_requests
        wait_for(lambda: docker.log_requests > asked + 2 or serve.poll() is not None)
        was_waiting = serve.poll() is None and not (ec.run / "launches").exists()
        hold.unlink()
        serve.communicate()
    assert was_waiting and serve.returncode == 0


def test_the_fork_is_ready_when_docker_calls_it_healthy(ec, docker):
    docker.env["STANDIN_HOLD"], docker.health = str(ec.folder), "healthy"
    ec("serve", "V1")
    assert b"container is ready" not in b"".join(docker.present[0].output)


def test_a_launch_that_takes_too_long_is_stopped(ec, docker):
    docker.env["STANDIN_HOLD"] = str(ec.folder)
    assert "was not ready after 1 s" in ec("serve", "impatient", status=3).err
    assert docker.present == []


def test_a_restart_loop_is_a_failure_with_its_log(ec, docker):
    docker.env["STANDIN_FAULT"] = "crash"
    err = ec("serve", "V1", status=3).err
    assert "keeps restarting" in err and "CUDA out of memory" in err
    assert docker.present == [] and "CUDA out of memory" in saved_log(ec, "V1")


def test_a_dead_coordinator_leaves_its_log_and_no_key(ec, docker):
    docker.env["STANDIN_FAULT"] = "crash"
    assert "panicked" in ec("serve", "C1", "--capture", status=3).err
    assert docker.present == [] and "panicked" in saved_log(ec, "C1")
    assert not (ec.data / "engines/C1/secrets").exists()


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ("other-image", f"not the pinned {FORK_IMAGE.partition('@')[2]}"),
        ("other-model", "not the pinned revision 0490d2f7"),
        ("other-drafter", "not the pinned bf582e4e"),
    ],
    ids=["image", "model", "drafter"],
)
def test_what_is_not_pinned_is_stopped(ec, docker, arm, message):
    assert message in ec("serve", arm, status=3).err
    assert len(docker.started) == 1 and docker.present == [] and not (ec.run / "launches").exists()


def test_a_setting_that_resolves_differently_is_reported_and_an_inherited_one_is_cleared(ec):
    inherited = {"CONTAINER_NAME": "stray", "DEBUG_ENV": "STRAY=1", "GPU_MEMORY_UTILIZATION": "0.5"}
    assert "--max-num-seqs = 8, not the declared 16" in ec("serve", "fewer-sequences", env=inherited).err
    launch = read(ec.run / "launches/fewer-sequences-1.json")
    assert launch["differences"] == [{"key": "--max-num-seqs", "declared": "16", "found": "8"}]
    assert "env.STRAY" not in launch["observed"]["settings"]


def test_cuteafd_inherits_nothing_and_its_dry_run_is_kept(ec, docker):
    (ec.folder / "key").write_text("stray\n")
    ec("serve", "C1", env={"SPARK_COUNT": "4", "SPARK_HOSTS": "stray", "API_KEY_FILE": str(ec.folder / "key")})
    observed = read(ec.run / "launches/C1-1.json")["observed"]
    assert "--api-key-file" not in observed["settings"] and "--enable-bench" not in observed["settings"]
    assert observed["dry_run"]["estimated_placement"] == {"pool_tokens": 4884992, "attention_placement": "context"}
    assert observed["infiniband_guard"] != Path("/dev/infiniband").exists()
    receipt = ec.data / "engines/C1" / f"dry-run-{observed['dry_run']['sha256'][:12]}.log"
    assert "POOL_TOKENS=auto -> " in receipt.read_text() and '"layers"' in receipt.read_text()


def test_a_config_that_the_launcher_refuses_starts_no_container(ec, docker):
    assert "unknown config key POOL_TOKEN" in ec("serve", "misspelt", "--capture", status=3).err
    assert docker.containers == [] and not (ec.data / "engines/misspelt/secrets").exists()


def test_the_key_is_private_while_it_lives_and_capture_mode_is_not_timed(ec, docker):
    url = ec("serve", "C1", "--capture").out.strip()
    [key_file] = (ec.data / "engines/C1/secrets").iterdir()
    key = key_file.read_text().strip()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (key_file, key_file.parent)] == [0o600, 0o700]
    assert "capture mode, whose timings would be wrong" in ec("block-t", "C1", status=2).err
    assert "capture mode, whose timings would be wrong" in ec("block-t", "C1", "--base-url", url, status=2).err
    ec("capture", "C1", "--panel", "pa")
    ec("serve", "--stop")
    assert len(docker.started) == 1 and docker.present == [] and files_holding(key, ec.folder) == []


def test_the_normal_server_is_restored_after_a_capture(ec, docker):
    ec("serve", "V1")
    ec("capture", "V1", "--panel", "pa")
    before, capturing, after = (container.config for container in docker.started)
    assert after == before and docker.present == docker.started[2:] and answers(ec)
    assert capturing["Cmd"] == before["Cmd"]
    added = set(capturing["HostConfig"]["Binds"]) - set(before["HostConfig"]["Binds"])
    assert {bind.partition(":")[2] for bind in added} == {"/kld-plugin:ro", "/kld-registry:ro", "/kld-out"}
    assert "PYTHONPATH=/kld-plugin:/opt/b12x:/usr/local/lib/python3.12/dist-packages" in capturing["Env"]
    assert list(ec.folder.glob("cache/git/*/.ec-*")) == []


def test_somebody_elses_container_is_left_until_it_stops_and_its_log_is_kept(
    ec, docker, world, prepared, tmp_path_factory
):
    ec("serve", "V1")
    folder = shutil.copytree(prepared.folder, tmp_path_factory.mktemp("other"), symlinks=True, dirs_exist_ok=True)
    other = world.ec(folder, docker)
    assert f"{FORK} is already running" in other("serve", "V1", status=3).err and answers(ec)
    docker.find(FORK).stop()
    other("serve", "V1")
    [earlier] = (other.data / "engines/V1").glob("earlier-*.log")
    assert "container is ready" in earlier.read_text()


def test_fidelity_records_that_disagree_with_ours_are_reported(ec, docker):
    docker.env["STANDIN_FAULT"] = "disagree"
    ec("capture", "C0", "--panel", "pb")
    assert "kl differs in 1 records" in ec("score", "--panel", "pb", status=1).err
    assert read(ec.run / "q/pb/pb-C0.validation.json")["pass"] is False


@pytest.mark.parametrize(
    ("fault", "message"),
    [("offline", "cannot download the reference"), ("missing", "1 missing"), ("other-tier", "ran quick")],
)
def test_a_fidelity_run_that_is_not_whole_is_refused(ec, docker, fault, message):
    docker.env["STANDIN_FAULT"] = fault
    assert message in ec("capture", "C0", "--panel", "pb", status=3).err
    assert docker.present == [] and list(ec.data.glob("engines/C0/dumps/*")) == []
    assert not (ec.run / "q/captures/pb/C0.json").exists()


def test_any_image_gets_its_gpus_mounts_and_a_loopback_port(ec, docker, world):
    ec("serve", "any-image")
    [container] = docker.present
    host = container.config["HostConfig"]
    assert host["PortBindings"] == {"8000/tcp": [{"HostIp": "127.0.0.1", "HostPort": ec.env["EC_PORT"]}]}
    assert host["Binds"] == [f"{world.hub}/models--toy--k325-v1:/model:ro"]
    assert [(request["Count"], request["Capabilities"]) for request in host["DeviceRequests"]] == [(-1, [["gpu"]])]
    assert container.config["Env"] == ["GREETING=hello"] and answers(ec)
    ec("serve", "--stop")
    assert docker.present == [] and "loading" in saved_log(ec, "any-image")


def test_stock_vllm_is_captured_in_its_container(ec, docker):
    ec("capture", "stock", "--panel", "pa")
    [container] = docker.started
    assert [request["DeviceIDs"] for request in container.config["HostConfig"]["DeviceRequests"]] == [["0", "1"]]
    capture = read(ec.run / "q/captures/pa/stock.json")
    assert capture["complete"] and capture["form"] == "full" and docker.present == []
