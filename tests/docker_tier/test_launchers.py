"""`ec serve` and `ec capture` on the stand-in launchers and a real daemon, above all when things go wrong."""

import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests
from docker_support import needs_docker
from gpu_study_support import files_holding
from support import read, wait_for

from enginecompare.engines.cuteafd import launcher

pytestmark = needs_docker


@pytest.fixture(scope="module")
def prepared(world, toy_k325, images, tmp_path_factory):
    arms = {
        "other-image": {"like": "V1", "env": {"IMAGE": images["healthy-image"]}},
        "healthy": {"like": "V1", "image": "healthy-image"},
        "other-model": {"like": "V1", "settings": {"MODEL_PROFILE": "k4"}},
        "other-drafter": {"like": "V1", "settings": {"DRAFT_REVISION": "f" * 40}},
        "fewer-sequences": {"like": "V1", "settings": {"MAX_NUM_SEQS": 8}},
        "impatient": {"like": "V1", "ready_timeout_s": 3},
        "misspelt": {"like": "C1", "settings": {"POOL_TOKEN": 5}},
        "stock": {"engine": "vllm", "model": "k325-v1", "image": "vllm-image", "gpus": "none"},
    }
    protocol = world.protocol(
        "launches",
        toy_k325,
        ["panels.q2", "block_l", "block_t.contents.reasoning", "block_t.contents.json"],
        sources={"healthy-image": {"kind": "image", "reference": images["healthy-image"]}},
        arms=arms,
        panels={"pa": {"arms": ["C1", "V1", "stock", "healthy"]}},
        comparisons=[],
    )
    (world.hub / "models--toy--dflash2" / "snapshots" / ("f" * 40)).mkdir()
    runner = world.ec(tmp_path_factory.mktemp("prepared"))
    runner("fetch", "--protocol", protocol)
    runner("build-prompts")
    return runner


@pytest.fixture
def ec(world, prepared, started, tmp_path):
    """A copy of the prepared run."""
    shutil.copytree(prepared.folder, tmp_path, symlinks=True, dirs_exist_ok=True)
    return world.ec(tmp_path)


def saved_log(ec, arm):
    return (ec.data / "engines" / arm / "server-1.log").read_text()


def answers(ec):
    with requests.Session() as session:
        session.trust_env = False
        try:
            return session.get(f"http://127.0.0.1:{ec.env['EC_PORT']}/health").ok
        except requests.ConnectionError:
            return False


def test_the_fork_is_not_ready_when_http_first_answers(ec, world):
    with world.fault("hold"):
        serve = ec.start("serve", "V1")
        wait_for(lambda: answers(ec))
        time.sleep(2)
        was_waiting = serve.poll() is None and not (ec.run / "launches").exists()
    serve.communicate()
    assert was_waiting and serve.returncode == 0


def test_the_fork_is_ready_when_docker_calls_it_healthy(ec, world, daemon):
    with world.fault("hold"):
        ec("serve", "healthy")
        assert b"container is ready" not in daemon.present[0].logs()


def test_a_launch_that_takes_too_long_is_stopped(ec, world, daemon):
    with world.fault("hold"):
        assert "was not ready after 3 s" in ec("serve", "impatient", status=3).err
    assert daemon.present == []


def test_a_restart_loop_is_a_failure_with_its_log(ec, world, daemon):
    with world.fault("crash"):
        err = ec("serve", "V1", status=3).err
    assert "keeps restarting" in err and "CUDA out of memory" in err
    assert daemon.present == [] and "CUDA out of memory" in saved_log(ec, "V1")


def test_a_dead_coordinator_leaves_its_log_and_no_key(ec, world, daemon):
    with world.fault("crash"):
        assert "panicked" in ec("serve", "C1", "--capture", status=3).err
    assert daemon.present == [] and "panicked" in saved_log(ec, "C1")
    assert not (ec.data / "engines/C1/secrets").exists()


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ("other-image", "not the pinned sha256:"),
        ("other-model", "not the pinned revision 0490d2f7"),
        ("other-drafter", "not the pinned bf582e4e"),
    ],
    ids=["image", "model", "drafter"],
)
def test_what_is_not_pinned_is_stopped(ec, daemon, started, arm, message):
    assert message in ec("serve", arm, status=3).err
    assert len(started()) == 1 and daemon.present == [] and not (ec.run / "launches").exists()


