"""Hosts other than this one, as far as they can be played here."""

import os
import shutil
import subprocess
import sys

import psutil
import pytest
from support import QUICKSTART_RUN, free_port

from enginecompare.engines import processes
from enginecompare.engines.ollama.server import _logged_settings, _placement
from enginecompare.libllama.load_log import LoadLog

_AS_WINDOWS = """
import os, signal, sys
import enum, filelock, psutil, subprocess, tempfile
signal.Signals = enum.IntEnum("Signals", {"SIGINT": 2, "SIGTERM": 15})
del signal.SIGHUP, signal.SIGKILL, os.killpg, os.getloadavg, os.pread
sys.modules["resource"] = sys.modules["fcntl"] = None
"""


def playing(ec, system, machine, more=""):
    (folder := ec.folder / "host").mkdir()
    pretence = f"import platform\nplatform.system, platform.machine = lambda: {system!r}, lambda: {machine!r}\n"
    (folder / "sitecustomize.py").write_text(more + pretence)
    ec.env["PYTHONPATH"], ec.starts_afresh = str(folder), True


@pytest.mark.thorough
@pytest.mark.parametrize("host", [("Darwin", "arm64"), ("Linux", "aarch64")])
def test_the_quickstart_has_a_plan_on_arm_and_one_that_is_locked_for_x86_has_none(ec, host):
    playing(ec, *host)
    assert "ec block-t" in ec("run", "--dry-run").out
    assert "is locked for linux-64" in ec("run", "--protocol", "quickstart", "--dry-run", status=3).err


@pytest.mark.thorough
def test_on_windows_a_run_can_be_read_and_the_rest_points_to_wsl(ec):
    playing(ec, "Windows", "AMD64", _AS_WINDOWS)
    ec.env |= {"PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "LC_ALL": "C"}
    shutil.copytree(QUICKSTART_RUN, ec.run)
    assert "verify" in ec("--help").out and "--protocol" in ec("run", "--help").out
    ec("summarize")
    ec("verify", "--strict")
    assert "WSL" in ec("run", status=3).err


def test_the_owner_of_a_port_is_known_without_root(monkeypatch):
    def refuse(*_):
        raise psutil.AccessDenied

    monkeypatch.setattr(psutil, "net_connections", refuse)
    port = free_port()
    listen = f"import socket; s = socket.create_server(('127.0.0.1', {port})); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", listen], **pipes) as owner, subprocess.Popen("cat", **pipes) as other:
        owner.stdout.readline()
        assert processes.stranger_at(port, owner.pid) is None and processes.stranger_at(port, other.pid)


def test_a_group_that_macos_refuses_to_signal_has_ended(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    identity = processes.spawn(["true"], os.environ, tmp_path / "log")
    monkeypatch.setattr(os, "killpg", refuse)
    processes.terminate(identity)
    assert not processes.is_running(identity)


TWO_GPUS = """
llama_model_load: using device CUDA0 (NVIDIA L4 (a)) (0000:01:00.0) - 22000 MiB free
llama_model_load: using device CUDA1 (NVIDIA L4) (0000:02:00.0) - 22000 MiB free
load_tensors: loading model tensors, this can take a while...
load_tensors: offloaded 5/5 layers to GPU
load_tensors:        CUDA0 model buffer size =     0.00 MiB
load_tensors: loading model tensors, this can take a while...
load_tensors: layer   0 assigned to device CPU, is_swa = 0
load_tensors: layer   1 assigned to device CUDA0, is_swa = 0
load_tensors: layer   2 assigned to device CUDA0, is_swa = 0
load_tensors: layer   3 assigned to device CUDA1, is_swa = 0
tensor blk.3.ffn_up_exps.weight (9 MiB q4_K) buffer type overridden to CUDA_Host
load_tensors: offloaded 3/4 layers to GPU
load_tensors:   CPU_Mapped model buffer size =   100.00 MiB
load_tensors:        CUDA0 model buffer size =   200.00 MiB
load_tensors:        CUDA1 model buffer size =    50.00 MiB
llama_context: n_seq_max     = 1
llama_context: n_ctx         = 8192
llama_context: flash_attn    = enabled
llama_kv_cache: size = 90.00 MiB (4096 cells), K (q8_0): 45.00 MiB, V (q8_0): 45.00 MiB
load_tensors: loading model tensors, this can take a while...
load_tensors:        CUDA0 model buffer size =     7.00 MiB
"""


def test_a_log_gives_the_placement_of_the_model_and_not_of_a_trial_or_a_draft():
    assert " ".join(LoadLog(TWO_GPUS).placing_flags()) == (
        r"--gpu-layers 3 --ctx-size 8192 --tensor-split 2,1 --override-tensor ^(blk\.3\.ffn_up_exps\.weight)$=CPU"
    )


def test_an_ollama_that_runs_llama_server_tells_its_settings_and_its_spill():
    assert _logged_settings(TWO_GPUS) == {"num_parallel": 1, "kv_cache_type": "q8_0", "flash_attention": True}
    placement = _placement({"size": 5_000_000_000, "size_vram": 3_000_000_000}, LoadLog(TWO_GPUS))
    assert placement.in_words() == "NVIDIA L4 (a), NVIDIA L4 (3 of 4 layers, 2 GB on the CPU)"
