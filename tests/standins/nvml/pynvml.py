"""Stands in for NVML: one power-capped card with a desktop and a compute process on it, and no thermometer.

STANDIN_GPU fills it: `theirs` with that process, and `ours` with the children of the one that asks.
"""

import os
from types import SimpleNamespace

import psutil

NVML_CLOCK_SM, NVML_CLOCK_MEM, NVML_TEMPERATURE_GPU = 1, 2, 0
MIB = 2**20


class NVMLError(Exception):
    pass


def nvmlDeviceGetTemperature(device, sensor):
    raise NVMLError


def nvmlDeviceGetClockInfo(device, clock):
    return {NVML_CLOCK_SM: 1800, NVML_CLOCK_MEM: 9000}[clock]


ANSWERS = {
    "nvmlInit": None,
    "nvmlDeviceGetCount": 1,
    "nvmlDeviceGetHandleByIndex": "card",
    "nvmlDeviceGetName": "Stand-in GPU",
    "nvmlDeviceGetMemoryInfo": SimpleNamespace(used=900 * MIB, total=1000 * MIB),
    "nvmlDeviceGetUtilizationRates": SimpleNamespace(gpu=97),
    "nvmlDeviceGetPowerUsage": 299_500,
    "nvmlDeviceGetCurrentClocksThrottleReasons": 0x1 | 0x4,
    "nvmlDeviceGetGraphicsRunningProcesses": [SimpleNamespace(pid=-1, usedGpuMemory=300 * MIB)],
}


if holder := os.environ.get("STANDIN_GPU"):
    ANSWERS["nvmlDeviceGetMemoryInfo"].used = 999 * MIB


def nvmlDeviceGetComputeRunningProcesses(device):
    pids = [child.pid for child in psutil.Process().children()] if holder == "ours" else [-2]
    return [SimpleNamespace(pid=pid, usedGpuMemory=None) for pid in pids]


def __getattr__(name):
    if name not in ANSWERS:
        raise AttributeError(name)
    return lambda *arguments: ANSWERS[name]
