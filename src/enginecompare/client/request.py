"""The record of one request: what was observed, and what follows from it."""

import math
from collections.abc import Mapping

from enginecompare.base.jsonio import Json
from enginecompare.base.stored import Stored
from enginecompare.client.delivery import Cadence, Delivery, Stream, pace_of
from enginecompare.engines.identity import Origin

NO_TEXT = "no text"
REPEAT_LIMIT = "repeat_limit"
"""Our own finish reason, for a reply that Ollama broke off with none."""
_SAME_TOKENIZER = 0.02


class Counted(Stored):
    """Token counts from the protocol's tokenizer, for a server that reports none."""

    tokenizer: str
    prompt_tokens: int | None
    completion_tokens: int


class Request(Stored):
    """One request, without any text. Times that begin with `t_` are monotonic seconds."""

    finish_reason: str | None
    """This and the next three hold what is known of the server's own fields: their numbers and fixed words.
    `repeat_limit` is ec's word for a reply that the server broke off because one token kept repeating."""
    stop_reason: object = None
    usage: Json | None = None
    server_timings: object = None
    chunks: int
    """This many events of the stream held text."""
    content_chars: int
    reasoning_chars: int
    tool_call_chars: int = 0
    content_has_think_close: bool = False
    is_garbage: bool = False
    """Whether nearly all its text is a few characters over and over, or bytes that are no text."""
    http_status: int | None = None
    error: str | None
    """Why it failed, in ec's own words. One that brought no text has failed, with or without this."""
    error_file: str | None = None
    """Where the server's own words are."""
    served_model: str | None = None
    system_fingerprint: str | None = None
    """This and the model are as the reply named them. A router's provider is a part of the model's name."""
    connect_s: float | None = None
    wall_send: float | None = None
    """When it was sent, in seconds since 1970."""
    t_send: float
    t_first: float | None = None
    """When the first text came, reasoning or answer."""
    t_answer: float | None = None
    """When the text after the reasoning began."""
    t_last: float | None
    """When the last text came."""
    t_end: float
    """When the stream ended."""
    chunk_gap_median_s: float | None = None
    chunk_gap_max_s: float | None = None
    prompt_id: str = ""
    prompt_sha256: str | None = None
    prompt_index: int = 0
    seed: int = 0
    nonce: str | None = None
    thinking: bool | None = None
    expected_prompt_tokens: int | None = None
    """The prompt had this many tokens when it was built."""
    counted: Counted | None = None
    delivery: Delivery | None = None
    """This says how the text arrived. Release 1.0.0 and the published study did not record it, and their rates follow
    the published study's formula."""
    by_study_formula: bool = False
    """If true, the rates follow the published study's formula, because the protocol repeats that study."""
    prompt_tokens: int | None = None
    """From here to `corrected_decode_tok_s`, each follows from the fields above. A rate that is unknown is absent."""
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    token_source: str | None = None
    """`usage`, or `tokenizer:` and its name."""
    ttft_s: float | None = None
    latency_s: float | None = None
    time_to_answer_s: float | None = None
    prefill_tok_s: float | None = None
    decode_tok_s: float | None = None
    time_per_token_s: float | None = None
    no_rate: str | None = None
    """Why no true decode rate can be had: `at-once`, `bundled`, `unseen` or `summarised`."""
    hidden_tokens: int | None = None
    """Generated and never streamed. First-token time and prefill rate are then unknown."""
    opens_late: bool | None = None
    """Whether the first text waited for later tokens. The prefill rate is then unknown."""
    corrected_decode_tok_s: float | None = None
    """Where the rates follow the published study's formula, this is the true decode rate."""

    @property
    def failure(self) -> str | None:
        """Why the request failed: it ended in an error, or brought no text."""
        return self.error or (NO_TEXT if self.t_first is None else None)

    @property
    def failed(self) -> bool:
        return self.failure is not None

    def origin(self, launch: str | None, build: str | None) -> Origin:
        """A reply that was cut short may not have come to the event that names its model."""
        return (
            Origin(launch, build) if self.failed else Origin(launch, build, self.served_model, self.system_fingerprint)
        )

    @property
    def span(self) -> tuple[float, float]:
        """When the first and the last text came, in a request that has not failed."""
        assert self.t_first is not None and self.t_last is not None
        return self.t_first, self.t_last

    @property
    def reached_answer(self) -> bool:
        # The study's records do not have the time.
        has_answer = self.content_chars + self.tool_call_chars > 0
        return has_answer and (self.t_answer is not None or "t_answer" not in self.model_fields_set)

    @property
    def stopped_early(self) -> bool:
        return self.finish_reason not in ("length", None)

    @property
    def was_cut_as_loop(self) -> bool:
        return self.finish_reason == REPEAT_LIMIT

    def reported(self, count: str) -> int | None:
        """A count in the server's usage. Some servers send zeros in place of counts that they do not keep."""
        value = (self.usage or {}).get(count)
        return value if isinstance(value, int) and (value > 0 or not self.chunks) else None

    @property
    def prompt_count_agrees(self) -> bool:
        """Whether the server counted the prompt as its builder did, and so has the same tokenizer."""
        seen, built = self.reported("prompt_tokens"), self.expected_prompt_tokens
        return bool(seen and built and abs(seen - built) <= _SAME_TOKENIZER * built)

    @property
    def reasoning_tokens(self) -> int:
        """As the server counts them."""
        usage = self.usage or {}
        stated = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or usage.get("reasoning_tokens")
        return int(stated or self._tokens_beside_completion)

    @property
    def _tokens_beside_completion(self) -> int:
        """Some APIs count reasoning only in the total."""
        prompt, completion, total = (self.reported(f"{name}_tokens") for name in ("prompt", "completion", "total"))
        return max(0, total - prompt - completion) if prompt and completion and total else 0

    @property
    def shows_prefill(self) -> bool:
        """Whether the first text came when the prompt had been read."""
        return self.by_study_formula or not (self.hidden_tokens or self.opens_late)

    def _pace(self, delivery: Delivery, generated: int) -> Cadence:
        timings = self.server_timings if isinstance(self.server_timings, dict) else {}
        stream = Stream(
            tokens=generated,
            reasoning_tokens=self.reasoning_tokens,
            chunks=self.chunks,
            ends_in_stop_token=self.stopped_early and not self.counted,
            t_send=self.t_send,
            t_last=self.span[1],
            t_end=self.t_end,
            server_decode_s=(timings.get("predicted_ms") or 0) / 1000,
        )
        return pace_of(delivery, stream)

    def metrics(self) -> dict[str, float | str | None]:
        """A count that nobody observed is None, and the rates that would rest on it are absent."""
        usage, own = self.usage or {}, self.counted
        prompt = self.reported("prompt_tokens") or (own.prompt_tokens if own else None)
        completion = self.reported("completion_tokens") or (own.completion_tokens if own else None)
        generated = completion and completion + self._tokens_beside_completion
        if self.delivery and not self.by_study_formula:
            completion = generated
        fallback = f"tokenizer:{own.tokenizer}" if own else None
        details = usage.get("prompt_tokens_details") or {}
        metrics = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "cached_tokens": details.get("cached_tokens", usage.get("prompt_cache_hit_tokens")),
            "token_source": fallback if self.reported("completion_tokens") is None else "usage",
        }
        if self.t_first is None:
            return metrics
        sent, (first, last) = self.t_send, self.span
        metrics |= {"ttft_s": first - sent, "latency_s": last - sent}
        if self.t_answer is not None:
            metrics["time_to_answer_s"] = self.t_answer - sent
        if prompt and first > sent:
            metrics["prefill_tok_s"] = prompt / (first - sent)
        if completion and last > first:
            metrics["decode_tok_s"] = (completion - 1) / (last - first)
        if completion and completion > 1 and last > first:
            metrics["time_per_token_s"] = (last - first) / (completion - 1)
        if not (generated and self.delivery):
            return metrics
        return self._corrected(metrics, self._pace(self.delivery, generated))

    def _corrected(self, by_study: dict[str, float | str | None], pace: Cadence) -> dict[str, float | str | None]:
        changes: dict[str, float | str | None] = {
            "no_rate": pace.no_rate,
            "hidden_tokens": pace.hidden_tokens,
            "opens_late": pace.opens_late,
        }
        if self.by_study_formula:
            changes["corrected_decode_tok_s"] = pace.tok_s
        else:
            changes |= {"decode_tok_s": pace.tok_s, "time_per_token_s": pace.tok_s and 1 / pace.tok_s}
            if pace.hidden_tokens:
                changes["ttft_s"] = None
            if pace.hidden_tokens or pace.opens_late:
                changes["prefill_tok_s"] = None
        return {name: value for name, value in (by_study | changes).items() if value or name not in changes}

    def derive(self) -> None:
        for name, value in self.metrics().items():
            setattr(self, name, value)

    def recompute(self, *, is_ours: bool) -> list[str]:
        """Put what follows from the observations in place of what is stored, and say where the two disagree."""
        computed = dict.fromkeys(_DERIVED) | self.metrics()
        held = computed.keys() if is_ours else {*self.model_fields_set, *_ALWAYS_STORED}
        problems = disagreements(self, {name: value for name, value in computed.items() if name in held})
        for name, value in computed.items():
            if getattr(self, name) != value:
                setattr(self, name, value)
        return problems


_DERIVED = (
    "prompt_tokens", "completion_tokens", "cached_tokens", "token_source", "ttft_s", "latency_s",
    "time_to_answer_s", "prefill_tok_s", "decode_tok_s", "time_per_token_s",
    "no_rate", "hidden_tokens", "opens_late", "corrected_decode_tok_s",
)  # fmt: skip
# The study's receipts lack the others, and its Block L ones cached_tokens and prefill_tok_s too.
_ALWAYS_STORED = ("prompt_tokens", "completion_tokens", "ttft_s", "decode_tok_s")
_TOLERANCE = 1e-9


def disagreements(record: Stored, computed: Mapping[str, object]) -> list[str]:
    def is_same(stored: object, value: object) -> bool:
        if isinstance(stored, float | int) and isinstance(value, float):
            return math.isclose(stored, value, rel_tol=_TOLERANCE)
        return stored == value

    return [
        f"{name} is stored as {getattr(record, name)}, but follows as {value}"
        for name, value in computed.items()
        if not is_same(getattr(record, name), value)
    ]
