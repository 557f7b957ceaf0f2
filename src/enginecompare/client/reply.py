"""What one streamed request brought back."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import Any, TypeVar

from enginecompare.base.chats import THINK_CLOSE, ToolFunction, split_reasoning
from enginecompare.base.jsonio import Json
from enginecompare.base.secrets import mask
from enginecompare.client.delivery import Chunk, delivery_of
from enginecompare.client.request import NO_TEXT, REPEAT_LIMIT, Request
from enginecompare.prompts.tokenizer import Tokenizer
from enginecompare.runs.run import Run


def call_pieces(delta: Json) -> list[Json]:
    """Those of one chunk, or of a whole message. The API's first form had a single `function_call`."""
    older = [{"index": 0, "function": delta["function_call"]}] if delta.get("function_call") else []
    return [*(delta.get("tool_calls") or ()), *older]


def piece_text(piece: Json, field: str) -> str:
    """Some servers send the arguments as an object."""
    value = (piece.get("function") or {}).get(field) or ""
    return value if isinstance(value, str) else json.dumps(value)


def assembled(pieces: Iterable[Json]) -> list[ToolFunction]:
    """Pieces of one `index` are one call. Some servers give every call the index 0, or none, and a new id."""
    calls: list[ToolFunction] = []
    open_calls: dict[str, tuple[object, ToolFunction]] = {}
    for piece in pieces:
        index, name = str(piece.get("index")), piece_text(piece, "name")
        call_id, call = open_calls.get(index, (None, None))
        if call is None or (name and piece.get("id") and piece["id"] != call_id):
            calls.append(call := ToolFunction(name="", arguments=""))
            open_calls[index] = piece.get("id"), call
        call.name += name if name != call.name else ""
        call.arguments += piece_text(piece, "arguments")
    return calls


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
# Of OpenAI, OpenRouter, Gemini, Anthropic, Mistral, TGI and vLLM, each with the word that we keep. All others fail.
_SUCCESSES = {
    **dict.fromkeys(("stop", "eos", "eos_token", "stop_sequence", "end_turn"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "model_length"), "length"),
    **dict.fromkeys(("tool_calls", "tool_use"), "tool_calls"),
    "function_call": "function_call",
    "repetition": "repetition",
}
_A_WORD = re.compile(r"[a-z]+(_[a-z]+){0,3}")
_GARBAGE_COPIES, _GARBAGE_PERIODS = 8, range(1, 5)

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


def known_finish_reason(sent: object) -> str:
    """Anything but a short name may quote the prompt."""
    word = str(sent).lower()
    return _SUCCESSES.get(word) or (word if _A_WORD.fullmatch(word) and len(word) < 30 else "other")


def known_stop_reason(sent: object) -> int | str | None:
    """vLLM gives the id of the token that ended a reply, or the text that did."""
    return sent if sent is None or isinstance(sent, int) else "text"


def cause_of(error: str) -> str | None:
    return next((cause for cause, pattern in _CAUSES.items() if re.search(pattern, error, re.IGNORECASE)), None)


