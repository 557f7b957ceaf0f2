"""The state of NVIDIA GPUs, through NVML. Neither their identities nor the names of processes are recorded."""

import platform
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from typing import Any

from enginecompare.base.stored import Stored

_MIB = 2**20
_AMD = Path("/dev/kfd")
_THROTTLES = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "thermal",
    0x40: "hardware thermal",
    0x80: "power brake",
}


class ForeignProcess(Stored):
    """A process on a GPU that is not the measured server."""

    kind: str
    """`graphics` or `compute`."""
    used_mib: int


class Gpu(Stored):
    """One GPU at one moment. What the card does not tell is null."""

    index: int = 0
    name: str | None = None
    used_mib: int | None = None
    total_mib: int | None = None
    utilisation: int | None = None
    """The GPU was busy for this many per cent of the time."""
    sm_mhz: int | None = None
    memory_mhz: int | None = None
    power_w: float | None = None
    temperature_c: int | None = None
    throttled: list[str]
    """The reasons why its clocks are held back."""
    foreign: list[ForeignProcess]
    own: bool = False
    """Whether the measured server is known to have a process on it."""


@cache
def _devices() -> list[Any]:
    import pynvml

    try:
        pynvml.nvmlInit()
        return [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []


def read_gpus(own_pids: Collection[int] | None = None) -> list[Gpu]:
    """One entry for each GPU; none without a driver. `own_pids` are the server's, where they are known."""
    return [_read_gpu(index, device, own_pids) for index, device in enumerate(_devices())]


def has_gpu() -> bool:
    """One that engines take by default: NVIDIA's, Apple's, or AMD's with its driver for computing."""
    return bool(_devices()) or (platform.system(), platform.machine()) == ("Darwin", "arm64") or _AMD.exists()


def cuda_version() -> int | None:
    """The newest major version that the driver takes."""
    import pynvml

    return pynvml.nvmlSystemGetCudaDriverVersion() // 1000 if _devices() else None


def _read_gpu(index: int, device: Any, own_pids: Collection[int] | None) -> Gpu:
    import pynvml

    def ask(question: Callable[..., Any], *arguments: int) -> Any:
        try:
            return question(device, *arguments)
        except pynvml.NVMLError:  # not every card answers every question
            return None

    memory, load = ask(pynvml.nvmlDeviceGetMemoryInfo), ask(pynvml.nvmlDeviceGetUtilizationRates)
    milliwatts, reasons = ask(pynvml.nvmlDeviceGetPowerUsage), ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
    clients = {
        "graphics": pynvml.nvmlDeviceGetGraphicsRunningProcesses,
        "compute": pynvml.nvmlDeviceGetComputeRunningProcesses,
    }
    processes = [(kind, process) for kind, question in clients.items() for process in ask(question) or ()]
    foreign = {
        process.pid: ForeignProcess(kind=kind, used_mib=(process.usedGpuMemory or 0) // _MIB)
        for kind, process in processes
        # Beside somebody else's server, a compute process may well be that server.
        if (kind == "graphics" if own_pids is None else process.pid not in own_pids)
    }
    gpu = Gpu(
        index=index,
        name=ask(pynvml.nvmlDeviceGetName),
        used_mib=memory and memory.used // _MIB,
        total_mib=memory and memory.total // _MIB,
        utilisation=load and load.gpu,
        sm_mhz=ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
        memory_mhz=ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_MEM),
        power_w=milliwatts and milliwatts / 1000,
        temperature_c=ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
        throttled=[name for bit, name in _THROTTLES.items() if (reasons or 0) & bit],
        foreign=list(foreign.values()),
    )
    if any(process.pid in (own_pids or ()) for _, process in processes):
        gpu.own = True
    return gpu