def test_a_setting_that_resolves_differently_is_reported_and_an_inherited_one_is_cleared(ec):
    inherited = {"CONTAINER_NAME": "stray", "DEBUG_ENV": "STRAY=1", "GPU_MEMORY_UTILIZATION": "0.5"}
    assert "--max-num-seqs = 8, not the declared 16" in ec("serve", "fewer-sequences", env=inherited).err
    launch = read(ec.run / "launches/fewer-sequences-1.json")
    assert launch["differences"] == [{"key": "--max-num-seqs", "declared": "16", "found": "8"}]
    assert "env.STRAY" not in launch["observed"]["settings"]


def test_the_forks_own_launcher_would_find_no_weights(world, images, started, daemon, ec):
    settings = {"MODEL_PROFILE": "k325", "IMAGE": images["vllm-image"], "PORT": f"127.0.0.1:{ec.env['EC_PORT']}"}
    env = ec.env | settings | {"CACHE_DIR": str(ec.folder / "kernels")}
    subprocess.run(["bash", world.folder / "vllm-fork-v0.9.0/start.sh"], env=env, check=True, capture_output=True)
    wait_for(lambda: b"FileNotFoundError" in daemon.present[0].logs())


def test_cuteafd_inherits_nothing_and_its_dry_run_is_kept(ec):
    (ec.folder / "key").write_text("stray\n")
    ec("serve", "C1", env={"SPARK_COUNT": "4", "SPARK_HOSTS": "stray", "API_KEY_FILE": str(ec.folder / "key")})
    observed = read(ec.run / "launches/C1-1.json")["observed"]
    assert "--api-key-file" not in observed["settings"] and "--enable-bench" not in observed["settings"]
    assert observed["dry_run"]["estimated_placement"] == {"pool_tokens": 4884992, "attention_placement": "context"}
    assert observed["infiniband_guard"] != Path("/dev/infiniband").exists()
    receipt = ec.data / "engines/C1" / f"dry-run-{observed['dry_run']['sha256'][:12]}.log"
    assert "POOL_TOKENS=auto -> " in receipt.read_text() and '"layers"' in receipt.read_text()


def test_without_the_guard_docker_refuses_a_host_that_lacks_infiniband(ec, world, images, tmp_path, monkeypatch):
    checkout = shutil.copytree(world.folder / "cuteafd-v3.0.1", tmp_path / "checkout")
    settings = {"MODEL_ID": "toy/k325-v1", "MODEL_REVISION": world.snapshot("k325-v1").name, "SPARK_COUNT": 0}
    settings |= {"ADDR": f"127.0.0.1:{ec.env['EC_PORT']}", "COORDINATOR_DOCKER_INFERENCE": images["cuteafd-image"]}
    (checkout / "config").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))

    def starts():
        command = ["./run.sh", "--config", "config", "--restart"]
        return subprocess.run(command, cwd=checkout, env=ec.env, capture_output=True).stdout.startswith(b"API ready at")

    assert starts() == launcher.DEVICE.exists()
    monkeypatch.setattr(launcher, "DEVICE", tmp_path / "infiniband")
    assert launcher.guard_infiniband(checkout) and starts()


def test_a_config_that_the_launcher_refuses_starts_no_container(ec, started):
    assert "unknown config key POOL_TOKEN" in ec("serve", "misspelt", "--capture", status=3).err
    assert started() == [] and not (ec.data / "engines/misspelt/secrets").exists()


def test_the_key_is_private_while_it_lives_and_capture_mode_is_not_timed(ec, daemon, started):
    url = ec("serve", "C1", "--capture").out.strip()
    [key_file] = (ec.data / "engines/C1/secrets").iterdir()
    key = key_file.read_text().strip()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (key_file, key_file.parent)] == [0o600, 0o700]
    assert "capture mode, whose timings would be wrong" in ec("block-t", "C1", status=2).err
    assert "capture mode, whose timings would be wrong" in ec("block-t", "C1", "--base-url", url, status=2).err
    ec("capture", "C1", "--panel", "pa")
    ec("serve", "--stop")
    assert len(started()) == 1 and daemon.present == [] and files_holding(key, ec.folder) == []


def test_a_pool_that_cannot_hold_the_cells_is_refused_before_any_request(ec, world, daemon):
    with world.fault("small pool"):
        err = ec("block-t", "C1", status=3).err
    assert "its KV pool holds 3,000 tokens, and prose at 2,048 tokens x 2 needs 4,112" in err
    assert daemon.present == [] and not (ec.run / "t").exists()


