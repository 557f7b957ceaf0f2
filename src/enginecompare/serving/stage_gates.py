"""The check between two stages: request errors, the engine's log and GPU memory."""

import re
from collections.abc import Collection, Sequence

from enginecompare.base.jsonio import Json
from enginecompare.base.secrets import mask
from enginecompare.base.text import counted, strip_colours

_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|\bOOM\b|oom-kill|failed to allocate|std::bad_alloc", re.IGNORECASE
)
# Levels as loggers print them; the bare word "error" turns up in healthy logs.
_ERROR = re.compile(
    r"(?:^|[\s\[])(?:ERROR|CRITICAL|FATAL)(?:[\s:\]]|$)|panicked|Traceback \(most recent call last\)|CUDA error"
)
# Engines fill a card on purpose, to a fraction such as 0.97. This much leaves no room for anything.
_FULL_GPU_SHARE = 0.995


def gate_reasons(gates: Collection[str], requests: Sequence[Json], log: str, samples: Sequence[Json]) -> list[str]:
    """Why later stages should not run, from what was logged and sampled since the stage began."""
    reasons = []
    if "errors" in gates and (errors := [request["error"] for request in requests if request["error"]]):
        reasons.append(f"{counted(len(errors), 'request')} failed, the first with {errors[0]}")
    lines = strip_colours(log).splitlines()
    memory = [line for line in lines if _OUT_OF_MEMORY.search(line)] if {"log", "memory"} & set(gates) else []
    other = [line for line in lines if _ERROR.search(line) and line not in memory] if "log" in gates else []
    for what, found in (("out-of-memory line", memory), ("error line", other)):
        if found:
            reasons.append(f"the engine logged {counted(len(found), what)}, the first: {mask(found[0]).strip()[:300]}")
    full = {
        gpu["index"]
        for sample in samples
        for gpu in sample.get("gpus", [])
        if gpu["total_mib"] and gpu["used_mib"] > _FULL_GPU_SHARE * gpu["total_mib"]
    }
    if "memory" in gates and full:
        reasons.append(
            f"the memory of GPU {', '.join(map(str, sorted(full)))} was more than {_FULL_GPU_SHARE:.1%} full"
        )
    return reasons