def is_garbage(text: str) -> bool:
    """A sound model may repeat a phrase, and may end in a blank stretch if it is made to write on."""
    ending = text[len(text) // 4 :]
    is_repeated = any(len(ending) >= _GARBAGE_COPIES * n and ending[n:] == ending[:-n] for n in _GARBAGE_PERIODS)
    return is_repeated or 3 * text.count("\ufffd") > max(len(text), _GARBAGE_COPIES)


REASONING, CONTENT, TOOL_CALL = "r", "c", "t"

RequestT = TypeVar("RequestT", bound=Request)
_MAX_ERROR_CHARS = 500
_THOUGHTS = ("thinking", "reasoning")

# Ollama takes tokens for equal if they differ only in white space. A reply that opens with blank ones ends after 30.
_OLLAMA, _OLLAMA_REPEATS, _OLLAMA_ABORTS = "fp_ollama", 30, "token repeat limit reached"


@dataclass
class Reply:
    """Times are monotonic seconds. Errors are recorded, never raised."""

    t_send: float = 0.0
    t_end: float = 0.0
    wall_send: float = 0.0
    connect_s: float = 0.0
    http_status: int | None = None
    error: str | None = None
    """In our own words, and so fit to publish."""
    error_text: str = ""
    """What the server said, which may quote the prompt."""
    retry_after_s: float | None = None
    location: str | None = None
    """Where a redirect points."""
    finish_reason: str | None = None
    stop_reason: object = None
    usage: Json | None = None
    server_timings: Json | None = None
    models: dict[str, None] = field(default_factory=dict)
    """Each that its events name."""
    provider: object = None
    """A router, such as OpenRouter, picks one for each request."""
    system_fingerprint: object = None
    done: bool = False
    chunks: int = 0
    chunk_ends: list[int] = field(default_factory=list)
    """How many pieces there were after each chunk."""
    counts: list[tuple[int, int | None]] = field(default_factory=list)
    """For each event with usage: the chunks so far, and its completion tokens."""
    has_closing_usage: bool = False
    """Usage that comes once, after all text, says that the reply is whole. A running count does not."""
    pieces: list[tuple[float, str, str]] = field(default_factory=list)
    """When, of which kind, and what. A chunk with both kinds makes two, reasoning first."""
    call_pieces: list[Json] = field(default_factory=list)
    logprobs: list[object] = field(default_factory=list)
    token_ids: list[object] = field(default_factory=list)
    """This and the log-probs are as the server sent them, where they were asked for."""

    def fail(self, kind: str, text: str = "") -> None:
        cause = cause_of(text)
        self.error, self.error_text = f"{kind}: {cause}" if cause else kind, text

    @property
    def whole_error(self) -> str:
        """For the terminal, and only where the request held no user's text."""
        return ": ".join(filter(None, (self.error, mask(self.error_text, shortest=1)[:_MAX_ERROR_CHARS].strip())))

    @property
    def timed_out(self) -> bool:
        return str(self.error).startswith("timeout")

    @property
    def is_unanswered(self) -> bool:
        """Whether it failed as it would if the server had died or hung, or a proxy had lost it."""
        return str(self.error).startswith(("failed", "timeout", "stream closed", "HTTP 502", "HTTP 504"))

    @property
    def is_rate_limited(self) -> bool:
        # A gateway that has already sent status 200 can only say so in an event.
        return self.http_status == 429 or (self.error == "stream error: rate limit" and not self.chunks)

    @property
    def is_server_error(self) -> bool:
        return str(self.error).startswith(("stream error", "HTTP 5"))

    def take(self, payload: bytes, now: float) -> None:
        """Take in one event."""
        if payload.strip() == b"[DONE]":
            self.done = True
            return
        event = json.loads(payload.decode(errors="replace")) if payload.strip() else {}
        if error := event.get("error") or (event.get("object") == "error" and event):
            text = error if isinstance(error, str) else json.dumps(error, ensure_ascii=False)
            if self.chunks and _OLLAMA_ABORTS in text:  # in its later versions
                self.finish_reason, self.done = REPEAT_LIMIT, True
            else:
                self.fail("stream error", text)
            return
        chunks_before = self.chunks
        if timings := event.get("timings"):
            self.server_timings = _numbers(timings, _TIMINGS)
        if model := event.get("model"):
            self.models[str(model)] = None
        self.provider = event.get("provider") or self.provider
        self.system_fingerprint = event.get("system_fingerprint") or self.system_fingerprint
        for choice in event.get("choices") or ():
            if pieces := [(now, kind, text) for kind, text in _texts(choice) if text]:
                self.pieces += pieces
                self.chunk_ends.append(len(self.pieces))
                self.chunks, self.has_closing_usage = self.chunks + 1, False
            self.call_pieces += call_pieces(choice.get("delta") or {})
            if isinstance(logprobs := choice.get("logprobs"), dict):
                self.logprobs += logprobs.get("content") or ()
            self.token_ids += choice.get("token_ids") or ()
            if choice.get("finish_reason"):
                self.finish_reason = known_finish_reason(choice["finish_reason"])
                self.stop_reason = known_stop_reason(choice.get("stop_reason"))
                if self.finish_reason not in _SUCCESSES:
                    self.fail(f"stream error: the finish reason is {self.finish_reason}")
        if usage := event.get("usage"):
            self.usage = _numbers(usage, _USAGE)
            self.has_closing_usage = not self.counts and self.chunks == chunks_before
            self.counts.append((self.chunks, self.usage.get("completion_tokens")))

    def note_end(self) -> None:
        """The response has ended with no [DONE], which is how Ollama breaks off a loop."""
        if self.finish_reason:
            return
        ending = [text.strip() for _, _, text in self.pieces[-_OLLAMA_REPEATS:]]
        if self.system_fingerprint == _OLLAMA and len(ending) == _OLLAMA_REPEATS and len(set(ending)) == 1:
            self.finish_reason = REPEAT_LIMIT

    def text(self, kind: str) -> str:
        return "".join(text for _, its_kind, text in self.pieces if its_kind == kind)

    @property
    def tool_calls(self) -> list[ToolFunction]:
        return assembled(self.call_pieces)

    def _answer_time(self, content: str) -> float | None:
        """When the answer began, also where the reasoning came as content."""
        reasoning, answer = split_reasoning(content)
        characters_before = len(content) - len(answer.lstrip()) if reasoning else 0
        for when, kind, text in self.pieces:
            if kind == TOOL_CALL:
                return when
            if kind == CONTENT:
                characters_before -= len(text)
                if characters_before < 0:
                    return when
        return None

    def _chunks(self) -> list[Chunk]:
        counts = dict(reversed(self.counts))  # a later count also holds the token that ended the reply
        if len(counts) < 2:
            counts = {}
        return [
            Chunk(self.pieces[start][0], "".join(text for _, _, text in self.pieces[start:end]), counts.get(number))
            for number, (start, end) in enumerate(pairwise([0, *self.chunk_ends]), 1)
        ]

    def note_delivery(self, request: Request, tokenizer: Tokenizer) -> None:
        """Add to its record what a true rate needs."""
        if self.pieces:
            is_the_servers = request.counted or (tokenizer.name and request.prompt_count_agrees)
            reasoning = self.text(REASONING) + split_reasoning(self.text(CONTENT))[0]
            request.delivery = delivery_of(self._chunks(), reasoning, tokenizer if is_the_servers else None)

    def record(self, kind: type[RequestT], run: Run, **more: Any) -> RequestT:
        """What was observed, without the text, and with `more` fields."""
        content = self.text(CONTENT)
        times = list(dict.fromkeys(when for when, _, _ in self.pieces))
        gaps = [later - earlier for earlier, later in pairwise(times)]
        request = kind(
            finish_reason=self.finish_reason,
            usage=self.usage,
            chunks=self.chunks,
            content_chars=len(content),
            reasoning_chars=len(self.text(REASONING)),
            content_has_think_close=THINK_CLOSE in content or bool(all(split_reasoning(content))),
            http_status=self.http_status,
            error=self.error or (None if times else NO_TEXT),
            connect_s=self.connect_s,
            wall_send=self.wall_send,
            t_send=self.t_send,
            t_first=times[0] if times else None,
            t_answer=self._answer_time(content),
            t_last=times[-1] if times else None,
            t_end=self.t_end,
            chunk_gap_median_s=median(gaps) if gaps else None,
            chunk_gap_max_s=max(gaps, default=None),
            **more,
        )
        if is_garbage(self.text(REASONING) + content):
            request.is_garbage = True
        if calls := self.text(TOOL_CALL):
            request.tool_call_chars = len(calls)
        if self.stop_reason is not None:
            request.stop_reason = self.stop_reason
        if self.server_timings:
            request.server_timings = self.server_timings
        if self.error_text:
            request.error_file = run.redactor.apply(run.set_aside(self.error_text))
        if self.models:
            request.served_model = "+".join(map(run.redactor.name, self.models))
        if self.provider:
            request.served_model = f"{request.served_model or 'a model'} via {run.redactor.name(self.provider)}"
        if self.system_fingerprint:
            request.system_fingerprint = run.redactor.name(self.system_fingerprint)
        return request


def _texts(choice: Json) -> list[tuple[str, str]]:
    """What a choice holds of each kind. Anything that is neither text nor parts fails here, as an error."""
    delta = choice.get("delta") or {}
    reasoning = _joined(delta.get("reasoning_content") or delta.get("reasoning"))
    content = delta.get("content") or choice.get("text")
    if isinstance(content, list):
        thoughts = [part for part in content if isinstance(part, dict) and part.get("type") in _THOUGHTS]
        reasoning += _joined(thoughts)
        content = [part for part in content if part not in thoughts]
    texts = [(REASONING, reasoning), (CONTENT, _joined(content) + _joined(delta.get("refusal")))]
    if pieces := call_pieces(delta):
        texts.append((TOOL_CALL, "".join(piece_text(one, name) for one in pieces for name in ("name", "arguments"))))
    return texts


def _joined(value: Any) -> str:
    """The text of a part, or of a list of them. The thinking in a part may be a list again."""
    if isinstance(value, list):
        return "".join(map(_joined, value))
    if isinstance(value, dict):
        return _joined(value.get("text") or value.get("thinking") or value.get("reasoning"))
    text: str = "" + (value or "")
    return text