def test_the_normal_server_is_restored_after_a_capture_with_its_kernels_cached(ec, daemon):
    ec("serve", "V1")
    ec("capture", "V1", "--panel", "pa")
    before, capturing, after = (read(ec.run / f"launches/V1-{number}.json")["observed"] for number in (1, 2, 3))
    assert after["settings"] == before["settings"] and len(daemon.present) == 1 and answers(ec)
    added = set(capturing["mounts"]) - set(before["mounts"])
    assert {bind.partition(":")[2] for bind in added} == {"/kld-plugin:ro", "/kld-registry:ro", "/kld-out"}
    assert capturing["settings"]["env.PYTHONPATH"] == "/kld-plugin:/opt/b12x:/usr/local/lib/python3.12/dist-packages"
    assert "kernels are compiled" in saved_log(ec, "V1")
    assert "kernels are cached" in (ec.data / "engines/V1/server-2.log").read_text()
    ec("serve", "--stop")
    assert list(ec.folder.glob("cache/git/*/.ec-*")) == []


def test_prune_deletes_what_the_container_wrote_as_another_user(ec, started):
    ec("serve", "V1")
    ec("serve", "--stop")
    cache, command = (
        ec.folder / "cache/engine-caches/vllm-fork",
        [sys.executable, "-m", "enginecompare", "prune", "--only", "kernels"],
    )
    assert (cache / "triton/kernel.cubin").stat().st_uid == 0
    if os.geteuid() == 0:  # be as powerless against the files as an operator is
        os.chown(cache / "triton", 4321, 4321)
        command = ["setpriv", "--bounding-set=-dac_override,-fowner", *command]
    done = subprocess.run([*command, "--yes"], env=ec.env, cwd=ec.folder, capture_output=True, text=True)
    assert done.stdout.startswith("Deleted kernels") and not cache.exists(), done.stderr
    assert len(started()) == 2


def test_somebody_elses_container_is_left_until_it_stops_and_its_log_is_kept(
    ec, daemon, world, prepared, tmp_path_factory
):
    ec("serve", "V1")
    [container] = daemon.present
    folder = shutil.copytree(prepared.folder, tmp_path_factory.mktemp("other"), symlinks=True, dirs_exist_ok=True)
    other = world.ec(folder)
    for _ in range(2):  # a refusal must not pass for a launch that was cut short
        assert f"{container.name} is already running" in other("serve", "V1", status=3).err and answers(ec)
    container.stop()
    other("serve", "V1")
    [earlier] = (other.data / "engines/V1").glob("earlier-*.log")
    assert "container is ready" in earlier.read_text()
    ec("serve", "--stop")
    assert answers(other)


@pytest.mark.parametrize("is_recorded", [True, False])
def test_the_container_of_a_killed_ec_is_stopped_by_the_next(ec, world, daemon, is_recorded):
    with world.fault("hold"), ec.start("block-t", "V1") as killed:
        wait_for(lambda: answers(ec))
        killed.send_signal(signal.SIGKILL)
    [left], state = daemon.present, ec.data / "servers/V1.json"
    if not is_recorded:  # as if the kill had come a moment after the launcher was started
        state.rename(state.with_suffix(".starting"))
    ec("serve", "C1")
    assert left not in daemon.present and len(daemon.present) == 1 and "loading" in saved_log(ec, "V1")


def test_fidelity_records_that_disagree_with_ours_are_reported(ec, world):
    with world.fault("disagree"):
        ec("capture", "C0", "--panel", "pb")
    assert "kl differs in 1 records" in ec("score", "--panel", "pb", status=1).err
    assert read(ec.run / "q/pb/pb-C0.validation.json")["pass"] is False


@pytest.mark.parametrize(
    ("fault", "message"),
    [("offline", "cannot download the reference"), ("missing", "1 missing"), ("other-tier", "ran quick")],
)
def test_a_fidelity_run_that_is_not_whole_is_refused(ec, world, daemon, fault, message):
    with world.fault(fault):
        assert message in ec("capture", "C0", "--panel", "pb", status=3).err
    assert daemon.present == [] and list(ec.data.glob("engines/C0/dumps/*")) == []
    assert not (ec.run / "q/captures/pb/C0.json").exists()


def test_stock_vllm_is_captured_in_its_container(ec, daemon):
    ec("capture", "stock", "--panel", "pa")
    capture = read(ec.run / "q/captures/pa/stock.json")
    assert capture["complete"] and capture["form"] == "full" and daemon.present == []
