"""Whether a build of llama.cpp uses the vector instructions that this processor has."""

import re

from enginecompare.base.jsonio import Json
from enginecompare.base.text import listing
from enginecompare.engines.placement import Placement

# Those for which ggml has kernels of its own: by the name that Linux gives each, llama.cpp's.
_NAMES = {"avx2": "AVX2", "avx512f": "AVX512", "asimddp": "DOTPROD", "i8mm": "MATMUL_INT8"}
_ESSENTIAL = ("AVX2", "DOTPROD")
BLAS_FROM_TOKENS = 32
"""A build with BLAS widens the weights for a pass of this many tokens, and so does not round its activations."""


def offered_features() -> list[str]:
    from archspec import cpu

    return [name for flag, name in _NAMES.items() if flag in cpu.host()]


def feature_facts(system_info: str, offered: list[str]) -> Json:
    """From what `llama_print_system_info` says."""
    used = re.findall(r"(\w+) = 1\b", system_info.partition("CPU :")[2])
    return {"cpu_features": used, "unused_cpu_features": [one for one in offered if one not in used]} if used else {}


def lacks_vector_instructions(facts: Json) -> bool:
    """Such a build is slow with some quantisations for no fault of theirs, unless it computes on a GPU."""
    unused, placement = facts.get("unused_cpu_features"), Placement.stated_in(facts)
    is_on_gpu = bool(placement.devices) and not placement.is_split if placement else "cuda" in str(facts.get("build"))
    return isinstance(unused, list) and any(name in _ESSENTIAL for name in unused) and not is_on_gpu


def unused_features(facts: Json) -> str | None:
    """As the rest of a sentence about the build."""
    unused = facts.get("unused_cpu_features")
    if not unused or not isinstance(unused, list):
        return None
    return f"does not use {listing(map(str, unused))}, which this processor offers"
