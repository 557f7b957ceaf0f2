"""Whether a build of llama.cpp uses the vector instructions that this processor has."""

import re
from pathlib import Path

from enginecompare.base.jsonio import Json
from enginecompare.base.text import listing

_CPU_INFO = Path("/proc/cpuinfo")
# Those for which ggml has kernels of its own: by the name that Linux gives each, llama.cpp's.
_NAMES = {"avx2": "AVX2", "avx512f": "AVX512", "asimddp": "DOTPROD", "i8mm": "MATMUL_INT8"}
_ESSENTIAL = ("AVX2", "DOTPROD")


def offered_features() -> list[str]:
    """None is known of a system other than Linux."""
    text = _CPU_INFO.read_text() if _CPU_INFO.is_file() else ""
    flags = line[1].split() if (line := re.search(r"^(?:flags|Features)\s*:(.*)", text, re.MULTILINE)) else []
    return [name for flag, name in _NAMES.items() if flag in flags]


def feature_facts(system_info: str, offered: list[str]) -> Json:
    """From what `llama_print_system_info` says."""
    used = re.findall(r"(\w+) = 1\b", system_info.partition("CPU :")[2])
    return {"cpu_features": used, "unused_cpu_features": [one for one in offered if one not in used]} if used else {}


def lacks_vector_instructions(facts: Json) -> bool:
    """Such a build is slow with some quantisations for no fault of theirs, unless it computes on a GPU."""
    unused = facts.get("unused_cpu_features")
    return isinstance(unused, list) and any(name in _ESSENTIAL for name in unused)


def unused_features_caveat(facts: Json) -> str | None:
    """What follows from those facts, as the rest of a sentence about the build."""
    unused = facts.get("unused_cpu_features")
    if not unused or not isinstance(unused, list):
        return None
    text = f"does not use {listing(map(str, unused))}, which this processor offers. "
    if not lacks_vector_instructions(facts):
        return text + "A build made for this processor may be faster on the CPU, and its KL may differ a little."
    text += "On the CPU, neither its speeds nor its KL speak for a build made for this processor."
    if "conda" in str(facts.get("build")):
        text += (
            " In a trial with a small model, conda-forge's build reversed the order of speeds (Q4_0 was slower than"
            " Q8_0, and F16 than F32), and gave Q8_0 a third of its usual KL."
        )
    return text + " Measure with the build that you serve with."
