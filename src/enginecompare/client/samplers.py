"""Turning off the samplers that a server would apply unasked, so that arms sample alike."""

from typing import NamedTuple

from enginecompare.base.jsonio import Json
from enginecompare.engines.dialect import LLAMA_CPP_NEUTRAL, Dialect
from enginecompare.engines.identity import Identity
from enginecompare.engines.self_description import OLLAMA_VERSION

# SGLang spells them alike. Every version of both takes -1.
_VLLM_NEUTRAL = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
_ANY_NEUTRAL = {**dict(LLAMA_CPP_NEUTRAL), "repetition_penalty": 1.0}


class Samplers(NamedTuple):
    neutral: Json
    """What is sent beyond the dialect's own."""
    is_known: bool
    """Whether the server is of a kind that heeds it. Many take any field in silence."""


def samplers_for(dialect: Dialect, server: Identity, *, is_probed: bool) -> Samplers:
    """An unknown server may refuse these fields, and only the probe can then take them out."""
    if dialect.neutral_sampling or dialect.needs_do_sample:
        return Samplers({}, True)
    if OLLAMA_VERSION in server.says:  # it takes none with a request
        return Samplers({}, False)
    if server.is_llama_server:
        return Samplers(dict(LLAMA_CPP_NEUTRAL), True)
    if server.is_like_vllm:
        return Samplers(dict(_VLLM_NEUTRAL), True)
    return Samplers(dict(_ANY_NEUTRAL) if is_probed else {}, False)
