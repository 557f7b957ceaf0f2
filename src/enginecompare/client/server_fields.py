"""What a run keeps of a server's reply: fields that are known, and none of its words."""

import re
from typing import Any

from enginecompare.base.jsonio import Json

_USAGE = {
    **dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens", "reasoning_tokens")),
    **dict.fromkeys(("prompt_cache_hit_tokens", "prompt_cache_miss_tokens")),
    "prompt_tokens_details": dict.fromkeys(("cached_tokens", "created_cache_tokens", "audio_tokens")),
    "completion_tokens_details": dict.fromkeys(
        ("reasoning_tokens", "audio_tokens", "accepted_prediction_tokens", "rejected_prediction_tokens")
    ),
}
_TIMINGS = dict.fromkeys(
    [f"{phase}_{figure}" for phase in ("prompt", "predicted") for figure in ("n", "ms", "per_token_ms", "per_second")]
    + ["cache_n", "draft_n", "draft_n_accepted"]
)
_FINISH_REASONS = """
    stop length tool_calls function_call content_filter eos eos_token stop_sequence end_turn max_tokens model_length
    repetition error abort
""".split()  # noqa: SIM905

NO_QUOTA = "the quota is used up"
# Our words for what an error says.
_CAUSES = {
    "the context is too short": r"context[ _](length|size|window)|max.model.len|prompt is too long",
    "out of memory": r"out of memory|OutOfMemory|\bOOM\b",
    NO_QUOTA: r"insufficient[ _](quota|balance|credits)",
    "rate limit": r"rate.?limit|too many requests",
    "no such model": r"model.{0,80}(not found|does not exist)|model_not_found",
}


def _numbers(sent: Any, known: dict[str, Any]) -> Json:
    kept: Json = {}
    for name, value in sent.items() if isinstance(sent, dict) else ():
        if known.get(name) and isinstance(value, dict):
            kept[name] = _numbers(value, known[name])
        elif name in known and (value is None or (isinstance(value, int | float) and not known[name])):
            kept[name] = value
    return kept


def known_usage(sent: object) -> Json:
    return _numbers(sent, _USAGE)


def known_timings(sent: object) -> Json:
    return _numbers(sent, _TIMINGS)


def known_finish_reason(sent: object) -> str:
    return str(sent) if sent in _FINISH_REASONS else "other"


def known_stop_reason(sent: object) -> int | str | None:
    """vLLM gives the id of the token that ended a reply, or the text that did."""
    return sent if sent is None or isinstance(sent, int) else "text"


def cause_of(error: str) -> str | None:
    return next((cause for cause, pattern in _CAUSES.items() if re.search(pattern, error, re.IGNORECASE)), None)
