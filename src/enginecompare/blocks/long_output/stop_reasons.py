"""The check between two stages: request errors, the engine's log and GPU memory."""

import re
from collections.abc import Callable, Collection, Sequence

from enginecompare.base.text import counted, strip_colours
from enginecompare.client.request import Request
from enginecompare.client.telemetry import Sample
from enginecompare.protocol.stages import StopCondition

_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|\bOOM\b|oom-kill|failed to allocate|std::bad_alloc", re.IGNORECASE
)
# Levels as loggers print them; the bare word "error" turns up in healthy logs.
_ERROR = re.compile(
    r"(?:^|[\s\[])(?:ERROR|CRITICAL|FATAL)(?:[\s:\]]|$)|panicked|Traceback \(most recent call last\)|CUDA error"
)
# Engines fill a card on purpose, to a fraction such as 0.97. This much leaves no room for anything.
_FULL_GPU_SHARE = 0.995


def stop_reasons(
    conditions: Collection[StopCondition],
    requests: Sequence[Request],
    log: str,
    samples: Sequence[Sample],
    set_aside: Callable[[str], object] = lambda lines: "its log",
) -> list[str]:
    """Why later stages should not run, from what was logged and sampled since the stage began.

    A line of a log may quote a prompt, so `set_aside` keeps the lines and says where.
    """
    reasons = []
    if "errors" in conditions and (errors := [request.failure for request in requests if request.failed]):
        reasons.append(f"{counted(len(errors), 'request')} failed, the first with {errors[0]}")
    lines = strip_colours(log).splitlines()
    memory = [line for line in lines if _OUT_OF_MEMORY.search(line)] if {"log", "memory"} & set(conditions) else []
    other = [line for line in lines if _ERROR.search(line) and line not in memory] if "log" in conditions else []
    for what, logged in (("out-of-memory line", memory), ("error line", other)):
        if logged:
            place = set_aside("".join(f"{line}\n" for line in logged))
            reasons.append(f"the engine logged {counted(len(logged), what)}, in {place}")
    full = {
        gpu.index
        for sample in samples
        for gpu in sample.gpus
        if gpu.own and gpu.total_mib and (gpu.used_mib or 0) > _FULL_GPU_SHARE * gpu.total_mib
    }
    if "memory" in conditions and full:
        reasons.append(
            f"the memory of GPU {', '.join(map(str, sorted(full)))} was more than {_FULL_GPU_SHARE:.1%} full"
        )
    return reasons


def host_reasons(conditions: Collection[StopCondition], samples: Sequence[Sample], least_gib: float) -> list[str]:
    """An engine that leaks ends by taking the host down, so this also stops the stage that is running."""
    if "host" not in conditions:
        return []
    known = [sample.host_available_mib / 1024 for sample in samples if sample.host_available_mib is not None]
    if known and min(known) < least_gib:
        return [f"the host had only {min(known):.1f} GiB of memory available, under the {least_gib:g} GiB required"]
    return []
