"""The gates on the machine's memory, and an arm's own patience."""

import os

import pytest
from scripted_server import ScriptedServer, steady
from support import STANDINS, TOY_BLOCK_L, prepared, read

from enginecompare.client import telemetry
from enginecompare.engines.adapter import Endpoint


@pytest.mark.parametrize(("holder", "status"), [("theirs", 0), ("ours", 1)])
@pytest.mark.thorough
def test_a_full_gpu_closes_the_gate_only_of_the_arm_that_is_on_it(ec, holder, status):
    prepared(ec, TOY_BLOCK_L)
    env = {"PYTHONPATH": os.pathsep.join(map(str, [STANDINS / "nvml", STANDINS])), "STANDIN_GPU": holder}
    assert ("GPU 0 was more than" in ec("block-l", "fine", env=env, status=status).err) == bool(status)


@pytest.mark.parametrize(
    ("url", "declared", "watched"),
    [("127.0.0.1", "all", [0, 1]), ("127.0.0.1", "1", [1]), ("127.0.0.1", "none", []), ("example.invalid", "all", [])],
)
def test_only_the_gpus_that_an_arm_may_use_are_watched(monkeypatch, url, declared, watched):
    gpus = [telemetry.Gpu(index=index, throttled=[], foreign=[]) for index in range(2)]
    monkeypatch.setattr(telemetry, "read_gpus", lambda pids: gpus)
    monkeypatch.setattr(telemetry, "optional_text", lambda endpoint, route: None)
    with telemetry.Telemetry(Endpoint(url=f"http://{url}:1"), None, declared).watching() as watch:
        [sample] = watch.samples
    assert [gpu.index for gpu in sample.gpus] == watched
    assert (sample.host_available_mib is None) == (url == "example.invalid")


@pytest.mark.thorough
def test_a_host_that_is_short_of_memory_stops_the_stage_until_it_is_tried_again(ec):
    block = TOY_BLOCK_L.replace("workers = 2", 'workers = 2, gates = ["host"]') + "min_host_memory_gib = 1e6\n"
    protocol = prepared(ec, block)
    assert "under the 1e+06 GiB required" in ec("block-l", "fine", status=1).err
    [stage] = read(ec.run / "l/fine-block-l.json")["stages"]
    assert (stage["requests"], len(stage["not_started"]), stage["gates_checked"]) == ([], 2, ["host"])
    protocol.write_text(protocol.read_text().replace("1e6", "0.001"))
    ec("freeze", protocol.parent, "--amend", "A smaller host")
    ec("block-l", "fine", "--redo", "failed")
    assert [stage["gate"] for stage in read(ec.run / "l/fine-block-l.json")["stages"]] == ["open", "open"]


@pytest.mark.thorough
def test_an_arm_may_be_allowed_a_longer_silence(ec):
    prepared(ec, TOY_BLOCK_L, "idle_timeout_s.fine = 30\n[sampling]\nidle_timeout_s = 0.2\n")
    with ScriptedServer(steady(0.6, 0.001)) as server:
        flags = "--base-url", server.url, "--stages", "L1", "--no-probe"
        ec("block-l", "fine", *flags)
        assert ec("block-l", "rough", *flags, status=None).status != 0
    assert read(ec.run / "RUN.json")["kind"] == "measurement"
