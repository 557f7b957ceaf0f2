import os
import runpy

import pynvml
from scripted_server import ScriptedServer
from serving_support import measure, one_group
from support import STANDINS, TOY_PANEL, read, toy_study

WITH_NVML = {"PYTHONPATH": os.pathsep.join(map(str, [STANDINS / "nvml", STANDINS]))}


def test_gpus_are_sampled_and_their_troubles_reported(grid):
    with ScriptedServer() as server:
        measured = measure(grid, server.url, *one_group(2), env=WITH_NVML)
    assert measured.receipt["batches"][0]["telemetry"]["samples"][0]["gpus"] == [
        {
            "index": 0, "used_mib": 900, "total_mib": 1000, "utilisation": 97, "sm_mhz": 1800, "memory_mhz": 9000,
            "power_w": 299.5, "temperature_c": None, "throttled": ["power cap"],
            "foreign": [{"kind": "graphics", "used_mib": 300}],
        }
    ]  # fmt: skip
    assert {"t-throttling:A", "t-foreign-gpu:A"} <= measured.findings.keys()


def test_beside_our_own_server_another_compute_process_is_foreign(grid):
    grid("block-t", "fine", *one_group(2), env=WITH_NVML)
    (gpu,) = read(grid.run / "t/fine-block-t.json")["batches"][0]["telemetry"]["samples"][-1]["gpus"]
    assert [process["kind"] for process in gpu["foreign"]] == ["graphics", "compute"]


def test_the_run_names_its_gpus(ec):
    ec("fetch", "--protocol", toy_study(ec, TOY_PANEL), env=WITH_NVML)
    assert read(ec.run / "RUN.json")["hardware"].startswith("1 x Stand-in GPU, ")


def test_the_stand_in_has_only_names_that_the_library_has():
    standin = runpy.run_path(str(STANDINS / "nvml/pynvml.py"))
    names = [name for name in [*standin, *standin["ANSWERS"]] if name.lower().startswith("nvml")]
    assert all(hasattr(pynvml, name) for name in names)
